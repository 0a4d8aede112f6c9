"""References prepared for the search."""

import functools

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import (
    Embedding,
    Evidence,
    Gallery,
    References,
    SearchEstimator,
    Tools,
    misfit,
    mixed_precision,
    shape_of,
)
from mechkit.extend import chunk_size
from mechkit_plugins.search.arbiter import Arbiter
from mechkit_plugins.search.spans import Neighbours, Spans
from mechkit_plugins.search.survey import MOST_VIEWS, Sighting, Survey

_RANK = 48
_CONTENDERS = 3
_ARBITER_WEIGHT = 0.4
_VALUES_AT_ONCE = 2**24


@attrs.frozen(slots=False)
class SearchGallery:
    references: References
    tools: Tools
    embed: Embedding
    poses: Tensor
    """(A, P)"""
    features: Tensor
    """(1, M, D) if queries are undone, or (A, M, D) if the references are transformed.

    The references come first, then any variants of them.
    """
    owners: Tensor
    """(M,): the reference that each row of the features shows."""
    kept: Tensor

    def keeping(self, kept: Tensor) -> Gallery:
        return attrs.evolve(self, kept=kept)

    def _rows_of_classes(self, owners: Tensor | slice) -> list[Tensor]:
        classes = self.references.classes.where(self.kept, -1)[owners]
        return [(classes == k).nonzero()[:, 0] for k in range(self.references.class_count)]

    @functools.cached_property
    def _members(self) -> list[Tensor]:
        return self._rows_of_classes(slice(None))

    @functools.cached_property
    def _spans(self) -> Spans:
        return Spans.of(self.features, self._rows_of_classes(self.owners), _RANK)

    @functools.cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours.of(self._spans, self.features, self._members)

    @functools.cached_property
    def _survey(self) -> Survey:
        return Survey.of(self.tools.mechanism, self.poses, self.references.images, self._members)

    @functools.cached_property
    def _arbiter(self) -> Arbiter | None:
        # Calibration, which leaves references out, asks how well classes fit and not which wins.
        is_wanted = self.tools.mechanism.invertible and self.kept.all()
        return Arbiter.of(self.features[0], self._members) if is_wanted else None

    def verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        projections = min(len(self.poses), MOST_VIEWS) * self._spans.bases.shape[1:3].numel()
        values = max(projections, self._neighbours.offsets.numel())
        piece = chunk_size(_VALUES_AT_ONCE, values, queries.device)
        found = map(self._verify, queries.split(piece), hypotheses.split(piece))
        return Evidence(*map(torch.cat, zip(*found, strict=True)))

    def _verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        if self.tools.mechanism.invertible:
            pose, coordinates, score = self._survey(queries, hypotheses, self._project)
        else:
            poses = torch.arange(len(self.poses), device=queries.device).expand(len(queries), -1)
            pose, coordinates, score = Sighting.best(
                poses, self._spans.project(self.embed(queries))
            )
        reference = self._neighbours.nearest(coordinates, pose.clamp(max=len(self.features) - 1))
        evidence = Evidence(reference, self.poses[pose], score.clamp(max=1) * hypotheses)
        self._refine(queries, evidence)
        self._arbitrate(queries, self.poses[pose], evidence.score)
        return evidence

    def _view(self, queries: Tensor, params: Tensor) -> Tensor:
        piece = chunk_size(256, 1, queries.device)
        undone = map(self.tools.mechanism.unapply, queries.split(piece), params.split(piece))
        return torch.cat(list(map(self.embed, undone)))

    def _project(self, queries: Tensor, params: Tensor) -> Tensor:
        views = self._view(queries, params)
        with mixed_precision(views.device):
            return self._spans.project(views)[:, 0].float()

    def _refine(self, queries: Tensor, evidence: Evidence) -> None:
        """Fit the pose of each leading class to its reference, and score it there."""
        mechanism = self.tools.mechanism
        # A thin span fits badly between grid poses, so more of the runners-up get a chance.
        rank = self._spans.rank
        chosen = _contenders(evidence.score, _CONTENDERS + 8 // rank, 1.0, 0.05 + 0.4 / rank)
        if not len(queries := queries[chosen[0]]):
            return
        sources = self.references.images[evidence.reference[chosen]]
        starts = evidence.params[chosen][:, None]
        params = SearchEstimator(mechanism)(sources, queries, starts).params[:, 0]
        if mechanism.invertible:
            views = self._view(queries, params)
            in_span = self._spans.project(views)[:, 0].square().sum(2).gather(1, chosen[1][:, None])
            # A copy of a reference fits that one better than any blend.
            as_copy = (views * self.features[0, evidence.reference[chosen]]).sum(1).clamp(min=0)
            score = in_span[:, 0].maximum(as_copy.square())
        else:
            rebuilt = self.tools.renderer(sources, params)
            covered = mechanism.coverage(sources, params, shape_of(queries))
            score = _overlap_likeness(self.embed, rebuilt, queries, covered)
        evidence.params[chosen] = params
        evidence.score[chosen] = score.clamp(max=1).maximum(evidence.score[chosen])

    def _arbitrate(self, queries: Tensor, params: Tensor, score: Tensor) -> None:
        """In a close contest, lower the scores of the classes that the arbiter likes less."""
        chosen = _contenders(score, _CONTENDERS, 1.4, 0.01, least=2)
        if not len(chosen[0]) or self._arbiter is None:
            return
        liking = torch.full_like(score, -torch.inf)
        liking[chosen] = self._arbiter(self._view(queries[chosen[0]], params[chosen]), chosen[1])
        penalty = _ARBITER_WEIGHT * (liking.amax(1, keepdim=True) - liking)[chosen]
        lowered = score[chosen] - misfit(score[chosen]).exp() * penalty.expm1()
        score[chosen] = lowered.maximum(score[chosen] / 10)


def _contenders(
    score: Tensor, most: int, ratio: float, slack: float, least: int = 1
) -> tuple[Tensor, ...]:
    """The queries and classes of scores (B, K) that leave little more unexplained than the best.

    A query with under `least` such classes has none.
    """
    top = score.topk(min(most, score.shape[1]))
    in_reach = 1 - top.values <= ratio * (1 - top.values[:, :1]) + slack
    in_reach &= top.values > 0
    rows, ranks = (in_reach & (in_reach.sum(1, keepdim=True) >= least)).nonzero().unbind(1)
    return rows, top.indices[rows, ranks]


def _overlap_likeness(
    embed: Embedding, rebuilt: Tensor, queries: Tensor, covered: Tensor
) -> Tensor:
    """How alike (M,) reconstructions and their queries are, where they are `covered`."""
    # The edge that the two then share would pass for likeness.
    edge = embed(covered / 2) * (covered.amin((1, 2, 3)) == 0)[:, None]
    first, second = (
        functional.normalize(features - edge * (features * edge).sum(1, keepdim=True))
        for features in (embed(rebuilt * covered), embed(queries * covered))
    )
    likeness = (first * second).sum(1).clamp(min=0).square()
    return likeness * (covered.mean((1, 2, 3)) / 0.4).clamp(max=1) ** 0.25
