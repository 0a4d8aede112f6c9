"""What a pose leaves unexplained in the fine detail, apart from noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.imaging import TINY, smooth
from mechkit.search.levels import Level
from mechkit.search.refine import in_pieces

_FINE, _COARSE = 0.7, 3.0
_NOISE_IN_DETAIL = 0.4  # the energy that noise adds to the detail, for each unit in the grain
_MOST_NOISE = 0.5  # or any two grainy textures would match
_ENOUGH_FOR_DIRECTIONS = 80**2
_BLOCK = 4
_BOLD = 0.07  # of the whole image's contrast
_FEW_BLOCKS = 50


class Residual(NamedTuple):
    """Each is (M,). Errors are shares of the detail's energy: 0 is exact, and 1 unrelated."""

    error: Tensor
    noise: Tensor
    """The part of the error that noise accounts for."""
    area: Tensor
    """How many pixels carry the detail."""
    lopsided: Tensor
    """In large images, how much worse the error is along one direction than across it."""

    @property
    def misfit(self) -> Tensor:
        """The error that there would be with no noise."""
        excess = self.error.maximum(self.lopsided) - self.noise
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
        lopsided = torch.zeros_like(error)
        if weight.shape[1] >= _ENOUGH_FOR_DIRECTIONS:
            both = (gain * detail[:, 0], detail[:, 1], weight)
            lopsided = _lopsidedness(*(x.unflatten(1, level.shape) for x in both))
        shared = (weight * detail[:, 0] * detail[:, 1]).abs()
        area = shared.sum(1).square() / (shared.square().sum(1) + TINY**2)
        # With no detail to compare, nothing is explained.
        return torch.stack([error.where(ours * theirs > TINY, 1), noise, area, lopsided], 1)

    return Residual(*in_pieces(level, measure, rows, unit).unbind(1))


def _lopsidedness(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """The error in the direction that fits worst, as far as it exceeds that in the best.

    Any two pages of text share their lines, and differ only along them.
    """

    def structure(images: Tensor) -> Tensor:
        slopes = torch.stack(torch.gradient(images, dim=(2, 3)), 1).flatten(2)
        return (slopes * weight.flatten(1)[:, None]) @ slopes.mT

    energy = structure(first) + structure(second) + TINY * torch.eye(2, device=first.device)
    ratio = torch.linalg.solve_ex(energy, structure(first - second)).result
    (a, b), (c, d) = (row.unbind(1) for row in ratio.unbind(1))
    return torch.sqrt(((a - d).square() + 4 * b * c).clamp(min=0))  # between its eigenvalues


def contradiction(level: Level, rows: Tensor, unit: Tensor) -> Tensor:
    """Of the small blocks where both images have bold detail, the share (M,) that disagree.

    Noise, and detail that one image lacks, as in a blurred copy or an empty form, do not count.
    """

    def measure(rows: Tensor, unit: Tensor) -> Tensor:
        *both, weight = (x.unflatten(1, level.shape) for x in level.predict(rows, unit)[:3])
        means, spreads, is_bold = [], [], functional.avg_pool2d(weight, _BLOCK) == 1
        for images in both:
            means.append(mean := functional.avg_pool2d(images, _BLOCK))
            spreads.append((functional.avg_pool2d(images.square(), _BLOCK) - mean.square()).sqrt())
            contrast = mean.amax((2, 3), keepdim=True) - mean.amin((2, 3), keepdim=True)
            is_bold &= spreads[-1] > _BOLD * contrast
        shared = functional.avg_pool2d(both[0] * both[1], _BLOCK) - means[0] * means[1]
        disagrees = is_bold & (shared < 0.6 * spreads[0] * spreads[1])
        return disagrees.sum((1, 2, 3)) / (is_bold.sum((1, 2, 3)) + _FEW_BLOCKS)

    return in_pieces(level, measure, rows, unit)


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
