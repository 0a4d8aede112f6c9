"""Kernel ridge regression over a query's nearest references (local learning; Bottou and Vapnik).

What those references share then cancels, and look-alikes are compared only where they differ.
Nothing is fitted beforehand, so the cost of a query hardly grows with the number of classes.
"""

import attrs
import torch
from torch import Tensor

from mechkit.batching import chunk_size
from mechkit.imaging import TINY
from mechkit.recognition.cues import CUES

_NEIGHBOURS = 96
_OF_A_CLASS = 8  # or a large class would crowd out its rivals
_RIDGE = 0.02
_WIDTH = 2  # of the kernel, in mean distances between neighbours
_CHOOSINESS = 20  # among a query's views
_AS_IT_IS = 3.0  # log-odds for the first, unmoved view, in a cue that needs no exact pose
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
        is_present = self._by_class(used[:, None], classes, "sum") > 0
        rivals = is_present.sum(2, keepdim=True) - 1
        scores = {}
        for cue, all_distances in distances.items():
            apart = 1 - self._gram(self.vectors[cue], nearest)
            width = _WIDTH * ((apart * pairs).sum((1, 2), keepdim=True) / count**2 + _RESAMPLING)
            away = all_distances.take_along_dim(nearest[:, None], 2) + 1e3 * (1 - used[:, None])
            # A query that is far from all its look-alikes may still be clearly one of them.
            width = width.maximum(_WIDTH * away.amin((1, 2), True)).where(rivals > 0, _LONE_WIDTH)
            away = away / width
            both = torch.cat([(-away).exp(), used[:, None]], 1)
            solved = torch.linalg.solve_ex(
                (-apart / width).exp() * pairs + ridge, both.mT
            ).result.mT
            blends, level = solved[:, :-1], solved[:, -1:]
            # Ordinary kriging: the weights sum to 1, so what all neighbours share speaks for none.
            rest = (1 - blends.sum(2, keepdim=True)) / (level.sum(2, keepdim=True) + TINY)
            votes = self._by_class(blends + level * rest * (rivals > 0), classes, "sum")
            # Each class is judged by the views that come nearest to it.
            merits = -_CHOOSINESS * self._by_class(away, classes, "amin")
            merits[:, 0] += _AS_IT_IS * (cue in CUES and CUES[cue].is_rigid)
            scores[cue] = (
                merits.softmax(1) * (votes - is_present / (rivals + 1).clamp(min=2))
            ).sum(1)
        return scores

    def _by_class(self, values: Tensor, classes: Tensor, how: str) -> Tensor:
        """(B, V, K), reduced from values (B, V, M) for references of these classes (B, M)."""
        none = values.new_zeros(*values.shape[:2], self.class_count)
        index = classes[:, None].expand_as(values)
        return none.scatter_reduce(2, index, values, how, include_self=False)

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
