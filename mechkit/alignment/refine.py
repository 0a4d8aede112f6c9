"""Refine: candidates settle, and the leader of each pair is taken to full size."""

from typing import NamedTuple

import torch
from torch import Tensor

from mechkit.alignment.beam import FINALISTS, RANGE_SLACK, Beam
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.proposers import MOST_POSES, sides
from mechkit.alignment.tracker import Tracked, Tracker, Tracking
from mechkit.imaging import mean_side
from mechkit.mechanisms.parameters import DECLARED_SIDE

_CLEARLY = 1.15  # the same pose, found again, gets about the same support
_HOPELESS = 0.65  # settling seldom adds more support than this leaves


class Refined(NamedTuple):
    """Candidates, best first. A large pair has the tracking of its best."""

    beam: Beam
    tracking: Tracking | None = None


def refine(problem: Problem, pairs: MapPairs, beam: Beam, held: Tensor) -> Refined | None:
    """None if a large pair's candidates cannot better the support (1, K) that is `held`."""
    if problem.is_large:
        refined = refine_large(problem, pairs, beam, _CLEARLY * float(held[0, 0]))
    else:
        refined = refine_small(problem, pairs, beam)
    return refined and refined._replace(beam=with_tone(problem, refined.beam))


def refine_small(problem: Problem, pairs: MapPairs, beam: Beam, iterations: int = 16) -> Refined:
    """Direct alignment, with every parameter that moves points free."""
    free = (
        problem.moving
        if problem.geometry
        else problem.grid.free(problem.grid.space.names, pairs.device)
    )
    return Refined(beam.refined(problem.level(pairs), free, iterations).best(FINALISTS))


def refine_large(problem: Problem, pair: MapPairs, beam: Beam, to_beat: float) -> Refined | None:
    """Tracking of local features. None if no candidate has more support than `to_beat`."""
    tracker = Tracker.of(problem, pair)
    starts = beam.unit[beam.contenders()].split(1)

    def merit(state: Tracked) -> float:
        """Of two equal fits, the one inside the ranges wins."""
        space = problem.grid.space
        is_inside = space.contains(space.from_unit(state.unit), RANGE_SLACK)
        return float(state.support * (0.7 + 0.3 * is_inside))

    states = sorted(filter(None, map(tracker.coarse, starts)), key=merit, reverse=True)
    if not states or states[0].support < _HOPELESS * to_beat:
        return None
    if (leader := tracker.settled(states[0])).support <= to_beat:
        return None
    tracking = tracker.finish(leader)
    states = ([leader._replace(unit=tracking.unit), *states[1:]] + [leader] * FINALISTS)[:FINALISTS]
    unit, support = torch.cat([s.unit for s in states]), torch.stack([s.support for s in states])
    return Refined(Beam(problem.grid, unit[None], support[None]), tracking)


def with_tone(problem: Problem, beam: Beam) -> Beam:
    """Fit the leaders' parameters that move nothing, through the mechanism's own `apply`."""
    grid, device = problem.grid, beam.unit.device
    if not grid.still or not (problem.geometry or problem.is_large):
        return beam
    is_still = grid.free(grid.still, device)
    bank = grid.space.to_unit(grid.poses(grid.still, MOST_POSES)).to(device)
    leader = Beam.unscored(grid, bank.where(is_still, beam.unit[:, :1]))
    leader = leader.scored(problem.rendered(20)).best(1)
    # A reduced image could only coarsen a pose that was found at full size.
    free = is_still if problem.is_large else is_still | problem.moving
    finest = min(mean_side(problem.motion.target), DIRECT_SIDE)
    for side in [*sides(DECLARED_SIDE, finest), finest]:
        leader = leader.refined(problem.rendered(side), free, 24, rivals=False)
    unit: Tensor = torch.cat([leader.unit, leader.unit.where(is_still, beam.unit[:, 1:])], 1)
    return Beam(grid, unit, beam.scores)
