"""Propose places in a scene: a template's edge orientations, as a kernel over the scene's.

This is shape-based matching. A cell sees only its own pixels, so clutter beside a copy is harmless.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.beam import RANGE_SLACK
from mechkit.alignment.grid import Grid
from mechkit.alignment.pyramid import Pyramid
from mechkit.imaging import TINY, Shape, mean_side, scaled_shape, shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import compose
from mechkit.mechanisms.matrix import MatrixMechanism, affine_matrix
from mechkit.mechanisms.motion import Motion
from mechkit.mechanisms.parameters import Parameter
from mechkit.mechanisms.points import lattice, sample, within
from mechkit.runtime import mixed_precision

STEP = 2 ** (1 / 3)
"""Between the zooms that are tried. Every template and scene is reduced by a power of it."""
SMALLEST = 14
"""The least mean side of a copy, in pixels."""

_SIDE = 48  # of a template's views
_MOST_POSES = 96
_CELL = 4
_TILE = 640
_CONTEXT = 8  # px around a cell that its contrast is judged by
_FAINTEST = 0.42
_CLOSE = 0.85  # of the best score at a place
_A_PLACE = 4


class _Place(MatrixMechanism):
    name = "place"
    parameters = (Parameter("dx", -5, 5, unit="pixels"), Parameter("dy", -5, 5, unit="pixels"))

    def matrix(self, params: Tensor) -> Tensor:
        return affine_matrix(dx=params[:, 0], dy=params[:, 1])


def placeable(mechanism: Mechanism) -> Mechanism:
    """Followed by a shift, if it has none of its own."""
    return mechanism if len(Grid.of(mechanism).shifts) >= 2 else compose(mechanism, _Place())


class Peaks(NamedTuple):
    scores: Tensor
    """(N,)"""
    centres: Tensor
    """(N, 2), about the scene's centre."""
    zooms: Tensor
    """(N,)"""
    params: Tensor
    """(N, P): all but the zoom and the shift."""

    @classmethod
    def joined(cls, parts: Sequence["Peaks"]) -> "Peaks":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def select(self, rows: Tensor | slice) -> "Peaks":
        return Peaks(*(column[rows] for column in self))


@attrs.frozen(eq=False)
class Template:
    grey: Pyramid
    motion: Motion
    """Onto a square window that holds it at any angle."""
    grid: Grid
    """Of the poses in that window, about a zoom of 1."""
    scanned: frozenset[str]
    poses: Tensor
    """(A, P)"""
    kernels: Tensor
    """(A, D, K, K): each gives 1 on its own view of the template."""
    level: int
    """The views are reduced by this many steps."""
    zooms: tuple[float, float]

    @classmethod
    def of(cls, grey: Pyramid, mechanism: Mechanism) -> "Template":
        """The mechanism's ranges are in the template's pixels."""
        side = math.ceil(1.1 * math.hypot(*grey.frame))
        motion, grid = Motion(mechanism, grey.frame, (side, side)), Grid.of(mechanism)
        space = grid.space.fitted(grey.frame, grey.frame)
        zoom = next((p for p in space if p.unit == "zoom"), None)
        ranges = dict.fromkeys(grid.shifts, (-side / 4, side / 4))
        if zoom:
            slack = STEP**2 if zoom.low < zoom.high else 1
            ranges[zoom.name] = 1 / slack, slack
        steps = tuple(
            8.0 if p.name in ranges else n for p, n in zip(space, grid.steps, strict=True)
        )
        grid = attrs.evolve(grid, space=space.with_ranges(ranges), steps=steps)
        scanned = set(grid.moving) - set(ranges)
        if math.prod(grid.counts(scanned)) > _MOST_POSES:  # refinement finds a distortion
            scanned = scanned - grid.distorting or scanned
        poses, device = grid.poses(scanned, _MOST_POSES, 0.88), grey.images.device
        still = grid.space.from_unit(grid.still_pose(poses.device))
        poses = poses.where(grid.free(scanned, poses.device), still).to(device)
        level = round(math.log(mean_side(grey.frame) / _SIDE, STEP))
        kernels = _kernels(grey, motion, poses, STEP**-level)
        zooms = (zoom.low, zoom.high) if zoom else (1.0, 1.0)
        return cls(grey, motion, grid, frozenset({*scanned, *ranges}), poses, kernels, level, zooms)

    @property
    def side(self) -> float:
        return mean_side(self.grey.frame)

    def params(self, unit: Tensor, zooms: Tensor) -> Tensor:
        """Poses (N, P) on windows, in the scene's pixels about each window's centre."""
        space = self.grid.space
        return space.rescale(space.wrap(space.from_unit(unit)), zooms, zooms)

    def allows(self, unit: Tensor, zooms: Tensor) -> bool:
        """Whether a pose (1, P) is in range, wherever it lies."""
        anywhere = dict.fromkeys(self.grid.shifts, (-1e9, 1e9))
        zoom = {p.name: self.zooms for p in self.grid.space if p.unit == "zoom"}
        space = self.grid.space.with_ranges(anywhere | zoom)
        return bool(space.contains(self.params(unit, zooms), RANGE_SLACK))

    def levels(self, scene: Shape) -> range:
        """The reductions of a scene at which a copy could be as large as the views."""
        low = max(self.zooms[0], SMALLEST / self.side)
        high = min(self.zooms[1], 1.5 * max(scene) / max(self.grey.frame))
        first, last = (self.level + round(math.log(zoom, STEP)) for zoom in (low, high))
        return range(first, last + 1) if low <= high else range(0)


