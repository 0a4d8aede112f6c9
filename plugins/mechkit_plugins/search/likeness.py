"""Three ways to measure how much a query is like references."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit import Embedding, Mechanism, resize, standardised

_RANK = 48
_RIDGE = 0.4  # for 200 references; a lone one has none
_THUMBNAIL = 10
_PROTOTYPES = 256


def subspace(features: Tensor) -> Tensor:
    """A basis (A, rank, D) for features (A, n, D), each axis shrunk by how little it is used."""
    _, strengths, axes = torch.linalg.svd(features, full_matrices=False)
    energy = strengths[:, :_RANK].square()
    ridge = _RIDGE * (1 - 1 / features.shape[1]) * (features.shape[1] / 200) ** 0.5
    basis: Tensor = axes[:, :_RANK] * (energy / (energy + ridge + 1e-6)).sqrt()[..., None]
    return basis


def thumbnail_likeness(
    mechanism: Mechanism, poses: Tensor, queries: Tensor, references: Tensor
) -> Tensor:
    """How well (B, A) each query, tiny and undone by each pose, correlates with any reference."""
    shape = _THUMBNAIL, _THUMBNAIL
    prototypes = resize(references[:: len(references) // _PROTOTYPES + 1], shape)
    prototypes = standardised(prototypes.flatten(1))
    poses = mechanism.space.rescale(poses, _THUMBNAIL / queries.shape[-1])
    undone = (
        mechanism.unapply(q.expand(len(poses), -1, -1, -1), poses) for q in resize(queries, shape)
    )
    return torch.stack(
        [(standardised(views.flatten(1)) @ prototypes.T).amax(1) for views in undone]
    )


def overlap_likeness(embed: Embedding, rebuilt: Tensor, queries: Tensor, covered: Tensor) -> Tensor:
    """How alike (M,) reconstructions and their queries are, where they are `covered`."""
    # The edge that the two then share would pass for likeness.
    edge = embed(covered / 2) * (covered.amin((1, 2, 3)) == 0)[:, None]
    first, second = (
        functional.normalize(features - edge * (features * edge).sum(1, keepdim=True))
        for features in (embed(rebuilt * covered), embed(queries * covered))
    )
    likeness = (first * second).sum(1).clamp(min=0).square()
    return likeness * (covered.mean((1, 2, 3)) / 0.4).clamp(max=1) ** 0.25
