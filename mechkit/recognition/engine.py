"""One attempt at some queries: retrieve and pose by the verifier, re-rank, then decide."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.alignment.grid import Grid
from mechkit.batching import constant
from mechkit.errors import MechkitError
from mechkit.interfaces import Evidence, Gallery, References, Tools
from mechkit.recognition.calibration import Trials
from mechkit.recognition.decision import Calibration, Case, Terms, fit_term, misfit
from mechkit.recognition.framing import Framer, Reading
from mechkit.recognition.library import Library
from mechkit.recognition.proposer import Opinion, Proposer
from mechkit.recognition.realign import Realigner
from mechkit.recognition.reranker import Reranker

FINALISTS = 4
_OUT_OF_REACH = 7.0  # log-odds that no undone view makes up
_SMALL_CHANGE = 2.0  # steps of the grid


class Verdicts(NamedTuple):
    """The leading classes (B, F) of each query, best first, with evidence between canvases."""

    classes: Tensor
    probabilities: Tensor
    evidence: Evidence
    confidence: Tensor
    doubts: Tensor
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
    """Whether it has a say among the verified classes, on the query as it is and undone."""
    explain: bool = False
    """Whether the answers that it decides alone get evidence too."""

    def __attrs_post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise MechkitError(f"Cannot verify {self.top_k} classes. Give a top-k of 1 or more.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise MechkitError(f"{self.threshold} is no probability. Give a threshold in [0, 1].")

    def check(self, has_classifier: bool) -> None:
        if not has_classifier and (self.top_k is not None or self.threshold is not None):
            raise MechkitError("--top-k and --threshold act on a classifier. Add --classifier.")


@attrs.frozen(eq=False)
class Engine:
    """Row n of each tensor is the library's nth reference."""

    library: Library
    framer: Framer
    tools: Tools
    """For the mechanism that the framer leaves to search."""
    references: References
    matrices: Tensor
    """From each reference's own pixels to its canvas."""
    gallery: Gallery
    reranker: Reranker | Realigner | None
    proposer: Proposer | None
    policy: Policy
    calibration: Calibration

    def __call__(self, queries: Sequence[Sequence[Reading]]) -> Verdicts:
        """Decide each query by whichever of its readings fits best."""
        readings = list(itertools.chain(*queries))
        canvases = torch.stack([reading.canvas for reading in readings])
        opinion = self.proposer(readings) if self.proposer else None
        hypotheses, settled = self._hypotheses(opinion, canvases)
        evidence = self._verify(canvases, hypotheses & (~settled[:, None] | self.policy.explain))
        if len(readings) > len(queries):
            places = _best_readings(queries, evidence)
            rows = torch.tensor(places, device=canvases.device)
            readings, evidence = [readings[place] for place in places], evidence.select(rows)
            hypotheses, settled = hypotheses[rows], settled[rows]
            opinion = opinion and Opinion(*(column[rows] for column in opinion))

        [case], evidence = self._weigh(readings, evidence, opinion, [hypotheses])
        probabilities, confidence, doubts = self.calibration.decide(case)
        if opinion:
            own = opinion.log_probabilities.softmax(1)
            probabilities = own.where(settled[:, None], probabilities)
            confidence, doubts = own.amax(1).where(settled, confidence), doubts * ~settled[:, None]
        probabilities, classes = probabilities.topk(min(FINALISTS, probabilities.shape[1]))
        finalists = evidence.select(
            (torch.arange(len(classes), device=classes.device)[:, None], classes)
        )
        return Verdicts(classes, probabilities, finalists, confidence, doubts, settled, readings)

    def try_out(self, rows: Tensor) -> Trials:
        """Treat the references in `rows` as queries."""
        images, classes, class_count = self.references
        kept = torch.ones_like(classes, dtype=torch.bool).index_fill(0, rows, False)
        others = classes[rows, None] != torch.arange(class_count, device=rows.device)
        everyone = torch.ones_like(others)
        evidence = self.gallery.keeping(kept).verify(images[rows], everyone)
        readings, opinion = [], None
        if self.reranker:
            readings = list(self.library.readings(self.framer, rows.tolist(), rows.device))
            opinion = self.proposer(readings) if self.proposer else None
        cases, _ = self._weigh(readings, evidence, opinion, [everyone, others], rows)
        return Trials(cases[0], cases[1], classes[rows])

    def _hypotheses(self, opinion: Opinion | None, canvases: Tensor) -> tuple[Tensor, Tensor]:
        """The classes (B, K) that may win, and the queries (B,) that the classifier settles."""
        count, policy = self.references.class_count, self.policy
        nothing = canvases.new_zeros(len(canvases), count, dtype=torch.bool)
        if opinion is None:
            return ~nothing, nothing[:, 0]
        top = opinion.log_probabilities.topk(min(policy.top_k or count, count))
        threshold = math.inf if policy.threshold is None else policy.threshold
        return nothing.scatter(1, top.indices, True), top.values[:, 0].double().exp() >= threshold

    def _verify(self, canvases: Tensor, hypotheses: Tensor) -> Evidence:
        if self.policy.threshold is None:
            return self.gallery.verify(canvases, hypotheses)
        identity = self.tools.mechanism.space.identity(canvases.device)
        evidence = Evidence(
            torch.zeros_like(hypotheses, dtype=torch.long),
            identity.repeat(*hypotheses.shape, 1),
            torch.zeros_like(hypotheses, dtype=canvases.dtype),
        )
        if (active := hypotheses.any(1)).any():
            found = self.gallery.verify(canvases[active], hypotheses[active])
            for whole, part in zip(evidence, found, strict=True):
                whole[active] = part
        return evidence

    def _weigh(
        self,
        readings: Sequence[Reading],
        evidence: Evidence,
        opinion: Opinion | None,
        choices: list[Tensor],
        own_rows: Tensor | None = None,
    ) -> tuple[list[Case], Evidence]:
        """A case for each of several `choices` (B, K) of classes, and the evidence improved."""
        classes, score = self.references.classes, evidence.score
        sizes = score.new_zeros(score.shape[1]).scatter_add(
            0, classes, score.new_ones(len(classes))
        )
        # The more references a class has, the better it explains anything at all.
        shared = {
            "fit": fit_term(score),
            "rarity": (sizes.log().mean() - sizes.log()).expand_as(score),
        }
        cues: list[Terms] = [{} for _ in choices]
        blemishes = torch.zeros_like(score)
        if self.reranker:
            allowed = [hypotheses[:, classes] for hypotheses in choices]
            if own_rows is not None:
                allowed = [mask.scatter(1, own_rows[:, None], False) for mask in allowed]
            cues, evidence, blemishes = self.reranker(readings, evidence, allowed)
        if self.proposer and opinion and self.policy.recheck:
            visual = self.calibration.logits(shared | cues[0], choices[0])
            shared |= self._support(self.proposer, readings, evidence, opinion, visual)
        rest = misfit(score), blemishes, self._nearness(evidence.params)
        cases = [Case(shared | own, mask, *rest) for own, mask in zip(cues, choices, strict=True)]
        return cases, evidence

    def _nearness(self, params: Tensor) -> Tensor:
        shape = self.framer.size, self.framer.size
        grid = Grid.of(self.tools.mechanism).fitted(shape, shape)
        still = grid.space.identity(params.device)
        gaps = grid.space.to_unit(
            still + grid.space.difference(params, still)
        ) - grid.space.to_unit(still)
        steps = (gaps * constant(grid.steps, gaps.device)).norm(dim=2)
        # A verifier alone has less in hand, so there it only settles ties.
        return torch.exp((steps / _SMALL_CHANGE).square() / -2) * (1.0 if self.reranker else 0.1)

    def _support(
        self,
        proposer: Proposer,
        readings: Sequence[Reading],
        evidence: Evidence,
        opinion: Opinion,
        visual: Tensor,
    ) -> Terms:
        """The classifier's terms. It is shown undone views only of the classes that might win."""
        queries = torch.stack([reading.matrix for reading in readings])
        params = self.framer.unframed(
            evidence.params.flatten(0, 1),
            self.matrices[evidence.reference.flatten()],
            queries.repeat_interleave(visual.shape[1], 0),
        ).view_as(evidence.params)
        support = proposer.upright_support(readings, evidence.reference, params, opinion)
        both = self.calibration.logits(
            {"classifier": support, "upright": opinion.conviction}, visual.isfinite()
        )
        behind = torch.stack([x - x.amax(1, keepdim=True) for x in (visual, visual + both)]).amax(0)
        leading = behind >= behind.topk(min(FINALISTS, behind.shape[1])).values[:, -1:]
        leading &= (behind > -_OUT_OF_REACH) & (evidence.score > 0)
        rows, classes = (leading & (leading.sum(1, keepdim=True) > 1)).nonzero().unbind(1)
        if len(rows) and self.calibration.weights["classifier"]:
            claims = evidence.reference[rows, classes], params[rows, classes], classes
            undone = proposer.undone_support([readings[row] for row in rows.tolist()], *claims)
            support[rows, classes] = support[rows, classes].logaddexp(undone)
        return {"classifier": support, "upright": opinion.conviction}


def _best_readings(queries: Sequence[Sequence[Reading]], evidence: Evidence) -> list[int]:
    """For each query, the place of its best reading among all."""
    misfits = zip(misfit(evidence.score.amax(1)).tolist(), itertools.chain(*queries), strict=True)
    costs = [value + reading.handicap for value, reading in misfits]
    bounds = itertools.pairwise(itertools.accumulate(map(len, queries), initial=0))
    return [min(range(start, stop), key=costs.__getitem__) for start, stop in bounds]
