"""Score a copy: how far its edges and the template's are the same."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mechkit.alignment.direct import Level
from mechkit.imaging import TINY, shape_of, smooth
from mechkit.mechanisms.points import lattice

_HIDDEN = 0.3  # of the template's edges
_MOST_DIFFERENT = 0.34
_AMPLE = 500  # pixels of edge
_SIDES = 8
_SIGMA = 0.8


class Edges(NamedTuple):
    score: Tensor
    """(N,): from 0 to 1."""
    size: Tensor
    """(N,): how many pixels the template's edges cover."""
    found: Tensor
    """(N, 1, H, W): which of those are found."""

    @property
    def is_copy(self) -> Tensor:
        """The fewer edges there are, the fewer may differ: chance would match the rest."""
        return 1 - self.score < _MOST_DIFFERENT * (self.size / _AMPLE).clamp(max=1).sqrt()

    @property
    def lead(self) -> Tensor:
        """The pixels of edge that are found, less those that are missing."""
        return 2 * self.found.sum((1, 2, 3)) - self.size

    def select(self, rows: Tensor) -> "Edges":
        return Edges(*(column[rows] for column in self))


def _mean(maps: Tensor, weights: Tensor) -> Tensor:
    return (maps * weights).sum((1, 2, 3), True) / (weights.sum((1, 2, 3), True) + TINY)


def compare_edges(level: Level, unit: Tensor, visible: Tensor) -> Edges:
    """Recall of the template's gradients, and precision of the scene's among them.

    Only what is `visible` (N, 1, H, W) of each target can match.
    """
    rows = torch.arange(len(unit), device=unit.device)
    values, target, weight = (x.unflatten(1, level.shape) for x in level.predict(rows, unit)[:3])
    # Smoothing forgives a thicker or thinner pen.
    cover = smooth(weight, _SIGMA)
    both = smooth(torch.cat([values, target], 1) * weight, _SIGMA) / cover.clamp(min=1e-3)
    slopes = torch.stack(torch.gradient(both, dim=(2, 3)))
    (ours, theirs), shared = slopes.square().sum(0).split(1, 1), slopes.prod(2, True).sum(0)
    inside = weight * (5 * cover - 4).clamp(min=0)
    usual = _mean(ours, inside)
    edges = inside * ours / (ours + usual + TINY)
    edges = edges * _leverage(slopes[:, :, :1], edges)
    gain = _mean(shared / (ours + 0.1 * usual + TINY), edges * visible).clamp(min=TINY)
    alike = (2 * gain * shared / (gain**2 * ours + theirs + TINY**2)).clamp(
        min=0
    ).square() * visible
    nearby = inside * visible * (2 * smooth(edges, 2 * _SIGMA)).clamp(max=1)
    precision = _mean(alike, nearby * theirs / (theirs + gain**2 * usual + TINY**2)).flatten()
    found = edges * alike
    score = (2 * _recall(found, edges) + precision) / 3
    return Edges(score, edges.sum((1, 2, 3)), found)


def _leverage(slopes: Tensor, edges: Tensor) -> Tensor:
    """More weight for edges of a rare direction, or one long edge would match anywhere."""
    way = torch.complex(slopes[0], slopes[1]).sgn().square()
    usual = _mean(way, edges)
    return (1 - (way * usual.conj()).real) / (1.05 - usual.abs().square())


def _recall(found: Tensor, edges: Tensor) -> Tensor:
    """The share (N,) that is found, leaving out the side of the template that is worst."""
    angles = torch.arange(_SIDES, device=found.device) * (2 * math.pi / _SIDES)
    points = lattice(shape_of(found), shape_of(found), found)[0]
    order = (torch.stack([angles.cos(), angles.sin()], 1) @ points).argsort(1)
    sums, totals = (maps.flatten(1)[:, order].cumsum(2) for maps in (found, edges))
    cut = (totals < (1 - _HIDDEN) * totals[..., -1:]).sum(2, True).clamp(max=order.shape[1] - 1)
    return (sums.gather(2, cut) / (totals.gather(2, cut) + TINY)).amax((1, 2))
