"""Bring references and queries of any size and look onto one small canvas."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.data.batches import map_groups
from mechkit.imaging import TINY, Shape, pixel_centres, reduced, shape_of, with_channels
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import affine_matrix, invert, magnification, warp_reduced
from mechkit.recognition.sheet import WORKING_SIDE, Sheet
from mechkit.search.probes import alters_tone, scales_tone
from mechkit.search.refine import match_matrices

_RADII_A_SIDE = 4.1
# What is left to search once moments have placed the ink: they are not exact.
_SHIFT_LEFT = 0.6
_ZOOM_LEFT = 1.05


class Reading(NamedTuple):
    """One way to read an image."""

    canvas: Tensor
    matrix: Tensor
    """From the image's own pixels, about its centre, to the canvas's."""
    frame: Shape
    """The image's own shape."""
    content: Tensor
    """The whole frame, perhaps reduced: the ink alone, if there is paper."""
    handicap: float = 0
    """What is added to its misfit, for having erased what may have been content."""


@attrs.frozen(eq=False)
class Framer:
    """Where the images are ink on paper, their ink is found and placed by its moments.

    That settles any shift and zoom that the mechanism has, and leaves the rest to the search.
    """

    mechanism: Mechanism
    size: int
    channels: int
    sheet: Sheet | None
    """The references' paper, if they are ink on paper."""

    @classmethod
    def suited_to(cls, references: Sequence[Tensor], mechanism: Mechanism, size: int) -> "Framer":
        """Judged from some references, each (1, C, H, W)."""
        channels = max(image.shape[1] for image in references)
        references = [with_channels(image, channels) for image in references]
        # Taking the paper away would hide any change of tone but a plain gain.
        return cls(
            mechanism, size, channels, Sheet.of(references) if scales_tone(mechanism) else None
        )

    @functools.cached_property
    def _shifts(self) -> list[str]:
        geometry = geometry_of(self.mechanism)
        return geometry.shifts(self.mechanism.space) if geometry else []

    @functools.cached_property
    def _zoom(self) -> str | None:
        zooms = (p.name for p in self.mechanism.space if p.unit == "zoom" and p.low < p.high)
        return next(zooms, None) if geometry_of(self.mechanism) else None

    def remaining(self) -> Mechanism:
        """The mechanism, with the ranges that are left to search between two canvases."""
        if self.sheet is None:
            return self.mechanism
        ranges = dict.fromkeys(self._shifts, (-_SHIFT_LEFT, _SHIFT_LEFT))
        if self._zoom:
            ranges[self._zoom] = 1 / _ZOOM_LEFT, _ZOOM_LEFT
        return self.mechanism.with_ranges(ranges)

    def read(self, images: Tensor) -> list[list[Reading]]:
        """Each image's readings: the likeliest first, then any others that clutter allows."""
        frame, images = shape_of(images), with_channels(images, self.channels)
        if self.sheet is None:
            return [[reading] for reading in self._frame(reduced(images, WORKING_SIDE), frame)]
        ways = self.sheet.inks(images)
        flat = list(itertools.chain(*ways))

        def frame_alike(_: object, rows: list[int]) -> list[Reading]:
            return self._frame(torch.stack([flat[row].ink for row in rows]), frame)

        framed = iter(map_groups((way.ink.shape for way in flat), frame_alike))
        return [[next(framed)._replace(handicap=way.doubt) for way in own] for own in ways]

    def _frame(self, content: Tensor, frame: Shape) -> list[Reading]:
        zoom = content.new_full((len(content),), self.size / min(frame))
        centre = content.new_zeros(len(content), 2)
        if self.sheet:
            mass = content.amax(1).flatten(1)
            mass = (mass / mass.amax(1, keepdim=True).clamp(min=TINY) - 0.1).clamp(0, 0.4)
            mass = mass / mass.sum(1, keepdim=True).clamp(min=TINY)
            points = pixel_centres(shape_of(content), frame, content.device)[:2]
            if self._shifts:
                centre = mass @ points.T
            if not self._zoom:  # the central square will do, unless it would cut ink off
                is_beyond = points.abs().amax(0) > min(frame) / 2
                zoom = zoom.where(mass[:, is_beyond].sum(1) < 0.02, self.size / max(frame))
            else:
                variance = (mass * (points - centre[..., None]).square().sum(1)).sum(1)
                zoom = self.size / _RADII_A_SIDE / variance.clamp(min=1).sqrt()
        dx, dy = (-zoom[:, None] * centre).unbind(1)
        matrices = affine_matrix(xx=zoom, yy=zoom, dx=dx, dy=dy)
        canvases = self._full_contrast(
            warp_reduced(content, frame, matrices, (self.size, self.size))
        )
        return [
            Reading(canvas, matrix, frame, pixels)
            for canvas, matrix, pixels in zip(
                canvases, matrices, reduced(content, WORKING_SIDE), strict=True
            )
        ]

    def _full_contrast(self, images: Tensor) -> Tensor:
        """Any lighting level looks the same, unless the mechanism is there to measure it."""
        if alters_tone(self.mechanism):
            return images
        return images / images.amax((1, 2, 3), keepdim=True).clamp(min=1e-4)

    def like_references(self, content: Tensor) -> Tensor:
        """Content put back on the references' paper, as a classifier of them would expect."""
        if self.sheet is None:
            return content
        paper = self.sheet.colour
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
