"""Hypothesis and verification: a classifier, if there is one, proposes; the verifier decides."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.errors import MechkitError
from mechkit.interfaces import Evidence, Tools, Verifier
from mechkit.recognition.classifier import Classifier
from mechkit.recognition.framing import Reading
from mechkit.recognition.library import Library
from mechkit.recognition.proposer import Opinion, Proposer
from mechkit.recognition.rejection import Rejection, misfit

FINALISTS = 4
_EVIDENCE_WEIGHT = 7.0  # log-odds for each unit of misfit
_SHARED_WEIGHT = 0.79  # of that, where a classifier has a say too
_BY_CHANCE = -2.7  # a misfit
_OUT_OF_REACH = 7.0  # log-odds that no classifier makes up


class Verdicts(NamedTuple):
    """The leading classes (B, F) of each query, best first, with evidence between canvases."""

    classes: Tensor
    probabilities: Tensor
    evidence: Evidence
    known: Tensor
    """(B,): the probability that the query belongs to any of the classes."""
    by_classifier: Tensor
    """(B,)"""
    readings: list[Reading]


@attrs.frozen
class Policy:
    """How far the classifier is believed. The paper's is `Policy(10, 0.9999, recheck=False)`."""

    top_k: int | None = None
    """Only this many of its classes are verified."""
    threshold: float | None = None
    """At this confidence, its answer stands unverified."""
    recheck: bool = True
    """Whether it also judges each leading class's undone view."""
    explain: bool = False
    """Whether the answers that it decides alone get evidence too."""

    def __attrs_post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise MechkitError(f"Cannot verify {self.top_k} classes. Give a top-k of 1 or more.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise MechkitError(f"{self.threshold} is no probability. Give a threshold in [0, 1].")


class Engine:
    def __init__(
        self,
        library: Library,
        tools: Tools,
        verifier: Verifier,
        classifier: Classifier | None,
        policy: Policy,
    ) -> None:
        """`tools` are for the mechanism that the library's framer leaves to search."""
        self.library, self.tools, self._policy = library, tools, policy
        self._proposer = classifier and Proposer(classifier, library)
        self._gallery = verifier.prepare(library.references, tools)
        self._rejection = Rejection.calibrate(
            self._gallery, library.references, verifier.calibration_trials
        )

    def __call__(self, queries: Sequence[Sequence[Reading]]) -> Verdicts:
        """Decide each query by whichever of its readings fits best."""
        readings = list(itertools.chain(*queries))
        canvases = torch.stack([reading.canvas for reading in readings])
        opinion = self._proposer.propose(readings) if self._proposer else None
        hypotheses, settled = self._hypotheses(opinion, canvases)
        evidence = self._verify(canvases, hypotheses)
        logits = _log_odds(evidence.score).masked_fill(~hypotheses, -math.inf)
        if self._proposer and opinion:
            if self._policy.recheck:
                logits = _rechecked(self._proposer, logits, opinion, evidence, readings)
            logits = opinion.log_probabilities.where(settled[:, None], logits)
        probabilities, classes = logits.softmax(1).topk(min(FINALISTS, logits.shape[1]))

        fits = misfit(evidence.score.gather(1, classes[:, :1]))[:, 0]
        misfits = fits + fits.new_tensor([reading.handicap for reading in readings])
        costs = misfits.tolist()
        bounds = itertools.pairwise(itertools.accumulate(map(len, queries), initial=0))
        rows = [min(range(start, stop), key=costs.__getitem__) for start, stop in bounds]
        finalists = torch.tensor(rows, device=classes.device)[:, None], classes[rows]
        return Verdicts(
            classes[rows],
            probabilities[rows],
            Evidence(*(column[finalists] for column in evidence)),
            self._rejection.known(misfits).masked_fill(settled, 1)[rows],
            settled[rows],
            [readings[row] for row in rows],
        )

    def _hypotheses(self, opinion: Opinion | None, canvases: Tensor) -> tuple[Tensor, Tensor]:
        """The classes (B, K) to verify, and the queries (B,) that the classifier settles."""
        count, policy = len(self.library.classes), self._policy
        nothing = canvases.new_zeros(len(canvases), count, dtype=torch.bool)
        if opinion is None:
            return ~nothing, nothing[:, 0]
        top = opinion.log_probabilities.topk(min(policy.top_k or count, count))
        threshold = math.inf if policy.threshold is None else policy.threshold
        settled = top.values[:, 0].double().exp() >= threshold
        return nothing.scatter(1, top.indices, True) & (~settled[:, None] | policy.explain), settled

    def _verify(self, canvases: Tensor, hypotheses: Tensor) -> Evidence:
        identity = self.tools.mechanism.space.identity(canvases.device)
        evidence = Evidence(
            torch.zeros_like(hypotheses, dtype=torch.long),
            identity.repeat(*hypotheses.shape, 1),
            torch.zeros_like(hypotheses, dtype=canvases.dtype),
        )
        if (active := hypotheses.any(1)).any():
            found = self._gallery.verify(canvases[active], hypotheses[active])
            for whole, part in zip(evidence, found, strict=True):
                whole[active] = part
        return evidence


def _log_odds(score: Tensor) -> Tensor:
    # Between two all but perfect fits, the better is so by chance.
    telling = torch.logaddexp(2 * misfit(score), score.new_tensor(2 * _BY_CHANCE)) / 2
    # The last term only keeps the order of scores that are all next to nothing.
    return -_EVIDENCE_WEIGHT * telling + 0.01 * score.clamp(min=1e-30).log()


def _rechecked(
    proposer: Proposer,
    logits: Tensor,
    opinion: Opinion,
    evidence: Evidence,
    readings: list[Reading],
) -> Tensor:
    """Where the verifier leaves several classes in reach, add the classifier's support for each."""
    leading = logits > logits.amax(1, keepdim=True) - _OUT_OF_REACH
    leading &= logits >= logits.topk(min(FINALISTS, logits.shape[1])).values[:, -1:]
    leading &= leading.sum(1, keepdim=True) > 1
    if not leading.any():
        return logits
    rows, classes = leading.nonzero().unbind(1)
    claims = (column[leading] for column in (*evidence[:2], opinion.conviction))
    support = proposer.support([readings[row] for row in rows.tolist()], classes, *claims)
    rechecked = logits.masked_fill(leading.any(1, keepdim=True), -math.inf)
    rechecked[leading] = _SHARED_WEIGHT * logits[leading] + support
    return rechecked
