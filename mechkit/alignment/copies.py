"""Refine and score each proposed place on a window of the scene, and select the distinct ones."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.beam import Beam
from mechkit.alignment.edges import Edges, compare_edges
from mechkit.alignment.matching import patch_features
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import Problem
from mechkit.alignment.pyramid import Pyramid
from mechkit.alignment.robust import RobustLevel
from mechkit.alignment.templates import SMALLEST, Peaks, Template, propose
from mechkit.imaging import resize, scaled_shape, shape_of
from mechkit.mechanisms.points import lattice, sample, within

_AT_ONCE = 256
# The template's mean side at each stage of refinement, and the least score that goes on.
_STAGES = (20, 0.47), (32, 0.52), (52, 0.55)
_FINEST = 128
_BLOCKS = 12  # across a template, each with a weight of its own
_STEPS = 4


class Windows(NamedTuple):
    """Candidates for one template, each on a window of the scene that undoes its zoom."""

    template: Template
    scene: Pyramid
    peaks: Peaks
    unit: Tensor
    """(N, P)"""
    signs: Tensor
    """(N,): -1 for a copy that is a negative."""

    def select(self, rows: Tensor) -> "Windows":
        return Windows(*self[:2], self.peaks.select(rows), self.unit[rows], self.signs[rows])

    def outline(self) -> Tensor:
        """Where (N, 2, 5) the template's centre and then its corners land in the scene."""
        template, _, (_, centres, zooms, _), unit, _ = self
        square = unit.new_tensor([[0, -1, 1, 1, -1], [0, -1, -1, 1, 1]])
        points = square * unit.new_tensor(template.grey.frame[::-1])[:, None] / 2
        on_window = template.motion.to_target(template.grid.space.from_unit(unit))
        return centres[..., None] + zooms[:, None, None] * on_window(points.expand(len(unit), 2, 5))

    def is_in_range(self) -> bool:
        """Whether the one candidate's pose is allowed, and its centre lies in the scene."""
        is_inside = within(self.outline(), self.scene.frame)[0, 0]
        return bool(is_inside) and self.template.allows(self.unit, self.peaks.zooms)

    def problem(self, side: float) -> Problem:
        """With the template at this mean side."""
        template, scene, (_, centres, zooms, _) = self[:3]
        grey, frame, factor = template.grey, template.motion.target, min(1, side / template.side)
        shape, size = scaled_shape(frame, factor), (len(zooms), -1, -1, -1)
        spots = centres[..., None] + zooms[:, None, None] * lattice(shape, frame, zooms)
        images = spots.new_empty(len(spots), 1, *shape)
        valid = within(spots, scene.frame).to(spots.dtype).view_as(images)
        for zoom in zooms.unique().tolist():
            rows, near = (zooms == zoom).nonzero()[:, 0], scene.near(1.1 * factor / zoom)
            own = spots[rows].transpose(0, 1).flatten(1)[None]
            images[rows] = sample(scene.at(near), own, scene.frame, "border").view(-1, 1, *shape)
            if (mask := scene.valid(near)) is not None:
                valid[rows] *= sample(mask, own, scene.frame, "border").view(-1, 1, *shape)
        small = grey.at(factor)
        mask = None if grey.mask is None else resize(grey.mask, shape_of(small)).expand(size)
        pairs = MapPairs(
            Pyramid(small.expand(size), grey.frame, mask),
            Pyramid(images * self.signs.view(-1, 1, 1, 1), frame, valid),
        )
        return Problem(template.motion, template.grid, patch_features, pairs, pairs)

    def refined(self, side: float, names: Collection[str]) -> tuple["Windows", Edges]:
        problem, grid = self.problem(side), self.template.grid
        sources, targets = problem.grey.sources, problem.grey.targets
        level = problem.level(problem.grey, targets.side)
        if side > _STAGES[0][0]:  # until the pose is close, every edge looks like an outlier
            level = RobustLevel(level, max(3, round(min(side, self.template.side) / _BLOCKS)))
        free = grid.free(names, self.unit.device)
        unit = (
            Beam.unscored(grid, self.unit[:, None]).refined(level, free, _STEPS, False).unit[:, 0]
        )
        # What the scene's border cuts off is missing, like any hidden part.
        whole = problem.level(
            MapPairs(sources, Pyramid(targets.images, targets.frame)), targets.side
        )
        assert targets.mask is not None
        return self._replace(unit=unit), compare_edges(
            whole, unit, resize(targets.mask, (whole.shape[1], whole.shape[2]))
        )


