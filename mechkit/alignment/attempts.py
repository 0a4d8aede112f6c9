"""The attempts that a pair gets until one is sure, cheapest first."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from mechkit.alignment.beam import Beam
from mechkit.alignment.grid import NEAR
from mechkit.alignment.matching import SIDE
from mechkit.alignment.overlays import without_overlay
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import Problem
from mechkit.alignment.proposers import Matching, by_estimator, by_scan
from mechkit.alignment.shifts import by_shift
from mechkit.host import registry
from mechkit.imaging import mean_side

_TURNS = 0, 30, 60
_UPRIGHT_STRETCHES = (2, 0), (2, 90)
_STRETCHES = *_UPRIGHT_STRETCHES, (2, 45), (2, 135)


class Attempt(NamedTuple):
    propose: Callable[[Problem, MapPairs], Beam | None]
    show: Callable[[MapPairs], tuple[Tensor, MapPairs]] | None = None
    """From the grey pairs to the rows that it suits, and the maps that it compares."""
    is_final: bool = False
    """Whether its poses stand as they are proposed."""

    @property
    def matches(self) -> bool:
        return isinstance(self.propose, Matching)


_MATCHES = [
    Attempt(Matching((0,)), without_overlay),
    Attempt(Matching((0,))),
    Attempt(Matching((0,), _TURNS[1:])),
    Attempt(by_shift),
    Attempt(Matching((0,), side=SIDE / 1.75)),
    Attempt(Matching((-1, 1), _TURNS)),
    Attempt(Matching((-1, 0, 1), stretches=_UPRIGHT_STRETCHES, quarters=(0,))),
    Attempt(Matching((-1, 0, 1), side=2 * SIDE, quarters=(0,))),
    Attempt(Matching((-4, -3, -2, 2, 3, 4), _TURNS)),
]
_OBLIQUE_MATCHES = [
    Attempt(Matching((-2, -1, 0, 1, 2), stretches=((4, 0), (4, 90)), quarters=(0,))),
    Attempt(Matching((-1, 0, 1), _TURNS, _STRETCHES)),
]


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
        return [*first, *_MATCHES, *later, *_OBLIQUE_MATCHES, *others]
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
        _MATCHES[1:4]
        if is_wide and problem.can_match and min(problem.motion.target) > SIDE / 4
        else []
    )
    return [*scans, *matches, *others]
