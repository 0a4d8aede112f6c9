"""A class as the subspace that its references' features span.

A query may then be explained by a blend of references, and its cost hardly grows with their number.
"""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

_RIDGE = 0.028  # for a lone reference; it grows with the root of their number
_ENOUGH = 600  # vectors, to find a class's axes


def _basis(features: Tensor, rank: int) -> Tensor:
    """Axes (A, rank, D) for features (A, n, D), each shrunk by how little it is used."""
    features = features[:, :: -(-features.shape[1] // _ENOUGH)]
    energy, blends = (part[..., -rank:] for part in torch.linalg.eigh(features @ features.mT))
    ridge = _RIDGE * features.square().sum((1, 2)).sqrt()[:, None] + 1e-6
    strongest = energy[:, -1:].clamp(min=1e-6)
    length = ((1 + ridge / strongest) / (energy.clamp(min=0) + ridge)).sqrt()
    basis: Tensor = blends.mT @ features * length[..., None]
    return basis


@attrs.frozen
class Spans:
    """A is the number of poses that the features were taken in, and K that of the classes."""

    bases: Tensor
    """(A, K, rank, D)"""

    @classmethod
    def of(cls, features: Tensor, members: Sequence[Tensor], rank: int) -> "Spans":
        """`members` holds each class's rows of `features` (A, N, D)."""
        bases = [_basis(features[:, rows], rank) for rows in members]
        rank = max(basis.shape[1] for basis in bases)
        return cls(torch.stack([functional.pad(b, (0, 0, 0, rank - b.shape[1])) for b in bases], 1))

    @property
    def rank(self) -> int:
        return self.bases.shape[2]

    def project(self, features: Tensor) -> Tensor:
        """Coordinates (..., A, K, rank) of unit vectors. Their squares sum to a likeness."""
        return torch.unflatten(features @ self.bases.flatten(0, 2).T, -1, self.bases.shape[:3])


@attrs.frozen
class Neighbours:
    """Finds the reference that is nearest to a query, within the span of its class."""

    members: Tensor
    """(K, n), padded."""
    coordinates: Tensor
    """(A, K, n, rank)"""
    offsets: Tensor
    """(A, K, n): half of each squared length, and infinite for padding."""

    @classmethod
    def of(cls, spans: Spans, features: Tensor, members: list[Tensor]) -> "Neighbours":
        own = [features[:, rows] @ spans.bases[:, k].mT for k, rows in enumerate(members)]
        coordinates = pad_sequence([c.transpose(0, 1) for c in own]).permute(2, 1, 0, 3)
        padded = pad_sequence(members, batch_first=True, padding_value=-1)
        offsets = (coordinates.square().sum(3) / 2).masked_fill(padded < 0, torch.inf)
        return cls(padded, coordinates.contiguous(), offsets)

    def nearest(self, coordinates: Tensor, pose: Tensor) -> Tensor:
        """References (B, K) for queries at `coordinates` (B, K, rank) in the spans of `pose`."""
        nearness = coordinates.transpose(0, 1) @ self.coordinates.mT - self.offsets[:, :, None]
        places = nearness.argmax(3).take_along_dim(pose.T[None], 0)[0]
        return self.members.gather(1, places).T