class Copy(NamedTuple):
    """A candidate that passed: one window, and what was found on it."""

    window: Windows
    edges: Edges

    @property
    def extent(self) -> Tensor:
        """The window's side, in the scene's pixels."""
        return self.window.peaks.zooms[0] * self.window.template.motion.target[0]

    def shared_with(self, other: "Copy") -> Tensor:
        """Where (1, 1, H, W) on this window the other has found its edges."""
        own = self.edges.found
        offset = self.window.peaks.centres - other.window.peaks.centres
        points = (
            self.extent * lattice(shape_of(own), (1, 1), own) + offset[..., None]
        ) / other.extent
        claimed = functional.max_pool2d((other.edges.found > 0.25).to(own.dtype), 3, 1, 1)
        return sample(claimed, points, (1, 1)).view_as(own)


def _verified(template: Template, scene: Pyramid, peaks: Peaks) -> Iterator[Copy]:
    """Coarse to fine, dropping the candidates that fall behind."""
    unit = template.grid.space.to_unit(peaks.params)
    rows = torch.arange(len(unit), device=unit.device)
    windows = Windows(template, scene, peaks, unit, torch.ones_like(peaks.scores))
    problem = windows.problem(_STAGES[0][0])
    level = problem.level(problem.grey, problem.grey.targets.side)
    windows = windows._replace(signs=level.agreement(rows, unit)[:, 0].sign())
    for side, least in _STAGES:
        windows, edges = windows.refined(side, template.scanned)
        if not len(rows := (edges.score > least).nonzero()[:, 0]):
            return
        windows, edges = windows.select(rows), edges.select(rows)
    bent, if_bent = windows, edges
    if not template.scanned.issuperset(template.grid.moving):
        for side, _ in _STAGES[1:]:
            bent, if_bent = bent.refined(side, template.grid.moving)
    for row in torch.arange(len(rows), device=rows.device).split(1):
        # The simpler pose stands, unless a distortion explains most of what it leaves.
        is_bent = 1 - if_bent.score[row] < (1 - edges.score[row]) / 3
        own, found = (bent, if_bent) if is_bent else (windows, edges)
        if found.is_copy[row] and own.select(row).is_in_range():
            yield Copy(own.select(row), found.select(row))


def _distinct(copies: list[Copy]) -> Iterator[Copy]:
    """Explaining away: the copy with most edges claims them, and the next needs its own."""
    pitches = [float(copy.extent) / copy.edges.found.shape[3] for copy in copies]
    order = sorted(range(len(copies)), key=lambda n: -float(copies[n].edges.lead) * pitches[n])
    outlines = torch.cat([copy.window.outline() for copy in copies]).cpu()
    centres = outlines[..., 0]
    reaches = (outlines[..., 1:] - outlines[..., :1]).norm(dim=1).nanmean(1).nan_to_num(SMALLEST)
    widths = outlines[..., 1:4].diff().norm(dim=1).amin(1)
    is_kept = torch.zeros(len(copies), dtype=torch.bool)
    for n in order:
        left = found = copies[n].edges.found
        distances = (centres - centres[n]).norm(dim=1)
        # Two copies of about one size cannot have one place.
        if (is_kept & (distances + (reaches - reaches[n]).abs() < widths[n] / 3)).any():
            continue
        is_near = distances < reaches + reaches[n]
        for other in (is_kept & is_near).nonzero()[:, 0].tolist():
            left = left * (1 - copies[n].shared_with(copies[other]))
        if left.sum() > 0.4 * found.sum():
            is_kept[n] = True
            yield copies[n]


def find_copies(templates: Sequence[Template], scene: Pyramid) -> list[Copy]:
    """Every distinct copy in one scene, the best first."""
    copies = [
        copy
        for template, peaks in zip(templates, propose(templates, scene), strict=True)
        for start in range(0, len(peaks.scores), _AT_ONCE)
        for copy in _verified(template, scene, peaks.select(slice(start, start + _AT_ONCE)))
    ]
    copies = list(map(_finished, _distinct(copies))) if copies else []
    return sorted(copies, key=lambda copy: -float(copy.edges.score))


def _finished(copy: Copy) -> Copy:
    """A large copy's pose is refined once more, in the parameters that it uses."""
    window, grid = copy.window, copy.window.template.grid
    side = min(_FINEST, window.template.side * min(1, float(window.peaks.zooms)))
    if side <= 1.3 * _STAGES[-1][0]:
        return copy
    is_used = ((window.unit[0] - grid.still_pose(window.unit.device)).abs() > 1e-6).tolist()
    names = {name for name, used in zip(grid.space.names, is_used, strict=True) if used}
    return copy._replace(window=window.refined(side, names | window.template.scanned)[0])
