"""Facts about a mechanism that it need not declare, found by trying it."""

import functools

import torch
from torch import Tensor

from mechkit.imaging import resize, scaled_shape, shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.search.grid import probe_images, sobol

RESOLUTION_TOLERANCE = 0.012


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _tone_ratios(mechanism: Mechanism) -> Tensor:
    """What two dim, flat greys (16, 3, 2) are multiplied by, under a spread of parameters."""
    params = mechanism.space.from_unit(sobol(16, len(mechanism.space)))
    flat = torch.ones(len(params), 3, DECLARED_SIDE, DECLARED_SIDE)
    return torch.stack([mechanism.apply(g * flat, params).amax((2, 3)) / g for g in (0.15, 0.4)], 2)


def alters_tone(mechanism: Mechanism) -> bool:
    """Whether the mechanism changes flat grey. If so, a search must not explain that away."""
    return bool((_tone_ratios(mechanism) - 1).abs().max() > 0.03)


def scales_tone(mechanism: Mechanism) -> bool:
    """Whether it does no more to flat grey than multiply it."""
    return bool(_tone_ratios(mechanism).diff().abs().median() < 0.03)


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
