"""Place frames on a reference that they resemble, with as few parameters as they need."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.alignment.attempts import Attempt
from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.direct import Level
from mechkit.alignment.pipeline import Alignment, SearchEstimator
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.proposers import Matching, sides
from mechkit.alignment.robust import RobustLevel
from mechkit.alignment.shifts import best_shifts, shifted
from mechkit.alignment.uncertainty import Overlap, Posterior
from mechkit.imaging import mean_side
from mechkit.mechanisms.matrix import invert

_BLOCK = 6
_SHOWN = 9.0  # chi-squared, as a mean over the frames
_JUMP = 2.0  # log-odds against a pose that no neighbour leads to
_UNSEEN = 0.03  # px
_MATCHES = [Attempt(Matching((0,))), Attempt(Matching((0,), (30, 60))), Attempt(Matching((-1, 1)))]


class Placed(NamedTuple):
    found: Alignment
    unit: Tensor
    """(B, P): each frame's pose, had every parameter been free."""
    covariance: Tensor
    """(B, P, P): of that."""

    @classmethod
    def joined(cls, parts: Sequence["Placed"]) -> "Placed":
        found, *rest = zip(*parts, strict=True)
        return cls(Alignment(*map(torch.cat, zip(*found, strict=True))), *map(torch.cat, rest))

    def select(self, rows: Tensor) -> "Placed":
        return Placed(self.found.select(rows), self.unit[rows], self.covariance[rows])

    @property
    def params(self) -> Tensor:
        return self.found.params[:, 0]

    @property
    def weight(self) -> Tensor:
        """(B,): what each frame counts for. If none is placed for sure, all count alike."""
        return self.found.odds[:, 0].sigmoid() + 1e-3


def restricted(problem: Problem, kept: Collection[str]) -> Problem:
    """With all other parameters held at their identity."""
    space = problem.grid.space
    held = {p.name: (p.identity,) * 2 for p in space if p.name not in kept}
    return attrs.evolve(problem, grid=attrs.evolve(problem.grid, space=space.with_ranges(held)))


def _level(problem: Problem, side: float = DIRECT_SIDE) -> Level:
    return RobustLevel(problem.level(problem.grey, side), _BLOCK)


def _best_shift(problem: Problem, unit: Tensor, side: float) -> Beam:
    """Poses (B, P), each moved to where the local detail correlates best."""
    factor = min(1, side / mean_side(problem.motion.target))
    level = problem.level(problem.grey.whitened()[1], side)
    values, target, weight, *_ = level.predict(torch.arange(len(unit), device=unit.device), unit)
    if (clear := problem.grey.targets.valid(factor)) is not None:
        target = target * clear.flatten(1)
    ours, theirs = (x.unflatten(1, level.shape) for x in (values * weight, target))
    unit = shifted(problem, unit, best_shifts(ours, theirs, 1)[:, 0] / factor)
    return Beam.unscored(problem.grid, unit[:, None])


def nearest_fit(problem: Problem, starts: Tensor) -> Beam:
    """Direct alignment from poses (B, K, P), or from the best shifts of the first of them."""
    beam = Beam.of(problem.grid, starts)
    if problem.geometry and len(problem.grid.shifts) == 2:
        # Fine detail is the more distinct, and coarse detail the less noisy.
        for side in (DIRECT_SIDE, DIRECT_SIDE / 2.5):
            beam = beam.join(_best_shift(problem, beam.unit[:, 0], side))
    beam = beam.scored(problem.level(problem.grey)).best(FINALISTS)
    finest = problem.grey.targets.side
    for side in [*sides(DIRECT_SIDE / 2, finest), finest]:
        beam = beam.refined(_level(problem, side), problem.moving, 6, rivals=False)
    return beam