def orientations(images: Tensor) -> Tensor:
    """For each cell, two harmonics (B, 4, H, W) of its edges' angles, whatever their polarity."""
    down, across = torch.gradient(images, dim=(2, 3))
    cos, sin, energy = across**2 - down**2, 2 * across * down, across**2 + down**2
    share = 0.7 / (energy + TINY)  # the second harmonic tells where lines cross
    maps = torch.cat([energy, cos, sin, (cos**2 - sin**2) * share, 2 * cos * sin * share], 1)
    energy, harmonics = functional.avg_pool2d(maps, _CELL).split([1, 4], 1)
    oriented: Tensor = harmonics / (energy + 0.3 * functional.avg_pool2d(energy, 5, 1, 2) + 1e-4)
    return oriented


def _kernels(grey: Pyramid, motion: Motion, poses: Tensor, factor: float) -> Tensor:
    cells = 2 * math.ceil(motion.target[0] * factor / 1.1 / 2 / _CELL)
    side, margin = cells * _CELL + 2 * _CONTEXT, _CONTEXT // _CELL
    points = lattice((side, side), (side, side), poses) / factor
    spots, near = motion.to_source(poses)(points), grey.near(1.1 * factor)
    size = len(poses), -1, -1, -1
    views = sample(grey.at(near).expand(size), spots, grey.frame, "border").view(-1, 1, side, side)
    valid = within(spots, grey.frame).to(views.dtype).view_as(views)
    if (mask := grey.valid(near)) is not None:
        valid = valid * sample(mask.expand(size), spots, grey.frame).view_as(views)
    maps, inner = orientations(views), slice(margin, -margin)
    kernels = maps * functional.avg_pool2d(valid, _CELL)
    kernels, maps = kernels[..., inner, inner], maps[..., inner, inner]
    return kernels / (kernels * maps).sum((1, 2, 3), keepdim=True).clamp(min=TINY)


def _tiles(scene: Pyramid, factor: float, reach: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The orientations of each tile and `reach` cells around it, and its corner (2,)."""
    images, frame = scene.at(scene.near(1.1 * factor)), scene.frame
    counts = [math.ceil(length / _TILE) for length in scaled_shape(frame, factor)]
    height, width = (
        8 * math.ceil(n * factor / c / 8 + 0.5) for n, c in zip(frame, counts, strict=True)
    )
    margin = _CELL * reach + _CONTEXT
    shape = height + 2 * margin, width + 2 * margin
    points, spare = lattice(shape, shape, images), _CONTEXT // _CELL
    for row, column in itertools.product(*map(range, counts)):
        corner = images.new_tensor([column * width, row * height]) / factor
        corner -= images.new_tensor(frame[::-1]) / 2
        spots = (points + images.new_tensor([[width / 2], [height / 2]])) / factor + corner[:, None]
        tile = sample(images, spots, frame, "border").view(1, 1, *shape)
        yield orientations(tile)[..., spare:-spare, spare:-spare], corner


def propose(templates: Sequence[Template], scene: Pyramid) -> list[Peaks]:
    """For each template, the poses and places at which it correlates best."""
    found = [[_no_peaks(template)] for template in templates]
    levels = [template.levels(scene.frame) for template in templates]
    for level in sorted({level for own in levels for level in own}):
        users = [n for n, own in enumerate(levels) if level in own]
        reach = max(templates[n].kernels.shape[2] for n in users) // 2
        for maps, corner in _tiles(scene, STEP**-level, reach):
            with mixed_precision(maps.device):
                for n in users:
                    found[n].append(_peaks(templates[n], maps, reach, corner, level))
    return [_leading(Peaks.joined(own), t.side) for own, t in zip(found, templates, strict=True)]


def _no_peaks(template: Template) -> Peaks:
    none = template.poses[:0]
    return Peaks(none[:, 0], none.new_empty(0, 2), none[:, 0], none)


def _peaks(template: Template, maps: Tensor, reach: int, corner: Tensor, level: int) -> Peaks:
    spare, (height, width) = reach - template.kernels.shape[2] // 2, shape_of(maps)
    maps = maps[..., spare : height - spare, spare : width - spare]
    scores = functional.conv2d(maps, template.kernels)[0]
    best = scores.amax(0, keepdim=True).float()
    y, x = ((best == functional.max_pool2d(best, 3, 1, 1)) & (best > _FAINTEST))[0].nonzero().T
    top = scores[:, y, x].float().topk(min(_A_PLACE, len(scores)), 0)
    rank, peak = (top.values >= _CLOSE * top.values[:1]).nonzero().T
    centres = corner + torch.stack([x, y], 1)[peak] * (_CELL * STEP**level)
    low, high = template.zooms
    zooms = torch.full_like(centres[:, 0], min(max(STEP ** (level - template.level), low), high))
    return Peaks(top.values[rank, peak], centres, zooms, template.poses[top.indices[rank, peak]])


def _leading(peaks: Peaks, side: float) -> Peaks:
    """Non-maximum suppression that spares the close rivals at each place."""
    if not len(peaks.scores):
        return peaks
    peaks = peaks.select(peaks.scores.argsort(descending=True, stable=True))
    scores, centres, zooms = (column.numpy(force=True) for column in peaks[:3])
    places = np.c_[centres, 0.6 * side * zooms]  # a zoom moves the rim by about this much
    around = KDTree(places).query_ball_point(places, 0.2 * side * zooms)
    kept = [
        n
        for n, near in enumerate(around)
        if scores[n] >= _CLOSE * scores[min(near)] and sum(m < n for m in near) < _A_PLACE
    ]
    return peaks.select(torch.tensor(kept, device=peaks.scores.device))
