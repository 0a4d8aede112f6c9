"""Facts about a mechanism that it need not declare, found by trying it."""

import functools

import torch
from torch import Tensor

from mechkit.imaging import pixel_centres, resize, scaled_shape, shape_of, smooth
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.matrix import MatrixMechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.mechanisms.points import lattice, sample

RESOLUTION_TOLERANCE = 0.012
_PROBES = 64


def sobol(count: int, dimensions: int) -> Tensor:
    """Evenly spread points in the unit cube, the same on every call."""
    return torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count)


def probe_images() -> Tensor:
    """Smooth colour blobs on black, the same on every call."""
    shape = DECLARED_SIDE, DECLARED_SIDE
    white = torch.randn(_PROBES, 3, *shape, generator=torch.Generator().manual_seed(0))
    radius = pixel_centres(shape, shape, white.device)[:2].norm(dim=0).view(shape)
    return torch.sigmoid(8 * smooth(white, 2.0)) * torch.sigmoid((11 - radius) / 3)


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _tone_ratios(mechanism: Mechanism) -> Tensor:
    """What two dim, flat greys (16, 3, 2) are multiplied by, under a spread of parameters."""
    params = mechanism.space.from_unit(sobol(16, len(mechanism.space)))
    flat = torch.ones(len(params), 3, DECLARED_SIDE, DECLARED_SIDE)
    # Far out in a wide range, a matrix would move the grey out of the frame.
    is_matrix = [isinstance(p, MatrixMechanism) for p in mechanism.parts for _ in p.parameters]
    params = mechanism.space.identity(params.device).where(torch.tensor(is_matrix), params)
    return torch.stack([mechanism.apply(g * flat, params).amax((2, 3)) / g for g in (0.15, 0.4)], 2)


def alters_tone(mechanism: Mechanism) -> bool:
    """Whether the mechanism changes flat grey. If so, a search must not explain that away."""
    return bool((_tone_ratios(mechanism) - 1).abs().max() > 0.03)


def scales_tone(mechanism: Mechanism) -> bool:
    """Whether it does no more to flat grey than multiply it."""
    return bool(_tone_ratios(mechanism).diff().abs().median() < 0.03)


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def is_affine(mechanism: MatrixMechanism) -> bool:
    """Whether its matrices have no perspective."""
    params = mechanism.space.from_unit(sobol(16, len(mechanism.space)))
    return not mechanism.matrix(params)[:, 2, :2].any()


def resolution_gap(mechanism: Mechanism, images: Tensor, params: Tensor) -> float:
    """The mean difference between transforming images as they are, and at twice their size."""
    shape = shape_of(images)
    large = resize(images, scaled_shape(shape, 2))
    halved = resize(mechanism.apply(large, mechanism.space.rescale(params, 2.0)), shape)
    direct = mechanism.apply(resize(large, shape), params)
    return float(resize(halved - direct, scaled_shape(shape, 0.5)).abs().mean())


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def follows_resolution(mechanism: Mechanism) -> bool:
    """Whether a search may work on reduced images: not if a length is fixed in pixels."""
    params = mechanism.space.from_unit(sobol(16, len(mechanism.space)))
    return resolution_gap(mechanism, probe_images()[:16], params) <= RESOLUTION_TOLERANCE / 2


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def has_point_map(mechanism: Mechanism) -> bool:
    """Whether each part leaves points in place, or moves them and does nothing else."""

    def only_moves(part: Mechanism) -> bool:
        images, params = probe_images()[:16], part.space.from_unit(sobol(16, len(part.space)))
        shape = shape_of(images)
        spots = part.point_map(params, shape)(lattice(shape, shape, images))
        gaps = sample(images, spots, shape).view_as(images) - part.apply(images, params)
        is_known = spots[:, :1].isfinite().unflatten(2, shape)
        return bool(is_known.float().mean() > 0.25 and (gaps * is_known).abs().mean() < 0.005)

    return all(part.in_place or only_moves(part) for part in mechanism.parts)
