"""Bring references and queries of any size and look onto square canvases."""

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.alignment.solver import match_matrices
from mechkit.batching import constant
from mechkit.data.batches import map_groups
from mechkit.imaging import TINY, Shape, pixel_centres, reduced, shape_of, with_channels
from mechkit.interfaces import Background, Foreground
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import affine_matrix, invert, magnification, warp_reduced
from mechkit.mechanisms.probes import alters_tone

WORKING_SIDE = 384
LARGEST_SIDE = 1536
MARGIN = 1.25
"""How much wider a close-up's field is than its canvas's."""

_WHOLE_SIDE = 112
_RADII_A_SIDE = 4.1
# What is left to search once moments have placed a foreground: they are not exact.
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
    """The whole frame, perhaps reduced: the foreground alone, if a background was removed."""
    close_up: Tensor
    """The canvas with a margin, at the resolution that the re-ranker needs."""
    whole: Tensor | None = None
    """The image untouched, for a pretrained embedding."""
    handicap: float = 0
    """What is added to its misfit, for having erased what may have been content."""
    hidden: Tensor | None = None
    """Like the close-up: from 0 to 1, where its content is unknown."""


def zooming(factor: Tensor) -> Tensor:
    return affine_matrix(xx=factor, yy=factor)


def whole_view(images: Tensor) -> Tensor:
    """All of each image, in colour, on a square that its border runs on to fill."""
    zoom = zooming(images.new_full((len(images),), _WHOLE_SIDE / max(shape_of(images))))
    square = warp_reduced(images, shape_of(images), zoom, (_WHOLE_SIDE, _WHOLE_SIDE), "border")
    return with_channels(square, 3)


