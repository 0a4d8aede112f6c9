"""Propose pure shifts of any size, by normalised cross-correlation over every overlap."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.beam import FINALISTS, Beam
from mechkit.alignment.matching import SIDE
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import Problem
from mechkit.alignment.solver import match_matrices
from mechkit.imaging import mean_side, resize, scaled_shape, shape_of
from mechkit.mechanisms.matrix import affine_matrix

_LEAST_OVERLAP = 0.08


def best_shifts(sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """The best shifts (B, count, 2) between the centres of maps (B, 1, H, W) of zero mean.

    The sums over each overlap come from Fourier transforms (Padfield, 2012).
    """
    (a, b), (c, d) = shape_of(sources), shape_of(targets)
    shape = -(-(a + c) // 16) * 16, -(-(b + d) // 16) * 16
    ours, theirs = (
        torch.fft.rfft2(torch.cat([x, x.square(), torch.ones_like(x)], 1), shape)
        for x in (sources.flip(2, 3), targets)
    )
    pairs = [(0, 0), (1, 2), (2, 1), (2, 2)]
    spectra = torch.stack([ours[:, i] * theirs[:, j] for i, j in pairs], 1)
    product, first, second, area = torch.fft.irfft2(spectra, shape).split(1, 1)
    alike = product * ((first + 1e-2 * area) * (second + 1e-2 * area)).clamp(min=1e-3).rsqrt()
    scores = alike.clamp(-0.99, 0.99).atanh() * area.clamp(min=0).sqrt()
    scores = scores * (area > _LEAST_OVERLAP * min(a * b, c * d))
    peaks = (
        (scores * (scores == functional.max_pool2d(scores, 3, 1, 1))).flatten(1).topk(count).indices
    )
    return torch.stack([peaks % shape[1] - (b + d - 2) / 2, peaks // shape[1] - (a + c - 2) / 2], 2)


def by_shift(problem: Problem, pairs: MapPairs) -> Beam | None:
    """For tiles, parts of a wider field and faint frames, whose pixels are of one size."""
    grid = problem.grid
    if problem.geometry is None or len(grid.shifts) < 2:
        return None
    _, detail = pairs.whitened()
    both = detail.sources, detail.targets
    sides = sorted(mean_side(p.frame) for p in both)
    factor = min(1, SIDE / (sides[0] * sides[1]) ** 0.5)
    sources, targets = (resize(p.at(factor), scaled_shape(p.frame, factor)) for p in both)
    shifts = (best_shifts(sources, targets, FINALISTS) / factor).flatten(0, 1)
    unit = shifted(problem, grid.still_pose(pairs.device).expand(len(shifts), -1), shifts)
    return Beam.unscored(grid, unit.unflatten(0, (-1, FINALISTS)))


def shifted(problem: Problem, unit: Tensor, shifts: Tensor) -> Tensor:
    """Poses (M, P) of a mechanism that has a matrix, followed by shifts (M, 2)."""
    grid, geometry, (dx, dy) = problem.grid, problem.geometry, shifts.T
    assert geometry
    wanted = affine_matrix(dx=dx, dy=dy) @ geometry.matrix(grid.space.from_unit(unit))
    return match_matrices(geometry, grid.space, unit, wanted, grid.free(grid.shifts, unit.device))
