"""Bring references and queries of any size and look onto one small canvas."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.imaging import TINY, Shape, pixel_centres, reduced, shape_of, with_channels
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import affine_matrix, invert, magnification, warp_reduced
from mechkit.search.clutter import clean
from mechkit.search.paper import Paper
from mechkit.search.probes import alters_tone
from mechkit.search.refine import match_matrices

_WORKING_SIDE = 256
_RADII_A_SIDE = 4.1
# What is left to search once moments have placed the ink: they are not exact.
_SHIFT_LEFT = 0.6
_ZOOM_LEFT = 1.05
_COST_OF_ERASING = 0.5


class Reading(NamedTuple):
    """One way to read an image."""

    canvas: Tensor
    matrix: Tensor
    """From the image's own pixels, about its centre, to the canvas's."""
    frame: Shape
    """The image's own shape."""
    content: Tensor
    """The whole frame, perhaps reduced: the ink alone, if there is paper."""
    handicap: float
    """How much smaller its misfit must be for this reading to win."""


@attrs.frozen(eq=False)
class Framer:
    """Where the images are ink on paper, their ink is found and placed by its moments.

    That settles any shift and zoom that the mechanism has, and leaves the rest to the search.
    """

    mechanism: Mechanism
    size: int
    channels: int
    on_paper: bool
    paper_colour: Tensor
    """(C, 1, 1): the references' usual background."""

    @classmethod
    def suited_to(cls, references: Sequence[Tensor], mechanism: Mechanism, size: int) -> "Framer":
        """Judged from some references, each (1, C, H, W)."""
        channels = max(image.shape[1] for image in references)
        papers = [Paper.fit(with_channels(image, channels)) for image in references]
        on_paper = torch.cat([paper.is_plain for paper in papers]).float().mean() >= 0.7
        colour = torch.cat([paper.surface((1, 1)) for paper in papers]).median(0).values
        return cls(mechanism, size, channels, bool(on_paper), colour.clamp(0, 1))

    @functools.cached_property
    def _shifts(self) -> list[str]:
        geometry = geometry_of(self.mechanism)
        return [p.name for p in geometry.shifts(self.mechanism.space)] if geometry else []

    @functools.cached_property
    def _zoom(self) -> str | None:
        zooms = (p.name for p in self.mechanism.space if p.unit == "zoom" and p.low < p.high)
        return next(zooms, None) if geometry_of(self.mechanism) else None

    def remaining(self) -> Mechanism:
        """The mechanism, with the ranges that are left to search between two canvases."""
        if not self.on_paper:
            return self.mechanism
        ranges = dict.fromkeys(self._shifts, (-_SHIFT_LEFT, _SHIFT_LEFT))
        if self._zoom:
            ranges[self._zoom] = 1 / _ZOOM_LEFT, _ZOOM_LEFT
        return self.mechanism.with_ranges(ranges)

    def read(self, images: Tensor) -> list[list[Reading]]:
        """Each image as it is and, if it has a long line that may be stray, also without that."""
        frame = shape_of(images)
        pixels = with_channels(reduced(images, _WORKING_SIDE), self.channels)
        if not self.on_paper:
            return [[reading] for reading in self._frame(pixels, frame)]
        cleaned = clean(Paper.fit(pixels).strokes(pixels))
        readings = [[reading] for reading in self._frame(cleaned.despeckled, frame)]
        for row in cleaned.has_line.nonzero()[:, 0].tolist():
            handicap = 0 if cleaned.crosses_page[row] else _COST_OF_ERASING
            readings[row] += self._frame(cleaned.unruled[row, None], frame, handicap)
        return readings

    def _frame(self, content: Tensor, frame: Shape, handicap: float = 0) -> list[Reading]:
        # Ink must not be cut off; a scene should fill the canvas.
        side = max(frame) if self.on_paper else min(frame)
        zoom = content.new_full((len(content),), self.size / side)
        centre = content.new_zeros(len(content), 2)
        if self.on_paper and (self._shifts or self._zoom):
            mass = content.amax(1).flatten(1)
            mass = (mass / mass.amax(1, keepdim=True).clamp(min=TINY) - 0.1).clamp(0, 0.4) + TINY
            mass = mass / mass.sum(1, keepdim=True)
            points = pixel_centres(shape_of(content), frame, content.device)[:2]
            if self._shifts:
                centre = mass @ points.T
            if self._zoom:
                variance = mass @ points.square().sum(0) - centre.square().sum(1)
                zoom = self.size / _RADII_A_SIDE / variance.clamp(min=1).sqrt()
        dx, dy = (-zoom[:, None] * centre).unbind(1)
        matrices = affine_matrix(xx=zoom, yy=zoom, dx=dx, dy=dy)
        canvases = self._full_contrast(
            warp_reduced(content, frame, matrices, (self.size, self.size))
        )
        return [
            Reading(canvas, matrix, frame, pixels, handicap)
            for canvas, matrix, pixels in zip(canvases, matrices, content, strict=True)
        ]

    def _full_contrast(self, images: Tensor) -> Tensor:
        """Any lighting level looks the same, unless the mechanism is there to measure it."""
        if alters_tone(self.mechanism):
            return images
        return images / images.amax((1, 2, 3), keepdim=True).clamp(min=1e-4)

    def like_references(self, content: Tensor) -> Tensor:
        """Content put back on the references' paper, as a classifier of them would expect."""
        if not self.on_paper:
            return content
        paper = self.paper_colour
        return paper + self._full_contrast(content) * (1 - paper if paper.mean() < 0.5 else -paper)

    def unframed(self, params: Tensor, reference: Tensor, query: Tensor) -> Tensor:
        """Params (M, P) between canvases as params between the originals, given their matrices."""
        space, geometry = self.mechanism.space, geometry_of(self.mechanism)
        length = 1 / magnification(query)
        whole = space.rescale(params, length, magnification(reference) * length)
        if geometry is None or not self._shifts:
            return whole
        is_shift = torch.tensor([n in self._shifts for n in space.names], device=params.device)
        loose = space.with_ranges({p.name: (p.low, p.low + 1) for p in space})  # none is fixed
        wanted = invert(query) @ geometry.matrix(params) @ reference
        unit = match_matrices(geometry, loose, loose.to_unit(whole), wanted, is_shift)
        return loose.from_unit(unit).where(is_shift, whole)
