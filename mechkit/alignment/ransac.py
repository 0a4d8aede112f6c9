"""Sort matches between two grids of cells, which already have about one turn and size."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.solver import solve

_KEPT = 160
_DISTINCT = 0.15  # a margin
_SAMPLES = 192
_NEIGHBOURLY = 2.3  # cells by which the shifts of two neighbours may differ
INLIER = 1.5  # cells
_MOST_CHANGE = 0.5  # of a similarity from the identity


def coherent(shifts: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
    """Of a grid's shifts (Q, 2, H, W), those (Q, N) most like their neighbours', and their weights.

    This is the idea of grid-based motion statistics (Bian and others, 2017).
    """
    around = functional.pad(shifts, (1, 1, 1, 1), value=1e4).unfold(2, 3, 1).unfold(3, 3, 1)
    gaps = (around - shifts[..., None, None]).square().sum(1)
    votes = (gaps < _NEIGHBOURLY**2).sum((3, 4)) - 1
    top = (
        (votes.clamp(max=4) / 4 * margins.clamp(max=_DISTINCT) / _DISTINCT + 1e-3 * margins * votes)
        .flatten(1)
        .topk(min(_KEPT, votes[0].numel()))
    )
    return top.indices, top.values


@functools.lru_cache(maxsize=8)
def _draws(device: torch.device) -> Tensor:
    """Ranks (2, S) as shares, which favour the best matches as PROSAC does."""
    return torch.rand(2, _SAMPLES, generator=torch.Generator().manual_seed(0)).pow(1.5).to(device)


def consensus(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """The inliers (Q, 2, N) of the two best affine maps from points (Q, 2, N) to others.

    RANSAC draws similarities from two matches each, and least squares improves the winner.
    """
    counts = weight > 0
    ranks = (_draws(first.device) * counts.sum(1)[:, None, None]).long()
    ours, theirs = (torch.complex(points[:, 0], points[:, 1]) for points in (first, second))
    (a, b), (c, d) = (z.gather(1, ranks.flatten(1)).chunk(2, 1) for z in (ours, theirs))
    factor = ((d - c) / (b - a)).nan_to_num(0, 0, 0)
    shift = (c + d - factor * (a + b)) / 2
    maps = torch.stack(
        [factor.real, -factor.imag, shift.real, factor.imag, factor.real, shift.imag], 2
    )
    points = functional.pad(first, (0, 0, 0, 1), value=1.0)
    landed = (maps.view(len(first), -1, 3) @ points).unflatten(1, (-1, 2))
    gaps = (landed - second[:, None]).square_().sum(2)
    votes = (1 - gaps / (2 * INLIER) ** 2).clamp_(min=0) * ((factor - 1).abs() < _MOST_CHANGE)[
        ..., None
    ]
    found = []
    for _ in range(2):  # the second may be the scene behind an overlay, or a pattern's repeat
        best = (votes @ (weight * counts)[..., None]).argmax(1, keepdim=True)
        inliers = (votes.take_along_dim(best, 1)[:, 0] > 0) & counts
        for limit in (2 * INLIER, 1.5 * INLIER, INLIER):
            weighted = points * inliers[:, None]
            normal = weighted @ points.mT + torch.eye(3, device=first.device)
            change = solve(normal, weighted @ (second - first).mT)
            inliers = ((first + change.mT @ points - second).square().sum(1) < limit**2) & counts
        found.append(inliers)
        counts = counts & ~inliers
    return torch.stack(found, 1)
