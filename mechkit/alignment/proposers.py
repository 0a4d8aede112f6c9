"""Propose: each function gives candidate poses for pairs, or None if it has none."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.grid import NEAR, Grid
from mechkit.alignment.matching import (
    SIDE,
    ZOOM_STEP,
    Consensus,
    Hypothesis,
    Tilt,
    has_clear_winner,
    leading,
    own_tilt,
    under,
)
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.scan import Scan
from mechkit.alignment.tracker import Tracker
from mechkit.imaging import mean_side, resize
from mechkit.interfaces import Estimator
from mechkit.mechanisms.motion import Motion, determinant, local_maps
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.mechanisms.points import lattice
from mechkit.mechanisms.probes import sobol

STARTS = 8
MOST_POSES = 2048
_SLIGHT_TILT = 1.3  # the features bear it


def sides(coarsest: float, finest: float) -> Iterator[float]:
    """Sides from the coarsest up to the finest, which is left out, in ratios of at most 2.5."""
    count = math.ceil(math.log(finest / coarsest, 2.5) - 0.01) if finest > coarsest else 0
    return (coarsest * (finest / coarsest) ** (step / count) for step in range(count))


def by_scan(problem: Problem, pairs: MapPairs, thorough: bool = False) -> Beam:
    """The best poses of a grid, pruned on the way up a pyramid. A quick scan keeps shapes."""
    grid, device = problem.grid, pairs.device
    finest = min(mean_side(pairs.targets.frame), DIRECT_SIDE)
    if problem.geometry:
        pairs, frames = pairs.denoised(), (pairs.sources.frame, pairs.targets.frame)
        scan = Scan.plan(problem.geometry, grid, *frames, 1.25 if thorough else 1.0, device)
        free = grid.free(set(grid.moving) - (frozenset() if thorough else scan.fixed), device)
        # Small moves are the commonest, and fine patterns hide them from the scan.
        rest = Beam.unscored(grid, problem.resting_pose(device).expand(len(pairs), 1, -1))
        beam = rest.join(Beam.of(grid, scan.best(pairs, STARTS * (1 + thorough) - 1)))
        coarsest = scan.side
    else:
        near = grid.near(problem.resting_pose(torch.device("cpu")), NEAR)
        bank = near.poses(grid.space.names, MOST_POSES).to(device).expand(len(pairs), -1, -1)
        beam = Beam.of(grid, bank).scored(problem.rendered(20)).best(STARTS, apart=1.4)
        free, coarsest = grid.free(grid.space.names, device), DECLARED_SIDE
    # A quick scan of a small pair leaves the finest level to the refinement.
    for side in [*sides(coarsest, finest), *[finest] * (problem.is_large or thorough)]:
        iterations = 8 if not problem.geometry else 4
        beam = beam.refined(problem.level(pairs, side), free, iterations).best(FINALISTS)
    return beam


def by_estimator(estimator: Estimator, problem: Problem, pairs: MapPairs) -> Beam:
    both = problem.colour.sources, problem.colour.targets
    params, _ = estimator(*(resize(pyramid.images, pyramid.frame) for pyramid in both))
    return Beam.of(problem.grid, params[:, :FINALISTS])


@attrs.frozen
class Matching:
    """Feature matches under every combination of these, as far as the mechanism allows them."""

    zooms: Sequence[int]
    """In steps from the zoom that lays one frame on the other."""
    turns: Sequence[float] = (0,)
    tilts: Sequence[Tilt] | None = (Tilt(),)
    """Of the image that shows more. None takes each image's own."""
    side: float = SIDE
    quarters: Sequence[int] = (0, 1, 2, 3)
    needs_winner: bool = False
    """Whether it proposes nothing unless some hypothesis has a clear winner."""

    def __call__(self, problem: Problem, pairs: MapPairs) -> Beam | None:
        rows = []
        for row in torch.arange(len(pairs), device=pairs.device).split(1):
            pair = pairs.select(row)
            if (found := self._matched(problem, pair)) is None:
                return None
            tracker, rest = Tracker.of(problem, pair), problem.resting_pose(row.device)[None]
            poses: list[Tensor] = []
            for one in leading(found, FINALISTS):  # several hypotheses may find one pose
                if not any(tracker.explains(pose, one) for pose in poses):
                    poses.append(self._pose(tracker, one))
            poses = poses or [rest]
            rows.append(torch.cat((poses + poses[:1] * FINALISTS)[:FINALISTS]))
        return Beam.unscored(problem.grid, torch.stack(rows))

    def _matched(self, problem: Problem, pair: MapPairs) -> list[Consensus] | None:
        ways = ((problem.features, h, self.quarters) for h in self._possible(problem, pair))
        found = [
            pair.targets.kept((pair.sources, way), functools.partial(under, pair, *way))
            for way in ways
        ]
        if not found or (self.needs_winner and not any(map(has_clear_winner, found))):
            return None
        return list(itertools.chain(*found))

    def _pose(self, tracker: Tracker, found: Consensus) -> Tensor:
        """What only finer views could match must settle on those."""
        unit = tracker.fitted(found)
        state = tracker.track(unit, self.side, 4) if self.side > SIDE else None
        return tracker.settled(state, self.side, 4, 1).unit if state else unit

    def _possible(self, problem: Problem, pair: MapPairs) -> list[Hypothesis]:
        least, most, steepest = _reach(problem.motion, problem.grid)
        if self.tilts is None and steepest < _SLIGHT_TILT:
            return []

        def tilts(step: int) -> list[tuple[Tilt, Tilt]]:
            if self.tilts is None:
                source, target = (
                    p.kept(own_tilt, functools.partial(own_tilt, p))
                    for p in (pair.sources, pair.targets)
                )
                return [(source, target)]
            allowed = (tilt for tilt in self.tilts if tilt.ratio <= _SLIGHT_TILT * steepest)
            return [(tilt, Tilt()) if step > 0 else (Tilt(), tilt) for tilt in allowed]

        return [
            Hypothesis(ZOOM_STEP**step, turn, both, self.side)
            for step in self.zooms
            if least - 0.6 <= step <= most + 0.6
            for turn, both in itertools.product(self.turns, tilts(step))
        ]


@functools.lru_cache(maxsize=16)
def _reach(motion: Motion, grid: Grid) -> tuple[float, float, float]:
    """The least and the most zoom that the ranges allow, in steps, and the steepest tilt."""
    # The ends of the ranges, with nothing shifted out of view.
    unit = sobol(64, len(grid.space)).mul(1.5).sub(0.25).clamp(0, 1)
    unit = unit.where(~grid.free(grid.shifts, unit.device), grid.still_pose(unit.device))
    points = lattice((2, 2), motion.target, unit) / 4
    _, maps = local_maps(motion.to_source(grid.space.from_unit(unit)), points)
    areas = determinant(maps).abs()
    zooms = areas.rsqrt() * mean_side(motion.source) / mean_side(motion.target)
    steps = zooms.log() / math.log(ZOOM_STEP)
    tilts = (maps.square().sum((1, 2)) / areas / 2).nan_to_num().clamp(min=1).acosh().exp()
    return float(steps.nan_to_num(99).min()), float(steps.nan_to_num(-99).max()), float(tilts.max())
