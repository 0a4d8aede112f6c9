"""The default verifier: embed the query under every pose, and compare with each class at once.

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
    Grid,
    MechkitError,
    References,
    SearchEstimator,
    Tools,
    Verifier,
    hookimpl,
    resize,
    shape_of,
    standardised,
)

_RANK = 48
_RIDGE = 0.4
_MAX_VIEWS = 160
_MAX_POSES = 2048
_SHORTLIST = 48
_PROTOTYPES = 256
_MAX_FEATURE_VALUES = 2**27
_CONTENDERS = 3
_FEW = 64
_REFINE_WITHIN = 1.3


def _subspace(features: Tensor) -> Tensor:
    """A basis (A, rank, D) for features (A, n, D), each axis shrunk by how little it is used."""
    _, strengths, axes = torch.linalg.svd(features, full_matrices=False)
    energy = strengths[:, :_RANK].square()
    ridge = _RIDGE * (1 - 1 / features.shape[1]) * (features.shape[1] / 200) ** 0.5
    basis: Tensor = axes[:, :_RANK] * (energy / (energy + ridge + 1e-6)).sqrt()[..., None]
    return basis


@attrs.frozen
class _SearchGallery:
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
        bases = [_subspace(self.features[:, members]) for members in self.members]
        rank = max(basis.shape[1] for basis in bases)
        return torch.stack([functional.pad(b, (0, 0, 0, rank - b.shape[1])) for b in bases], 1)

    def keeping(self, kept: Tensor) -> Gallery:
        return attrs.evolve(self, kept=kept)

    def verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        piece = 128 if queries.is_cpu else 2048
        found = map(self._verify, queries.split(piece), hypotheses.split(piece))
        return Evidence(*map(torch.cat, zip(*found, strict=True)))

    def _verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        poses = self.poses.expand(len(queries), -1, -1)
        if self.tools.mechanism.invertible:
            if len(self.poses) > _MAX_VIEWS:
                poses = self._shortlist(queries)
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

    def _shortlist(self, queries: Tensor) -> Tensor:
        """The poses (B, S, P) under which a thumbnail of each query looks most like a reference."""
        mechanism, side = self.tools.mechanism, 10
        images = self.references.images[self.kept]
        prototypes = resize(images[:: len(images) // _PROTOTYPES + 1], (side, side))
        prototypes = standardised(prototypes.flatten(1))
        poses = mechanism.space.rescale(self.poses, side / queries.shape[-1])
        best = []
        for thumbnail in resize(queries, (side, side)):
            undone = mechanism.unapply(thumbnail.expand(len(poses), -1, -1, -1), poses)
            likeness = standardised(undone.flatten(1)) @ prototypes.T
            best.append(likeness.amax(1).topk(_SHORTLIST).indices)
        return self.poses[torch.stack(best)]

    def _refine(self, queries: Tensor, evidence: Evidence) -> None:
        """Fit the pose of each leading class to its reference, and score it there."""
        mechanism, class_count = self.tools.mechanism, evidence.score.shape[1]
        # So many poses are covered only thinly, so a few references are each searched afresh.
        afresh = len(self.poses) == _MAX_POSES and len(self.kept) <= _FEW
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
            score = self._overlap_score(sources, queries, params, afresh)
        evidence.params[chosen] = params
        evidence.score[chosen] = score.maximum(evidence.score[chosen])

    def _overlap_score(
        self, sources: Tensor, queries: Tensor, params: Tensor, afresh: bool
    ) -> Tensor:
        """How alike a reconstruction and its query are, as far as the reference reaches.

        Among a few photographs, a grey query is compared in grey.
        """
        covered = self.tools.mechanism.coverage(sources, params, shape_of(queries))
        rebuilt = self.tools.renderer(sources, params)
        is_grey = (queries == queries[:, :1]).flatten(1).all(1).view(-1, 1, 1, 1)
        both = rebuilt.mean(1, keepdim=True).where(is_grey & afresh, rebuilt), queries
        rebuilt, seen = (self.embed(images * covered) for images in both)
        # The edge that the two now share would pass for likeness.
        edge = self.embed(covered / 2) * (covered.amin((1, 2, 3)) == 0)[:, None]
        rebuilt, seen = (
            functional.normalize(x - edge * (x * edge).sum(1, keepdim=True))
            for x in (rebuilt, seen)
        )
        likeness = (rebuilt * seen).sum(1).clamp(min=0).square()
        return likeness * (covered.mean((1, 2, 3)) / 0.4).clamp(max=1) ** 0.25


class Search(Verifier):
    name = "search"

    def prepare(self, references: References, tools: Tools) -> Gallery:
        embed, mechanism, images = tools.embedding, tools.mechanism, references.images
        if embed is None:
            raise MechkitError("This model has no embedding to search. Use --verifier pairwise.")
        grid = Grid.of(mechanism).fitted(shape_of(images), shape_of(images))
        if mechanism.invertible:
            poses = grid.poses(grid.space.names, _MAX_POSES).to(images.device)
            features = embed(images)[None]
        else:
            affordable = _MAX_FEATURE_VALUES // (len(images) * embed(images[:1]).shape[1])
            poses = grid.poses(grid.space.names, max(1, min(_MAX_VIEWS, affordable))).to(
                images.device
            )
            features = torch.stack(
                [embed(tools.renderer(images, pose.expand(len(images), -1))) for pose in poses]
            )
        kept = torch.ones_like(references.classes, dtype=torch.bool)
        return _SearchGallery(references, tools, embed, poses, features, kept)


@hookimpl
def mechkit_verifiers() -> list[Verifier]:
    return [Search()]
