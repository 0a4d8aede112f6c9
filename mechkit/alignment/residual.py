"""What a pose leaves unexplained in the fine detail, apart from noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.direct import Level
from mechkit.imaging import TINY, shape_of, smooth
from mechkit.mechanisms.points import lattice, sample

_FINE, _COARSE = 0.7, 3.0
_NOISE_IN_DETAIL = 0.4  # the energy that noise adds to the detail, for each unit in the grain
_ANGLES = 60
_MOST_NOISE = 0.5  # or any two grainy textures would match


class Residual(NamedTuple):
    """Each is (M,). Errors are shares of the detail's energy: 0 is exact, and 1 unrelated."""

    error: Tensor
    noise: Tensor
    """The part of the error that noise accounts for."""
    area: Tensor
    """How many pixels carry the detail."""
    explained: Tensor
    """The share of the target's detail that lies in the overlap."""

    @property
    def misfit(self) -> Tensor:
        """The error that there would be with no noise."""
        excess = self.error - self.noise
        return (excess.clamp(min=0) / (1 - self.noise)).clamp(max=2)


def residual(level: Level, rows: Tensor, unit: Tensor) -> Residual:
    def measure(rows: Tensor, unit: Tensor) -> Tensor:
        values, target, weight, *_ = level.predict(rows, unit)
        images = torch.stack([values, target], 1).unflatten(2, level.shape)
        mask = weight.unflatten(1, level.shape)[:, None]
        fine, coarse = (
            smooth(images * mask, sigma) / smooth(mask, sigma).clamp(min=1e-3)
            for sigma in (_FINE, _COARSE)
        )
        detail, grain = (fine - coarse).flatten(2), (images - fine).flatten(2)
        ours, theirs = (weight[:, None] * detail.square()).sum(2).unbind(1)
        gain = (theirs / (ours + TINY)).sqrt()[:, None]
        error, noise = (
            (weight * (band[:, 1] - gain * band[:, 0]).square()).sum(1) / (2 * theirs + TINY)
            for band in (detail, grain)
        )
        noise = (_NOISE_IN_DETAIL * noise).clamp(max=_MOST_NOISE)
        slopes = (
            images[:, 1].diff(dim=2)[..., 1:].square()
            + images[:, 1].diff(dim=3)[..., 1:, :].square()
        )
        explained = (slopes * mask[:, 0, :, 1:, 1:]).sum((1, 2, 3)) / (slopes.sum((1, 2, 3)) + TINY)
        shared = (weight * detail[:, 0] * detail[:, 1]).abs()
        area = shared.sum(1).square() / (shared.square().sum(1) + TINY**2)
        # With no detail to compare, nothing is explained.
        return torch.stack([error.where(ours * theirs > TINY, 1), noise, area, explained], 1)

    return Residual(*level.in_chunks(measure, rows, unit).unbind(1))


def repetition(images: Tensor) -> Tensor:
    """How well (B,) the detail of each image matches itself at some other place nearby."""
    detail = smooth(images, _FINE) - smooth(images, _COARSE)
    lags = [
        torch.arange(-(side // 3), side // 3 + 1, device=images.device) for side in images.shape[2:]
    ]
    padded = [16 * math.ceil(side / 12) for side in images.shape[2:]]  # a third more, and fast
    power = torch.view_as_real(torch.fft.rfft2(detail, padded)).square().sum((1, 4))
    products = torch.fft.irfft2(power, padded)
    down, across = (1 - lag.abs() / side for lag, side in zip(lags, images.shape[2:], strict=True))
    alike = products[:, lags[0]][:, :, lags[1]] / (products[:, :1, :1] + TINY)
    is_peak = alike == functional.max_pool2d(alike, 3, 1, 1)
    is_peak[:, len(down) // 2, len(across) // 2] = False
    return torch.amax(alike * is_peak / (down[:, None] * across), (1, 2))


def symmetry(images: Tensor, turns: float) -> Tensor:
    """How well (B,) the detail of each image matches itself when turned about its centroid.

    `turns` is the share of a whole turn that poses may differ by.
    """
    shape = shape_of(images)
    detail = smooth(images, 1.5 * _FINE) - smooth(images, _COARSE)
    energy = detail.square().flatten(1)
    centre = lattice(shape, shape, images) @ functional.normalize(energy, 1)[..., None]
    # Faint detail counts nearly as much, or a round rim would hide all that lies within it.
    detail = detail / (detail.abs() + 0.5 * energy.mean(1).sqrt().view(-1, 1, 1, 1) + TINY)
    radii = torch.linspace(0.05, 0.5, 12, device=images.device)[:, None] * min(shape)
    angles = torch.arange(_ANGLES, device=images.device) * (2 * math.pi / _ANGLES)
    ring = torch.stack([radii * angles.cos(), radii * angles.sin()]).flatten(1)
    polar = sample(detail, centre + ring, shape).view(len(images), -1, _ANGLES)
    power = (torch.view_as_real(torch.fft.rfft(polar)).square().sum(3) * radii).sum(1)
    alike: Tensor = torch.fft.irfft(power, _ANGLES)
    last = round(_ANGLES * min(0.5, max(0.1, 0.75 * turns)))
    return torch.amax(alike[:, _ANGLES // 12 : last + 1], 1) / (alike[:, 0] + TINY)