@attrs.frozen(eq=False)
class Framer:
    """With a `background`, each foreground is placed by its moments.

    That settles any shift and zoom that the mechanism has, and leaves the rest to the verifier.
    """

    mechanism: Mechanism
    size: int
    channels: int
    background: Background | None
    in_clutter: bool = False
    """Whether the verifier seeks the references anywhere in a query, and so needs all of it."""
    close_side: int = 0
    """The resolution of a close-up's central part, if any is needed."""
    keeps_whole: bool = False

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
        if self.background is None:
            return self.mechanism
        ranges = dict.fromkeys(self._shifts, (-_SHIFT_LEFT, _SHIFT_LEFT))
        if self._zoom:
            ranges[self._zoom] = 1 / _ZOOM_LEFT, _ZOOM_LEFT
        return self.mechanism.with_ranges(ranges)

    def read(
        self, images: Tensor, frame: Shape | None = None, alternatives: bool = True
    ) -> list[list[Reading]]:
        """Each image's readings, the likeliest first. `frame` is their shape unreduced."""
        frame, pixels = frame or shape_of(images), with_channels(images, self.channels)
        if self.background is None:
            readings = [[reading] for reading in self._frame(reduced(pixels, WORKING_SIDE), frame)]
        else:
            ways = self.background.remove(pixels, alternatives)
            flat = [way.pixels for way in itertools.chain(*ways)]

            def frame_alike(_: object, rows: list[int]) -> list[Reading]:
                return self._frame(torch.stack([flat[row] for row in rows]), frame)

            framed = iter(map_groups((way.shape for way in flat), frame_alike))
            readings = [[self._doubted(next(framed), way) for way in own] for own in ways]
        if not self.keeps_whole:
            return readings
        return [
            [reading._replace(whole=whole) for reading in own]
            for own, whole in zip(readings, whole_view(images), strict=True)
        ]

    def _doubted(self, reading: Reading, way: Foreground) -> Reading:
        if way.hidden is None or not self.close_side:
            return reading._replace(handicap=way.doubt)
        onto = zooming(reading.matrix.new_full((1,), self.close_side / self.size)) @ reading.matrix
        hidden = warp_reduced(way.hidden[None], reading.frame, onto, shape_of(reading.close_up))
        return reading._replace(handicap=way.doubt, hidden=hidden[0])

    def _frame(self, content: Tensor, frame: Shape) -> list[Reading]:
        matrices = self._placement(content, frame)
        padding = "border" if self.in_clutter else "zeros"

        def draw(side: int, zoom: float) -> Tensor:
            onto = zooming(matrices.new_full((), zoom)) @ matrices
            return self._full_contrast(warp_reduced(content, frame, onto, (side, side), padding))

        close_ups = canvases = draw(self.size, 1)
        if self.close_side:
            close_ups = draw(round(MARGIN * self.close_side), self.close_side / self.size)
        rows = zip(canvases, matrices, reduced(content, WORKING_SIDE), close_ups, strict=True)
        return [Reading(canvas, matrix, frame, *rest) for canvas, matrix, *rest in rows]

    def _placement(self, content: Tensor, frame: Shape) -> Tensor:
        span = max(frame) if self.in_clutter and self._zoom else min(frame)
        zoom = content.new_full((len(content),), self.size / span)
        centre = content.new_zeros(len(content), 2)
        if self.background:
            mass = content.amax(1).flatten(1)
            mass = (mass / mass.amax(1, keepdim=True).clamp(min=TINY) - 0.1).clamp(0, 0.4)
            mass = mass / mass.sum(1, keepdim=True).clamp(min=TINY)
            points = pixel_centres(shape_of(content), frame, content.device)[:2]
            if self._shifts:
                centre = mass @ points.T
            if not self._zoom:  # the central square will do, unless it would cut something off
                is_beyond = points.abs().amax(0) > min(frame) / 2
                zoom = zoom.where((mass * is_beyond).sum(1) < 0.02, self.size / max(frame))
            else:
                variance = (mass * (points - centre[..., None]).square().sum(1)).sum(1)
                zoom = self.size / _RADII_A_SIDE / variance.clamp(min=1).sqrt()
        dx, dy = (-zoom[:, None] * centre).unbind(1)
        return affine_matrix(xx=zoom, yy=zoom, dx=dx, dy=dy)

    def _full_contrast(self, images: Tensor) -> Tensor:
        """Any lighting level looks the same, unless the mechanism is there to measure it."""
        if alters_tone(self.mechanism):
            return images
        return images / images.amax((1, 2, 3), keepdim=True).clamp(min=1e-4)

    def like_references(self, content: Tensor) -> Tensor:
        """Content put back on the references' background, as a classifier of them would expect."""
        return self.background.restore(self._full_contrast(content)) if self.background else content

    def unframed(self, params: Tensor, reference: Tensor, query: Tensor) -> Tensor:
        """Params (M, P) between canvases as params between the originals, given their matrices."""
        space, geometry = self.mechanism.space, geometry_of(self.mechanism)
        length = 1 / magnification(query)
        whole = space.rescale(params, length, magnification(reference) * length)
        if geometry is None or not self._shifts:
            return whole
        wanted = invert(query) @ geometry.matrix(params) @ reference
        return self._matching(whole, wanted, self._shifts)

    def explaining(self, params: Tensor, matrices: Tensor) -> Tensor:
        """From these params (..., P), those that come nearest to homographies (..., 3, 3)."""
        free = [p.name for p in self.mechanism.space if p.low < p.high]
        nearest, wanted = params.flatten(0, -2), (matrices / matrices[..., 2:, 2:]).flatten(0, -3)
        for _ in range(3):
            nearest = self._matching(nearest, wanted, free)
        return nearest.view_as(params).where(nearest.view_as(params).isfinite(), params)

    def _matching(self, params: Tensor, matrices: Tensor, names: Collection[str]) -> Tensor:
        """Params (M, P) with the named ones moved by one linear step towards these matrices."""
        space, geometry = self.mechanism.space, geometry_of(self.mechanism)
        assert geometry
        free = constant([name in names for name in space.names], params.device)
        loose = space.with_ranges({p.name: (p.low, p.low + 1) for p in space})  # none is fixed
        unit = match_matrices(geometry, loose, loose.to_unit(params), matrices, free)
        return loose.from_unit(unit).where(free, params)
