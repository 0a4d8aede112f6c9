"""The attempts that a pair gets until one is sure, cheapest first."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from mechkit.alignment.beam import Beam
from mechkit.alignment.grid import NEAR
from mechkit.alignment.matching import SIDE, Tilt
from mechkit.alignment.overlays import without_overlay
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import Problem
from mechkit.alignment.proposers import Matching, by_estimator, by_scan
from mechkit.alignment.shifts import by_shift
from mechkit.host import registry
from mechkit.imaging import mean_side

_TURNS = 0, 30, 60
# An upright camera foreshortens walls and floors along its own axes.
_WALLS, _STEEP_WALLS = ((Tilt(ratio, 0), Tilt(ratio, 90)) for ratio in (2.6, 7.5))


class Attempt(NamedTuple):
    propose: Callable[[Problem, MapPairs], Beam | None]
    show: Callable[[MapPairs], tuple[Tensor, MapPairs]] | None = None
    """From the grey pairs to the rows that it suits, and the maps that it compares."""
    is_final: bool = False
    """Whether its poses stand as they are proposed."""
    is_long_shot: bool = False
    """Whether it is among the many, of which one may pass by chance."""

    @property
    def matches(self) -> bool:
        return isinstance(self.propose, Matching)


_CLEAR_MATCHES = [
    Attempt(Matching((0,)), without_overlay),
    Attempt(Matching((0,), _TURNS, needs_winner=True)),
    Attempt(Matching((-1, 1), tilts=_WALLS, quarters=(0,), needs_winner=True)),
    Attempt(Matching((0, -1, 1), _TURNS, tilts=None, needs_winner=True)),
]
_NEAR_MATCHES = [Attempt(Matching((0,))), Attempt(Matching((0,), _TURNS[1:]))]
_FAR_MATCHES = [
    Attempt(Matching((0, -1, 1), _TURNS, tilts=None)),
    Attempt(by_shift),
    Attempt(Matching((-2, -1, 0, 1, 2), tilts=_WALLS, quarters=(0,))),
    Attempt(Matching((0,), side=SIDE / 1.75)),
    Attempt(Matching((-1, 1), _TURNS)),
    Attempt(Matching((-1, 0, 1), side=2 * SIDE, quarters=(0,))),
    Attempt(Matching((-4, -3, -2, 2, 3, 4), _TURNS)),
]
_STEEP_MATCH = Attempt(Matching((-4, -3, -2, 2, 3, 4), tilts=_STEEP_WALLS, quarters=(0,)))


def attempts_for(problem: Problem) -> list[Attempt]:
    plugins, grid, side = registry(), problem.grid, mean_side(problem.motion.target)
    shown = [functools.partial(MapPairs.through, features=f) for f in plugins.every("feature")]
    special = [Attempt(by_scan, show) for show in shown if problem.geometry]
    built = (source.build(problem.mechanism) for source in plugins.every("estimator"))
    others = [Attempt(functools.partial(by_estimator, own)) for own in built if own]
    if problem.is_large:
        # A scan is the cheaper way on small images, and where there are no shifts to search.
        first, later = (special, []) if side < SIDE else ([], special)
        (later if grid.shifts else first).append(Attempt(by_scan))
        rest = [*_FAR_MATCHES, *later, _STEEP_MATCH, *others]
        long_shots = (attempt._replace(is_long_shot=True) for attempt in rest)
        return [*first, *_CLEAR_MATCHES, *_NEAR_MATCHES, *long_shots]
    scans = [*special, Attempt(by_scan)]
    if problem.geometry:
        thorough = functools.partial(by_scan, thorough=True)
        scans += [attempt._replace(propose=thorough) for attempt in scans if grid.distorting]
        scans.append(Attempt(thorough, MapPairs.whitened))
    # A scan stays near the identity, and matches need a few cells.
    is_wide = any(
        n > 2 * NEAR and not p.period for p, n in zip(grid.space, grid.steps, strict=True)
    )
    matches = (
        [*_NEAR_MATCHES, Attempt(by_shift)]
        if is_wide and problem.can_match and min(problem.motion.target) > SIDE / 4
        else []
    )
    return [*scans, *matches, *others]
