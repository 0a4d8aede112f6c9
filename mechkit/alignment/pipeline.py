"""Follow a batch of pairs through the stages: prepare, propose, refine, score, select."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.attempts import Attempt, attempts_for
from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.evidence import gather
from mechkit.alignment.identifier import as_table, bundled_identifier
from mechkit.alignment.matching import patch_features
from mechkit.alignment.prepare import MapPairs, Prepared
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.proposers import by_estimator, sides
from mechkit.alignment.refine import Refined, refine_large, refine_small, with_tone
from mechkit.alignment.uncertainty import Overlap, Posterior
from mechkit.imaging import mean_side
from mechkit.interfaces import Candidates, Estimator, LocalFeatures
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE

_SURE = 0.9
_SURE_IF_LARGE = 0.5  # there, the further attempts cost ten times the first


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

    def select(self, rows: Tensor) -> "Alignment":
        return Alignment(*(column[rows] for column in self))


@attrs.frozen
class SearchEstimator:
    """An `Estimator` that needs only the mechanism.

    Without learned `features`, patches of pixels stand in; without an `identifier`, that of the
    default model. With a `proposer`, its poses are only scored.
    """

    mechanism: Mechanism
    features: LocalFeatures | None = None
    identifier: Callable[[Tensor], Tensor] | None = None
    proposer: Estimator | None = None

    @torch.no_grad()
    def __call__(
        self, sources: Tensor, targets: Tensor, starts: Tensor | None = None
    ) -> Candidates:
        """With `starts` (B, K, P), refine those poses and skip the global search."""
        if starts is not None:
            return self._from_starts(self.problem(sources, targets), starts)
        found = self.align(sources, targets)
        return Candidates(found.params, found.support.cummin(1).values)

    def problem(self, sources: Tensor | Prepared, targets: Tensor | Prepared) -> Problem:
        first = sources if isinstance(sources, Prepared) else Prepared.of(sources)
        second = targets if isinstance(targets, Prepared) else Prepared.of(targets, like=first)
        return Problem.of(self.mechanism, self.features or patch_features, first, second)

    @torch.no_grad()
    def align(self, sources: Tensor | Prepared, targets: Tensor | Prepared) -> Alignment:
        problem = self.problem(sources, targets)
        if not problem.is_large:
            return self.solve(problem)
        rows = torch.arange(len(problem.grey), device=problem.grey.device).split(1)
        found = (self.solve(problem.select(row)) for row in rows)
        return Alignment(*map(torch.cat, zip(*found, strict=True)))

    def solve(self, problem: Problem, attempts: list[Attempt] | None = None) -> Alignment:
        """The best that the attempts find. A large problem holds one pair."""
        found = [best for _, _, best in self.trials(problem, attempts)]
        return found[-1] if found else _nothing(problem)

    def trials(
        self, problem: Problem, attempts: list[Attempt] | None = None
    ) -> Iterator[tuple[Tensor, Alignment, Alignment]]:
        """For each attempt: the rows still unsure, what it found for them, and the best so far."""
        if self.proposer:
            attempts = [Attempt(functools.partial(by_estimator, self.proposer), is_final=True)]
        best, sure = _nothing(problem), _SURE_IF_LARGE if problem.is_large else _SURE
        rows = torch.arange(len(problem.grey), device=problem.grey.device)
        for attempt in attempts or attempts_for(problem):
            own, pairs = rows, problem.grey.select(rows)
            if attempt.show:
                suited, pairs = attempt.show(pairs)
                own = rows[suited]
            if not len(own):
                continue
            held = best.select(own)
            if (found := self._attempt(attempt, problem.select(own), pairs, held)) is None:
                continue
            wins = (found.log_score > held.log_score).nonzero()[:, 0]
            best = Alignment(
                *(
                    old.index_copy(0, own[wins], new[wins])
                    for old, new in zip(best, found, strict=True)
                )
            )
            yield own, found, best
            if not len(rows := (best.log_score.exp() < sure).nonzero()[:, 0]):
                return

    def _attempt(
        self, attempt: Attempt, problem: Problem, pairs: MapPairs, held: Alignment
    ) -> Alignment | None:
        if (beam := attempt.propose(problem, pairs)) is None:
            return None
        if attempt.is_final:
            return self._scored(problem, pairs, Refined(beam.padded(FINALISTS)), held, False)
        if problem.is_large:
            refined = refine_large(problem, pairs, beam, 1.15 * float(held.support[0, 0]))
        else:
            refined = refine_small(problem, pairs, beam)
        if refined is None:
            return None
        return self._scored(
            problem, pairs, refined._replace(beam=with_tone(problem, refined.beam)), held, True
        )

    def _scored(
        self, problem: Problem, pairs: MapPairs, refined: Refined, held: Alignment, simplify: bool
    ) -> Alignment:
        (beam, tracking), grid, device = refined, problem.grid, pairs.device
        space, unit = grid.space, grid.space.to_unit(beam.params[:, 0])
        is_plain = problem.geometry and not grid.still
        level = problem.level(pairs) if is_plain else problem.rendered(detail=1)
        rows = torch.arange(len(unit), device=device)
        precision = tracking.precision[None] if tracking else level.precision(rows, unit)
        overlap = Overlap.of(problem, unit)
        posterior = simplest = Posterior.of(unit, precision, overlap.metric(unit), problem.moving)
        identity = space.identity(device)
        if simplify and problem.can_match:
            possible = {p.name for p in space if p.low <= p.identity <= p.high} - grid.still
            slight = problem.tolerance / (3 if tracking else 15)
            # Shapes first. A turn or a shift that is dropped may still be in doubt.
            for names, most in (
                (possible & grid.distorting, 10 * slight),
                (possible - grid.distorting, slight),
            ):
                posterior, columns = simplest, grid.free(names, device)
                simplest = posterior.simplified(space.to_unit(identity), columns, len(names), most)
        rivals = Beam(grid, beam.unit[:, 1:], beam.scores[:, 1:])
        rivals = rivals.join(Beam(grid, space.to_unit(held.params), held.support))
        table = as_table(gather(problem, pairs, level, posterior, overlap, rivals, tracking))
        winner = identity.where(simplest.is_dropped, space.wrap(space.from_unit(simplest.unit)))
        kept = rivals.scores.where(overlap.distances(rivals.unit) > problem.tolerance, -1).topk(
            FINALISTS - 1
        )
        return Alignment(
            torch.cat(
                [winner[:, None], rivals.params.take_along_dim(kept.indices[..., None], 1)], 1
            ),
            torch.cat([beam.scores[:, :1], rivals.scores.gather(1, kept.indices)], 1),
            (self.identifier or bundled_identifier(device))(table),
            tracking.misfit[None] if tracking else torch.zeros_like(overlap.share),
            posterior.spread,
            overlap.share,
            table,
        )

    def _from_starts(self, problem: Problem, starts: Tensor) -> Candidates:
        beam = Beam.of(problem.grid, starts)
        finest = min(mean_side(problem.motion.target), DIRECT_SIDE)
        for side in sides(DECLARED_SIDE, finest):
            beam = beam.refined(problem.level(problem.grey, side), problem.moving, 4)
        beam = with_tone(problem, refine_small(problem, problem.grey, beam).beam)
        return Candidates(beam.params, beam.scores.cummin(1).values)


def _nothing(problem: Problem) -> Alignment:
    """What any finding beats."""
    zeros = problem.grey.targets.images.new_zeros(len(problem.grey))
    params = problem.grid.space.from_unit(problem.resting_pose).to(zeros.device)
    return Alignment(
        params.repeat(len(zeros), FINALISTS, 1),
        zeros[:, None].repeat(1, FINALISTS),
        zeros[:, None].repeat(1, 2) - 1e4,
        zeros,
        zeros,
        zeros,
        as_table({"fit": zeros}),
    )
