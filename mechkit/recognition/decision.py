"""From evidence to probabilities: a log-linear model, and limits on how far members stray."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.batching import constant

_BY_CHANCE = -2.7  # a misfit
_MOST = 0.65  # of the vote
_MISFIT_STEEPNESS = 10.0
_BLEMISH_STEEPNESS = 15.0

Terms = dict[str, Tensor]
"""By name, one number (B, K) for each query and class."""


def joined(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def misfit(score: Tensor) -> Tensor:
    """The logarithm of what a score leaves unexplained, beyond what resampling alone would."""
    return (1.02 - score).log()


def fit_term(score: Tensor) -> Tensor:
    # Between two all but perfect fits, the better is so by chance.
    telling = torch.logaddexp(2 * misfit(score), torch.full_like(score, 2 * _BY_CHANCE)) / 2
    # The last term only keeps the order of scores that are all next to nothing.
    return 0.0015 * score.clamp(min=1e-30).log() - telling


class Case(NamedTuple):
    """All that a decision rests on. Each tensor is (B, K)."""

    terms: Terms
    hypotheses: Tensor
    misfits: Tensor
    blemishes: Tensor
    nearness: Tensor
    """Log-odds in favour of a class that needs only a small change."""


class Decision(NamedTuple):
    probabilities: Tensor
    """(B, K)"""
    confidence: Tensor
    """(B,): the winner's probability, with no credit for needing a smaller change."""
    doubts: Tensor
    """(B, 3): the probabilities that it fits too poorly, has a blemish, or resembles no class."""


@attrs.frozen
class Calibration:
    """What the references showed. Its fields are JSON values."""

    weights: dict[str, float]
    misfit_limit: float | None = None
    """The misfit at which a query is as likely as not to belong to its best class."""
    blemish_limit: float | None = None
    familiarity: list[float] | None = None
    """The weights of `signs`."""

    def logits(self, terms: Terms, hypotheses: Tensor) -> Tensor:
        total = torch.stack([self.weights[name] * term for name, term in terms.items()]).sum(0)
        return total.masked_fill(~hypotheses, -math.inf)

    def signs(self, case: Case, winners: Tensor) -> Tensor:
        """What shows (B, 4) that queries are of these classes (B, 1), and of no unknown one."""
        logits = self.logits(case.terms, case.hypotheses)
        own = logits.gather(1, winners)
        rival = logits.scatter(1, winners, 0).amax(1, keepdim=True)  # 0 is an even share
        return torch.cat(
            [own, own - rival, case.misfits.gather(1, winners), torch.ones_like(own)], 1
        )

    def _has_twins(self, case: Case) -> Tensor:
        """Whether (B,) two classes each get most of the vote, by different views of the query.

        They then turn into each other, and what is left between them is chance.
        """
        votes = {name: term for name, term in case.terms.items() if name not in ("fit", "rarity")}
        if not votes or "classifier" in votes:
            return torch.zeros_like(case.hypotheses[:, 0])
        shares = self.logits(votes, case.hypotheses) / sum(self.weights[name] for name in votes)
        return (shares + 1 / case.hypotheses.sum(1, keepdim=True) > _MOST).sum(1) > 1

    def decide(self, case: Case) -> Decision:
        logits = self.logits(case.terms, case.hypotheses)
        probabilities = (logits + case.nearness).softmax(1)
        winners = probabilities.argmax(1, keepdim=True)
        confidence = probabilities.minimum(logits.softmax(1)).gather(1, winners)[:, 0]
        confidence = confidence.clamp(max=0.5).where(self._has_twins(case), confidence)
        odds = logits.new_full((len(logits), 3), -math.inf)
        # A query is a stranger only if it is one to every class that contends for it.
        contends = probabilities >= probabilities.amax(1, keepdim=True) / 3
        limits = (
            (self.misfit_limit, case.misfits, _MISFIT_STEEPNESS),
            (self.blemish_limit, case.blemishes, _BLEMISH_STEEPNESS),
        )
        for column, (limit, values, steepness) in enumerate(limits):
            if limit is not None:
                odds[:, column] = steepness * (values.where(contends, math.inf).amin(1) - limit)
        if self.familiarity is not None:
            odds[:, 2] = -self.signs(case, winners) @ constant(self.familiarity, logits.device)
        return Decision(probabilities, confidence, odds.sigmoid())
