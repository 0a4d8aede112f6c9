"""What a sample of a stack's frames teaches: its scene, its sensor and how it moves."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.alignment.layers import Layers, Sensor, binomial, sensor_in_place, split
from mechkit.alignment.matches import Matches, MatchFit
from mechkit.alignment.pipeline import Alignment, SearchEstimator
from mechkit.alignment.placing import (
    Placed,
    is_sure,
    nearest_fit,
    place,
    place_anyhow,
    restricted,
    shown_parameters,
)
from mechkit.alignment.prepare import Prepared
from mechkit.alignment.problem import Problem
from mechkit.alignment.pyramid import Pyramid
from mechkit.imaging import Shape
from mechkit.mechanisms.points import lattice

OPENING = 4
"""The key frame is among this many at the start."""


class Frames(NamedTuple):
    """Grey images (B, 1, H, W), perhaps reduced, and which of their pixels are valid."""

    images: Tensor
    valid: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Frames"]) -> "Frames":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def select(self, rows: Tensor | slice) -> "Frames":
        return Frames(self.images[rows], self.valid[rows])

    def without(self, sensor: Sensor) -> "Frames":
        return Frames(self.images - sensor.pattern, self.valid & sensor.is_clear)


class Survey(NamedTuple):
    scene: Frames
    """On the frame of the first of the sample that was placed."""
    sensor: Sensor
    kept: Collection[str]
    found: Alignment
    """For the sample."""


@attrs.frozen
class Registrar:
    """Registers frames of one shape."""

    search: SearchEstimator
    shape: Shape

    def problem(self, references: Frames, frames: Frames) -> Problem:
        """There is one reference, or one for each frame."""

        def prepared(own: Frames) -> Prepared:
            # Unsmoothed, interpolated noise would pull a fit towards half pixels.
            grey = Prepared.of(binomial(own.images), None if own.valid.all() else own.valid).grey
            size = len(frames.images), -1, -1, -1
            mask = None if grey.mask is None else grey.mask.expand(size)
            pyramid = Pyramid(grey.images.expand(size), self.shape, mask)
            return Prepared(pyramid, pyramid, None)

        return self.search.problem(prepared(references), prepared(frames))

    def placed(
        self, problem: Problem, kept: Collection[str], starts: Tensor, last: Tensor | None = None
    ) -> tuple[Placed, Tensor]:
        """Frames in order from poses (B, K, P), and the `last` pose, which one in doubt tries."""
        together = place(self.search, problem, kept, starts)
        rows = torch.arange(len(starts), device=starts.device).split(1)
        last, each = starts[:1, 0] if last is None else last, []
        for row, sure in zip(rows, is_sure(problem, together.found).tolist(), strict=True):
            own = together.select(row)
            if not sure:
                own = place_anyhow(self.search, problem.select(row), kept, last[:, None], own)
            last = own.params.where(own.found.odds[:, :1] > 0, last)
            each.append(own)
        return Placed.joined(each), last

    def survey(self, frames: Frames) -> Survey:
        """Place frames on a key frame, and then twice on the mean of the others."""
        count, device = len(frames.images), frames.images.device
        sensor = sensor_in_place(frames.images)
        clean = frames.without(sensor)
        key = self._key(clean)
        problem = self.problem(clean.select(slice(key, key + 1)), clean)
        grid = problem.grid
        kept = shown_parameters(problem)
        still = grid.space.from_unit(grid.still_pose(device))
        placed, _ = self.placed(problem, kept, still.expand(count, 1, -1))
        weight = placed.weight
        weight[key] = weight.sort().values[-2:][0]  # it matches itself, which says nothing
        found = placed.found
        for _ in range(2):
            kept = shown_parameters(problem, placed)
            layers = self._split(problem, frames, found, weight, sensor)
            sensor = sensor._replace(pattern=layers.sensor.pattern)
            problem = self.problem(Frames(*layers.scene(count > 1)), frames.without(layers.sensor))
            placed, _ = self.placed(problem, kept, found.params[:, :1])
            weight, found = placed.weight, placed.found
        found = _from_first(problem, kept, found)
        layers = self._split(problem, frames, found, weight, sensor)
        return Survey(Frames(*layers.scene()), layers.sensor, kept, found)

    def _split(
        self, problem: Problem, frames: Frames, found: Alignment, weight: Tensor, start: Sensor
    ) -> Layers:
        weights = frames.valid * weight.view(-1, 1, 1, 1)
        return split(frames.images, weights, problem.motion, found.params[:, 0], start)

    def _key(self, frames: Frames) -> int:
        """The first frame that resembles the next about as well as any does."""
        count = min(OPENING, len(frames.images) - 1)
        if count < 2:
            return 0
        problem = self.problem(frames.select(slice(count)), frames.select(slice(1, count + 1)))
        problem = restricted(problem, shown_parameters(problem))
        still = problem.grid.space.identity(frames.images.device).expand(count, 1, -1)
        scores = nearest_fit(problem, still).scores[:, 0]
        return int((scores >= scores.max() / 2).int().argmax())


def rows_of(found: Alignment) -> list[Alignment]:
    return [Alignment(*row) for row in zip(*(column.split(1) for column in found), strict=True)]


def _from_first(problem: Problem, kept: Collection[str], found: Alignment) -> Alignment:
    """With its poses measured from the first frame that was placed."""
    poses, first = found.params[:, 0], int((found.odds[:, 0] > 0).int().argmax())
    poses = torch.cat(
        [composed(problem, kept, poses[first, None], p, True) for p in poses.split(1)]
    )
    poses[first] = problem.grid.space.identity(poses.device)
    return found._replace(params=poses[:, None])


def composed(
    problem: Problem, kept: Collection[str], first: Tensor, second: Tensor, undo: bool = False
) -> Tensor:
    """The pose (1, P) nearest to doing the `first`, or its inverse, and then the `second`."""
    space, motion = problem.grid.space, problem.motion
    is_used = (torch.cat([first, second]) != space.identity(first.device)).any(0).tolist()
    grid = restricted(problem, {*kept, *itertools.compress(space.names, is_used)}).grid
    points = lattice((4, 4), motion.target, first)
    back = motion.to_target(first) if undo else motion.to_source(first)
    wanted = back(motion.to_source(second)(points))
    weight = wanted[0].isfinite().all(0).to(first.dtype)
    plain = torch.eye(2, device=first.device)[..., None].expand(-1, -1, len(weight))
    matches = Matches(points, wanted.nan_to_num(), plain, plain, weight, 1e4 + 0 * weight)
    start = grid.space.to_unit(second if undo else first)
    fit = MatchFit(motion, grid, matches, coarseness=1e6)
    unit = fit(start, grid.free(grid.moving, first.device), 20)
    return grid.space.wrap(grid.space.from_unit(unit))
