"""Propose: each function gives candidate poses for pairs, or None if it has none."""

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.grid import NEAR
from mechkit.alignment.matching import SIDE, ZOOM_STEP, Consensus, Hypothesis, leading, under
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.scan import Scan
from mechkit.alignment.tracker import Tracker
from mechkit.imaging import mean_side, resize
from mechkit.interfaces import Estimator
from mechkit.mechanisms.motion import determinant, local_maps
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.mechanisms.points import lattice
from mechkit.mechanisms.probes import sobol

STARTS = 8
MOST_POSES = 2048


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
    # The finest level of a small pair is left to the refinement.
    for side in [*sides(coarsest, finest), *[finest] * problem.is_large]:
        iterations = 4 if problem.geometry else 8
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
    stretches: Sequence[tuple[float, float]] = ((1, 0),)
    side: float = SIDE
    quarters: Sequence[int] = (0, 1, 2, 3)

    def __call__(self, problem: Problem, pairs: MapPairs) -> Beam | None:
        if not (hypotheses := self._possible(problem)):
            return None
        rows = []
        for row in torch.arange(len(pairs), device=pairs.device).split(1):
            pair = pairs.select(row)
            tracker = Tracker.of(problem, pair)
            found = leading(
                (
                    one
                    for h in hypotheses
                    for one in under(pair, problem.features, h, self.quarters)
                ),
                FINALISTS,
            )
            rest = problem.resting_pose(row.device)[None]
            poses = [self._pose(tracker, one) for one in found] or [rest]
            rows.append(torch.cat((poses + poses[:1] * FINALISTS)[:FINALISTS]))
        return Beam.unscored(problem.grid, torch.stack(rows))

    def _pose(self, tracker: Tracker, found: Consensus) -> Tensor:
        """What only finer views could match must settle on those."""
        unit = tracker.fitted(found)
        state = tracker.track(unit, self.side, 4) if self.side > SIDE else None
        return tracker.settled(state, self.side, 4, 1).unit if state else unit

    def _possible(self, problem: Problem) -> list[Hypothesis]:
        motion, grid = problem.motion, problem.grid
        # The ends of the ranges, with nothing shifted out of view.
        unit = sobol(64, len(grid.space)).mul(1.5).sub(0.25).clamp(0, 1)
        unit = unit.where(~grid.free(grid.shifts, unit.device), problem.resting_pose(unit.device))
        points = lattice((2, 2), motion.target, unit) / 4
        _, maps = local_maps(motion.to_source(grid.space.from_unit(unit)), points)
        areas = determinant(maps).abs()
        zooms = (areas.rsqrt() * mean_side(motion.source) / mean_side(motion.target)).log()
        least, most = zooms.nan_to_num(9).min(), zooms.nan_to_num(-9).max()
        stretch = (maps.square().sum((1, 2)) / areas).nan_to_num().max()
        slack = 0.6 * math.log(ZOOM_STEP)
        return [
            Hypothesis(ZOOM_STEP**step, turn, *way, self.side)
            for step, turn, way in itertools.product(self.zooms, self.turns, self.stretches)
            if least - slack <= step * math.log(ZOOM_STEP) <= most + slack
            and way[0] + 1 / way[0] <= 1.25 * stretch
        ]
