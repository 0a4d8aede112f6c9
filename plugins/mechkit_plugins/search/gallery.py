"""References prepared for the search.

A class is the subspace that its references' embeddings span, so a query may be explained by a
blend of them, and the cost of a query hardly grows with their number.
"""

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
    shape_of,
)
from mechkit_plugins.search.likeness import overlap_likeness, subspace, thumbnail_likeness

MAX_POSES = 2048
MAX_VIEWS = 160  # with more poses than this, thumbnails choose which to embed
_SHORTLIST = 48
_CONTENDERS = 3
_REFINE_WITHIN = 1.3
_FEW = 64
_VALUES_AT_ONCE = 2**24


@attrs.frozen
class SearchGallery:
    references: References
    tools: Tools
    embed: Embedding
    poses: Tensor
    """(A, P)"""
    features: Tensor
    """(1, N, D) if queries are undone, or (A, N, D) if the references are transformed."""
    kept: Tensor
    members: list[Tensor] = attrs.field(init=False)
    bases: Tensor = attrs.field(init=False)
    """(1 or A, K, rank, D)"""

    @members.default
    def _members(self) -> list[Tensor]:
        classes = self.references.classes.where(self.kept, -1)
        return [(classes == k).nonzero()[:, 0] for k in range(self.references.class_count)]

    @bases.default
    def _bases(self) -> Tensor:
        bases = [subspace(self.features[:, members]) for members in self.members]
        rank = max(basis.shape[1] for basis in bases)
        return torch.stack([functional.pad(b, (0, 0, 0, rank - b.shape[1])) for b in bases], 1)

    def keeping(self, kept: Tensor) -> Gallery:
        return attrs.evolve(self, kept=kept)

    def verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        projections = min(len(self.poses), MAX_VIEWS) * self.bases.shape[1:3].numel()
        piece = max(1, min(128, _VALUES_AT_ONCE // projections)) * (1 if queries.is_cpu else 16)
        found = map(self._verify, queries.split(piece), hypotheses.split(piece))
        return Evidence(*map(torch.cat, zip(*found, strict=True)))

    def _verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        poses = self.poses.expand(len(queries), -1, -1)
        if self.tools.mechanism.invertible:
            if len(self.poses) > MAX_VIEWS:
                images = self.references.images[self.kept]
                likeness = thumbnail_likeness(self.tools.mechanism, self.poses, queries, images)
                poses = self.poses[likeness.topk(_SHORTLIST).indices]
            views = self._view(queries.repeat_interleave(poses.shape[1], 0), poses.flatten(0, 1))
            views = views.unflatten(0, poses.shape[:2])
            projections = torch.einsum("bad,krd->bakr", views, self.bases[0])
        else:
            views = self.embed(queries)[:, None]
            projections = torch.einsum("bd,akrd->bakr", views[:, 0], self.bases)
        score, pose = projections.square().sum(3).max(1)
        evidence = Evidence(
            self._nearest(views, pose), poses.take_along_dim(pose[..., None], 1), score * hypotheses
        )
        self._refine(queries, evidence)
        return evidence._replace(score=evidence.score.clamp(0, 1))

    def _view(self, queries: Tensor, params: Tensor) -> Tensor:
        piece = 512 if queries.is_cpu else len(queries)
        undone = map(self.tools.mechanism.unapply, queries.split(piece), params.split(piece))
        return torch.cat(list(map(self.embed, undone)))

    def _nearest(self, views: Tensor, pose: Tensor) -> Tensor:
        """The reference (B, K) of each class that is most like the query at that class's pose."""
        rows = torch.arange(len(views), device=views.device)
        nearest = []
        for members, own in zip(self.members, pose.unbind(1), strict=True):
            if len(self.features) == 1:
                likeness = (
                    views[rows, own.clamp(max=views.shape[1] - 1)] @ self.features[0, members].T
                )
            else:
                likeness = (self.features[:, members] @ views[:, 0].T)[own, :, rows]
            nearest.append(members[likeness.argmax(1)])
        return torch.stack(nearest, 1)

    def _refine(self, queries: Tensor, evidence: Evidence) -> None:
        """Fit the pose of each leading class to its reference, and score it there."""
        mechanism, class_count = self.tools.mechanism, evidence.score.shape[1]
        # So many poses are covered only thinly, so a few references are each searched afresh.
        afresh = len(self.poses) == MAX_POSES and len(self.kept) <= _FEW
        # A lone reference fits badly between grid poses, so more of the runners-up get a chance.
        rank = self.bases.shape[2]
        most, slack = _CONTENDERS + 8 // rank, 0.1 + 0.3 / rank
        top = evidence.score.topk(class_count if afresh else min(most, class_count))
        in_reach = 1 - top.values <= _REFINE_WITHIN * (1 - top.values[:, :1]) + slack
        rows, ranks = ((in_reach | afresh) & (top.values > 0)).nonzero().unbind(1)
        if not len(rows):
            return
        chosen, queries = (rows, top.indices[rows, ranks]), queries[rows]
        sources = self.references.images[evidence.reference[chosen]]
        starts = None if afresh else evidence.params[chosen][:, None]
        params = SearchEstimator(mechanism, retry=False)(sources, queries, starts).params[:, 0]
        if mechanism.invertible and not afresh:
            projections = torch.einsum("md,krd->mkr", self._view(queries, params), self.bases[0])
            score = projections[torch.arange(len(rows)), chosen[1]].square().sum(1)
        else:
            rebuilt = self.tools.renderer(sources, params)
            if afresh:  # a grey copy of a photograph is compared in grey
                is_grey = (queries == queries[:, :1]).flatten(1).all(1).view(-1, 1, 1, 1)
                rebuilt = rebuilt.mean(1, keepdim=True).where(is_grey, rebuilt)
            covered = mechanism.coverage(sources, params, shape_of(queries))
            score = overlap_likeness(self.embed, rebuilt, queries, covered)
        evidence.params[chosen] = params
        evidence.score[chosen] = score.maximum(evidence.score[chosen])
