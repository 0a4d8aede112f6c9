"""Kernel ridge regression over a query's nearest references (local learning; Bottou and Vapnik).

What those references share then cancels, and look-alikes are compared only where they differ.
Nothing is fitted beforehand, so the cost of a query hardly grows with the number of classes.
"""

import attrs
import torch
from torch import Tensor

from mechkit.batching import chunk_size
from mechkit.imaging import TINY

_NEIGHBOURS = 96
_OF_A_CLASS = 8  # or a large class would crowd out its rivals
_RIDGE = 0.02
_WIDTH = 2  # of the kernel, in mean distances between neighbours
_CHOOSINESS = 20  # among a query's views
_AS_IT_IS = 0.5  # log-odds for the first view, which nothing has moved
_LONE_WIDTH = 0.4  # one class does not show how far apart classes are
_RESAMPLING = 0.01  # a distance that even copies may have


@attrs.frozen
class LocalRidge:
    vectors: dict[str, Tensor]
    """For each cue, those of the references (N, D)."""
    classes: Tensor
    class_count: int

    def distances(self, views: dict[str, Tensor]) -> dict[str, Tensor]:
        """(B, V, N) for each cue, from the vectors (B, V, D) of the queries' views."""
        return {cue: 1 - own @ self.vectors[cue].T for cue, own in views.items()}

    def __call__(self, distances: dict[str, Tensor], allowed: Tensor) -> dict[str, Tensor]:
        """For each cue (B, K): each class's share of a query's best views, less an even share.

        Only the references `allowed` (B, N) take part.
        """
        nearest = self._nearest(distances, allowed)
        used, classes = allowed.gather(1, nearest).float(), self.classes[nearest]
        pairs, count = used[:, :, None] * used[:, None], used.sum(1).clamp(min=1).view(-1, 1, 1)
        ridge = _RIDGE * torch.eye(nearest.shape[1], device=nearest.device)
        is_present = self._by_class(used, classes) > 0
        rivals = is_present.sum(1, keepdim=True) - 1
        scores = {}
        for cue, all_distances in distances.items():
            apart = 1 - self._gram(self.vectors[cue], nearest)
            width = _WIDTH * ((apart * pairs).sum((1, 2), keepdim=True) / count**2 + _RESAMPLING)
            width = width.maximum(_LONE_WIDTH * (rivals[..., None] == 0))
            away = all_distances.take_along_dim(nearest[:, None], 2) / width
            away = away + 1e3 * (1 - used[:, None])
            merits = -_CHOOSINESS * away.amin(2, keepdim=True)
            merits[:, 0] += _AS_IT_IS
            shares = merits.softmax(1)
            towards = (shares * (-away).exp()).sum(1)
            gram, both = (-apart / width).exp() * pairs + ridge, torch.stack([towards, used], 2)
            blend, level = torch.linalg.solve_ex(gram, both).result.unbind(2)
            # Ordinary kriging: the weights sum to 1, so what all neighbours share speaks for none.
            rest = (1 - blend.sum(1, keepdim=True)) / (level.sum(1, keepdim=True) + TINY)
            blend = blend + level * rest * (rivals > 0)
            scores[cue] = self._by_class(blend, classes) - is_present / (rivals + 1).clamp(min=2)
        return scores

    def _by_class(self, values: Tensor, classes: Tensor) -> Tensor:
        """Sums (B, K) of values (B, M) for references of these classes (B, M)."""
        return values.new_zeros(len(values), self.class_count).scatter_add(1, classes, values)

    def _nearest(self, distances: dict[str, Tensor], allowed: Tensor) -> Tensor:
        """Rows (B, M), by all cues together, with few of any one class."""
        best = (own.amin(1) for own in distances.values())
        far = torch.stack([own / (own.mean(1, keepdim=True) + _RESAMPLING) for own in best]).sum(0)
        count = min(_OF_A_CLASS * _NEIGHBOURS, far.shape[1])
        far, rows = far.masked_fill(~allowed, 1e6).topk(count, largest=False)
        classes = self.classes[rows]
        rank = (classes[:, :, None] == classes[:, None]).tril().sum(2)
        places = (far + 1e3 * (rank > _OF_A_CLASS)).topk(min(_NEIGHBOURS, count), largest=False)
        return rows.gather(1, places.indices)

    @staticmethod
    def _gram(vectors: Tensor, rows: Tensor) -> Tensor:
        """Products (B, M, M) within each query's references, by whichever way takes fewer."""
        if len(vectors) ** 2 <= rows.numel() * rows.shape[1]:
            return (vectors @ vectors.T)[rows[:, :, None], rows[:, None]]
        chunks = (vectors[part] for part in rows.split(chunk_size(1, 1, rows.device)))
        return torch.cat([chunk @ chunk.mT for chunk in chunks])