def place(
    search: SearchEstimator, problem: Problem, kept: Collection[str], starts: Tensor
) -> Placed:
    """Fit the `kept` parameters from poses (B, K, P). `misfit` is what the others would add."""
    narrow = restricted(problem, kept)
    beam = nearest_fit(narrow, starts)
    found = search.solve(narrow, [Attempt(lambda *_: beam, is_final=True)])
    level, held = _level(problem), Beam.of(problem.grid, found.params[:, :1])
    unit = held.refined(level, problem.moving, 3, rivals=False).unit[:, 0]
    overlap = Overlap.of(problem, unit)
    precision = level.precision(torch.arange(len(unit), device=unit.device), unit)
    free = Posterior.of(unit, precision, overlap.metric(unit), problem.moving)
    misfit = (overlap.distances(held.unit)[:, 0].square() - free.spread.square()).clamp(min=0)
    floor = _UNSEEN**2 * invert(free.metric.double() + torch.eye(unit.shape[1], device=unit.device))
    return Placed(found._replace(misfit=misfit.sqrt()), unit, free.covariance.double() + floor)


def place_anyhow(
    search: SearchEstimator, problem: Problem, kept: Collection[str], start: Tensor, held: Placed
) -> Placed:
    """For one frame in doubt: from a neighbour's pose (1, 1, P), and then by its features."""

    def simplest(starts: Tensor) -> Placed:
        narrow = place(search, problem, kept, starts)
        if narrow.found.odds[0, 0] > 0 and narrow.found.misfit < problem.tolerance / 2:
            return narrow
        wide = place(search, problem, problem.grid.space.names, starts)
        is_better = wide.found.odds[0, 0] > narrow.found.odds[0, 0].clamp(min=0)
        return wide if is_better else narrow

    nearby = simplest(torch.cat([start, held.found.params[:, :1]], 1))
    if is_sure(problem, nearby.found):
        return nearby
    own = Beam.of(problem.grid, nearby.found.params)
    matched = search.solve(
        problem, [Attempt(lambda *_: own), *_MATCHES] if problem.is_large else None
    )
    overlap = Overlap.of(problem, problem.grid.space.to_unit(matched.params[:, 0]))

    def agrees(placed: Placed) -> bool:
        unit = problem.grid.space.to_unit(placed.found.params[:, :1])
        return bool(overlap.distances(unit) < problem.tolerance)

    if not agrees(nearby):
        matched = matched._replace(odds=matched.odds - _JUMP)
    if matched.log_score.exp() < 0.5:
        return nearby
    # Pixels give the finer pose, and features vouch for it if theirs is the same.
    if agrees(placed := nearby if agrees(nearby) else simplest(matched.params[:, :1])):
        matched = placed.found._replace(odds=placed.found.odds.maximum(matched.odds))
    return placed._replace(found=matched)


def is_sure(problem: Problem, found: Alignment) -> Tensor:
    return (found.log_score.exp() > 0.5) & (found.misfit < problem.tolerance / 2)


def shown_parameters(problem: Problem, placed: Placed | None = None) -> list[str]:
    """Those that vary from frame to frame, by backward elimination with Wald's test.

    Shifts always stay, and so does a parameter whose range leaves out its identity.
    """
    grid = problem.grid
    optional = {p.name for p in grid.space if p.can_rest} - grid.shifts
    kept = list(grid.space.names)
    if placed is None:
        return [name for name in kept if name not in optional] or kept
    weight, covariance = placed.weight.double() / placed.weight.sum(), placed.covariance
    gap = placed.unit.double() - placed.unit.median(0).values
    while optional and len(kept) > 1:
        variance = covariance.diagonal(dim1=1, dim2=2)
        scores = weight @ (gap.square() / variance) * grid.free(optional, gap.device)
        is_optional = torch.tensor(
            [name in optional for name in grid.space.names], device=gap.device
        )
        least, column = scores.where(is_optional, torch.inf).min(0)
        if least > _SHOWN:
            break
        way = covariance[:, :, column] / variance[:, column, None]
        gap = gap - way * gap[:, column, None]
        covariance = covariance - way[:, :, None] * covariance[:, None, column]
        optional.remove(name := grid.space.names[column])
        kept.remove(name)
    return kept
