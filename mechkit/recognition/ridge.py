"""Kernel ridge regression over a query's nearest references (local learning; Bottou and Vapnik).

What those references share then cancels, and look-alikes are compared only where they differ.
Nothing is fitted beforehand, so the cost of a query hardly grows with the number of classes.
"""

import attrs
import torch
from torch import Tensor

_NEIGHBOURS = 64
_OF_A_CLASS = 8  # or a large class would crowd out its rivals
_RIDGE = 0.05
_NARROWING = 8
_LONE_WIDTH = 0.3  # one class does not show how far apart classes are
_RESAMPLING = 0.02  # a distance that even copies may have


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
        """For each cue (B, K): about 1 for a query's class, by its best view, and 0 for the rest.

        Only the references `allowed` (B, N) take part.
        """
        nearest = self._nearest(distances, allowed)
        used, classes = allowed.gather(1, nearest).float(), self.classes[nearest]
        pairs, count = used[:, :, None] * used[:, None], used.sum(1).clamp(min=1).view(-1, 1, 1)
        ridge = _RIDGE * torch.eye(nearest.shape[1], device=nearest.device)
        present, scores = self._by_class(used[:, None], classes) > 0, {}
        for cue, all_distances in distances.items():
            apart = 1 - self._gram(self.vectors[cue], nearest)
            away = all_distances.take_along_dim(nearest[:, None], 2) + 10 * (1 - used[:, None])
            # The kernel is as wide as the neighbourhood, or as the query is far from it.
            width = (apart * pairs).sum((1, 2), keepdim=True) / count**2
            width = width.clamp(min=_LONE_WIDTH if self.class_count == 1 else 0)
            width = width.maximum(away.amin((1, 2), keepdim=True)) + _RESAMPLING
            gram, towards = (-apart / width).exp() * pairs + ridge, (-away / width).exp()
            # What a query has in common with all its neighbours speaks for none of them.
            common = towards.where(used[:, None] > 0, 1).amin(2, keepdim=True)
            parts = torch.cat([towards - common, used[:, None]], 1)
            blends = torch.linalg.solve_ex(gram, parts.mT).result.mT * used[:, None]
            level = common * blends[:, -1:].sum(2, keepdim=True) / present.sum(2, True).clamp(min=1)
            blended = (self._by_class(blends[:, :-1], classes) + level * present).amax(1)
            # The ridge shares even a copy's vote among look-alikes. A narrow kernel does not.
            scores[cue] = blended.scatter_reduce(1, classes, towards.amax(1) ** _NARROWING, "amax")
        return scores

    def _by_class(self, values: Tensor, classes: Tensor) -> Tensor:
        """Sums (B, V, K) of values (B, V, M) for references of these classes (B, M)."""
        sums = values.new_zeros(*values.shape[:2], self.class_count)
        return sums.scatter_add(2, classes[:, None].expand_as(values), values)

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
        chunks = (vectors[part] for part in rows.split(1 if rows.is_cpu else 16))
        return torch.cat([chunk @ chunk.mT for chunk in chunks])
