"""What a pose leaves unexplained in the fine detail, apart from noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from mechkit.imaging import TINY, smooth
from mechkit.search.levels import Level
from mechkit.search.refine import in_pieces

_FINE, _COARSE = 0.7, 3.0
_NOISE_IN_DETAIL = 0.4  # the energy that noise adds to the detail, for each unit in the grain
_MOST_NOISE = 0.5  # or any two grainy textures would match


class Residual(NamedTuple):
    """Each is (M,). Errors are shares of the detail's energy: 0 is exact, and 1 unrelated."""

    error: Tensor
    noise: Tensor
    """The part of the error that noise accounts for."""
    area: Tensor
    """How many pixels carry the detail."""

    @property
    def misfit(self) -> Tensor:
        """The error that there would be with no noise."""
        return ((self.error - self.noise).clamp(min=0) / (1 - self.noise).clamp(min=TINY)).clamp(
            max=2
        )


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
        shared = (weight * detail[:, 0] * detail[:, 1]).abs()
        area = shared.sum(1).square() / (shared.square().sum(1) + TINY**2)
        # With no detail to compare, nothing is explained.
        return torch.stack(
            [
                error.where(ours * theirs > TINY, 1),
                (_NOISE_IN_DETAIL * noise).clamp(max=_MOST_NOISE),
                area,
            ],
            1,
        )

    return Residual(*in_pieces(level, measure, rows, unit).unbind(1))
