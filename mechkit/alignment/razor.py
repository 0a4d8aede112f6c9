"""Occam's razor for a faint match, where each free parameter wins some cells by chance."""

import attrs
from torch import Tensor

from mechkit.alignment.matches import MatchFit
from mechkit.alignment.problem import Problem
from mechkit.alignment.score import Alignment
from mechkit.alignment.tracker import Tracked, Tracker

_BY_CHANCE = 0.002  # the support that one parameter may win


def _without(tracker: Tracker, state: Tracked, held: Tensor) -> tuple[Tracker, Tracked | None]:
    """Track again, with the `held` parameters (P,) at their identity."""
    simpler, matches = attrs.evolve(tracker, free=tracker.free & ~held), state.tracks.matches
    lenient = matches._replace(tolerance=3 * matches.tolerance)
    start = tracker.grid.still_pose(held.device).where(held, state.unit)
    found = simpler.coarse(
        MatchFit(tracker.motion, tracker.grid, lenient, 4)(start, simpler.free, 4)
    )
    if found is not None and found.support > state.support / 3:
        found = simpler.settled(found)
    return simpler, found


def simplest(problem: Problem, found: Alignment) -> Alignment:
    """Try nested models on one large pair: without distortion, and then without zoom too."""
    if not found.is_faint:
        return found
    grid, whole = problem.grid, Tracker.of(problem, problem.grey)
    space, device = grid.space, whole.free.device
    if (state := whole.coarse(space.to_unit(found.params[:, 0]))) is None:
        return found
    tracker, best = whole, state.support
    can_rest = {p.name for p in space if p.can_rest}
    for names in (grid.distorting, {p.name for p in space if p.unit == "zoom"}):
        if not (held := grid.free(can_rest & names, device) & tracker.free).any():
            continue
        simpler, own = _without(tracker, state, held)
        if own is None or own.support < best - _BY_CHANCE * (whole.free ^ simpler.free).sum():
            break
        tracker, state, best = simpler, own, best.maximum(own.support)
    if tracker is whole:
        return found
    params, identity = found.params.clone(), space.identity(device)
    fitted = space.wrap(space.from_unit(tracker.finish(state).unit))
    params[:, 0] = identity.where(whole.free ^ tracker.free, fitted.where(whole.free, params[:, 0]))
    return found._replace(params=params)
