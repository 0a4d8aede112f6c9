"""Score: one judgement of a refined pose, whoever proposed it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.canvas import is_lone
from mechkit.alignment.evidence import gather
from mechkit.alignment.identifier import as_table, column
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.refine import Refined
from mechkit.alignment.uncertainty import Overlap, Posterior
from mechkit.batching import chosen


class Alignment(NamedTuple):
    """What was found for each of B pairs."""

    params: Tensor
    """(B, K, P): the winner, then its rivals."""
    support: Tensor
    """(B, K)"""
    odds: Tensor
    """(B, 2): log-odds that the images are related, and that the winner is then the pose."""
    misfit: Tensor
    """(B,): the mean movement, in pixels, that no pose of the mechanism explains."""
    spread: Tensor
    """(B,): the standard error of a point, in pixels."""
    overlap: Tensor
    """(B,): the share of the target that the source covers."""
    evidence: Tensor
    """(B, M): what the identifier was shown."""

    @property
    def log_score(self) -> Tensor:
        return functional.logsigmoid(self.odds).sum(1)

    @property
    def is_faint(self) -> Tensor:
        """Whether (B,) under half of a large pair's cells agree."""
        return column(self.evidence, "coarse share") < 0

    def select(self, rows: Tensor) -> "Alignment":
        return Alignment(*(own[rows] for own in self))

    @classmethod
    def nothing(cls, problem: Problem) -> "Alignment":
        """What any finding beats."""
        zeros = problem.grey.targets.images.new_zeros(len(problem.grey))
        rest = problem.grid.space.from_unit(problem.resting_pose(zeros.device))
        params, support = rest.repeat(len(zeros), FINALISTS, 1), zeros[:, None].repeat(1, FINALISTS)
        odds = support[:, :2] - 1e4
        return cls(params, support, odds, zeros, zeros, zeros, as_table({"fit": zeros}))

    def improved(self, rows: Tensor, found: "Alignment") -> "Alignment":
        """With what was `found` for these rows, where that scores higher."""
        wins = found.log_score > self.log_score[rows]
        merged = (
            old.index_copy(0, rows, chosen(wins, new, old[rows]))
            for old, new in zip(self, found, strict=True)
        )
        return Alignment(*merged)


def score(
    problem: Problem,
    pairs: MapPairs,
    refined: Refined,
    held: Alignment,
    identifier: Callable[[Tensor], Tensor],
    simplify: bool,
) -> Alignment:
    """Judge the leaders against the images, their runners-up and all that is `held` so far."""
    (beam, tracking), grid = refined, problem.grid
    space, unit = grid.space, grid.space.to_unit(beam.params[:, 0])
    is_plain = problem.geometry and not grid.still
    side = DIRECT_SIDE * (3 if tracking and is_lone(pairs.targets) else 1)
    level = problem.level(pairs, side) if is_plain else problem.rendered(detail=1)
    rows = torch.arange(len(unit), device=unit.device)
    precision = tracking.precision[None] if tracking else level.precision(rows, unit)
    overlap = Overlap.of(problem, unit)
    posterior = simplest = Posterior.of(unit, precision, overlap.metric(unit), problem.moving)
    if simplify and problem.can_match:
        # A turn or a shift that is dropped may still be in doubt, so it stays in the posterior.
        slight = problem.tolerance / (3 if tracking else 15)
        posterior = _without(problem, posterior, grid.distorting, 10 * slight)
        simplest = _without(problem, posterior, frozenset(grid.moving) - grid.distorting, slight)
    winner = space.wrap(space.from_unit(simplest.unit))
    winner = space.identity(unit.device).where(simplest.is_dropped, winner)

    rivals = Beam(grid, beam.unit[:, 1:], beam.scores[:, 1:])
    rivals = rivals.join(Beam(grid, space.to_unit(held.params), held.support))
    table = as_table(
        gather(problem, pairs, level, posterior, overlap, beam.scores[:, 0], rivals, tracking)
    )
    is_distinct = overlap.distances(rivals.unit) > problem.tolerance
    kept = rivals.scores.where(is_distinct, -1).topk(FINALISTS - 1).indices
    return Alignment(
        torch.cat([winner[:, None], rivals.params.take_along_dim(kept[..., None], 1)], 1),
        torch.cat([beam.scores[:, :1], rivals.scores.gather(1, kept)], 1),
        identifier(table),
        tracking.misfit[None] if tracking else torch.zeros_like(overlap.share),
        posterior.spread,
        overlap.share,
        table,
    )


def _without(
    problem: Problem, posterior: Posterior, names: frozenset[str], most: float
) -> Posterior:
    """With those of these parameters at their identity that the images give no evidence for."""
    grid, device = problem.grid, posterior.unit.device
    names &= {p.name for p in grid.space if p.can_rest}
    identity = grid.space.to_unit(grid.space.identity(device))
    return posterior.simplified(identity, grid.free(names, device), len(names), most)
