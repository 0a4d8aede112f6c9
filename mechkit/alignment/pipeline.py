"""Follow a batch of pairs through the stages: prepare, propose, refine, score, select."""

import functools
from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor

from mechkit.alignment.attempts import Attempt, attempts_for
from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.identifier import bundled_identifier
from mechkit.alignment.matching import patch_features
from mechkit.alignment.prepare import MapPairs, Prepared
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.proposers import by_estimator, sides
from mechkit.alignment.razor import simplest
from mechkit.alignment.refine import Refined, refine, refine_small, with_tone
from mechkit.alignment.score import Alignment as Alignment
from mechkit.alignment.score import score
from mechkit.imaging import mean_side
from mechkit.interfaces import Candidates, Estimator, LocalFeatures
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE

_LONG_SHOT = 1.5  # log-odds
_SURE = 0.9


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
        if not found:
            return Alignment.nothing(problem)
        is_whole_search = problem.is_large and not (attempts or self.proposer)
        return simplest(problem, found[-1]) if is_whole_search else found[-1]

    def trials(
        self, problem: Problem, attempts: list[Attempt] | None = None
    ) -> Iterator[tuple[Tensor, Alignment, Alignment]]:
        """For each attempt: the rows still unsure, what it found for them, and the best so far."""
        if self.proposer:
            attempts = [Attempt(functools.partial(by_estimator, self.proposer), is_final=True)]
        best = Alignment.nothing(problem)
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
            if attempt.is_long_shot:
                found.odds[:, 0] -= _LONG_SHOT
            best = best.improved(own, found)
            yield own, found, best
            if not len(rows := _is_unsure(problem, best).nonzero()[:, 0]):
                return

    def _attempt(
        self, attempt: Attempt, problem: Problem, pairs: MapPairs, held: Alignment
    ) -> Alignment | None:
        if (beam := attempt.propose(problem, pairs)) is None:
            return None
        refined = (
            Refined(beam.padded(FINALISTS))
            if attempt.is_final
            else refine(problem, pairs, beam, held.support)
        )
        if refined is None:
            return None
        identifier = self.identifier or bundled_identifier(pairs.device)
        return score(problem, pairs, refined, held, identifier, simplify=not attempt.is_final)

    def _from_starts(self, problem: Problem, starts: Tensor) -> Candidates:
        beam = Beam.of(problem.grid, starts)
        finest = min(mean_side(problem.motion.target), DIRECT_SIDE)
        for side in sides(DECLARED_SIDE, finest):
            beam = beam.refined(problem.level(problem.grey, side), problem.moving, 4)
        beam = with_tone(problem, refine_small(problem, problem.grey, beam, 4).beam)
        return Candidates(beam.params, beam.scores.cummin(1).values)


def _is_unsure(problem: Problem, best: Alignment) -> Tensor:
    """Which pairs (B,) get another attempt. On a large one, the rest cost ten times the first."""
    if not problem.is_large:
        return best.log_score.exp() < _SURE
    # A faint match that is only approximate may be a local optimum.
    return (best.odds < 0).any(1) | (best.is_faint & (best.misfit > problem.tolerance))
