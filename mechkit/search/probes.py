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
def alters_tone(mechanism: Mechanism) -> bool:
    """Whether the mechanism changes flat grey. If so, a search must not explain that away."""
    flat = torch.linspace(0.2, 0.8, 16).view(-1, 1, 1, 1).repeat(1, 3, DECLARED_SIDE, DECLARED_SIDE)
    params = mechanism.space.from_unit(sobol(len(flat), len(mechanism.space)))
    change = mechanism.apply(flat, params).amax((2, 3)) - flat[:, :, 0, 0]
    return bool(change.abs().max() > 0.01)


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
