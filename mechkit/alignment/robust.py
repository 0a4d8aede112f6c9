"""Direct alignment that ignores the parts of an image which disagree."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.direct import Level, Prediction
from mechkit.imaging import TINY, shape_of

_OUTLYING = 3.0  # times the usual energy of the residual: there, a pixel counts a quarter


def regression(values: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and offset (..., 1) that bring `values` (..., N) nearest to `target`."""
    weight = weight / weight.sum(-1, keepdim=True).clamp(min=TINY)
    ours, theirs = ((weight * x).sum(-1, keepdim=True) for x in (values, target))
    centred = weight * (values - ours)
    spread = (centred * (values - ours)).sum(-1, keepdim=True)
    gain = (centred * (target - theirs)).sum(-1, keepdim=True) / (spread + TINY**2)
    return gain, theirs - gain * ours


class RobustLevel(Level):
    """Another level, with Geman-McClure weights from the residual in each block of pixels."""

    def __init__(self, level: Level, block: int) -> None:
        self._level, self._block = level, min(block, *level.shape[1:])
        self.shape, self.side, self.cost = level.shape, level.side, level.cost
        self.free_tone = level.free_tone

    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction:
        found = self._level.predict(rows, unit, linearise)
        values, target, weight = found[:3]
        gain, offset = regression(values, target, weight)
        residual = target - offset - gain * values
        maps = torch.stack([residual.square(), values, values.square()], 1) * weight[:, None]
        maps = torch.cat([maps, weight[:, None]], 1).unflatten(2, (-1, self.shape[2]))
        *sums, area = functional.avg_pool2d(maps, self._block, ceil_mode=True).split(1, 1)
        error, mean, power = (part / area.clamp(min=1e-3) for part in sums)
        # The usual residual is that of most textured blocks, however strong the texture of a few.
        texture = (power - mean.square()).clamp(min=0) * area
        votes = texture / (texture + texture.mean((2, 3), keepdim=True) + TINY)
        votes = votes / (votes.sum((2, 3), keepdim=True) + TINY)
        usual = (votes * (error + 1e-5).log()).sum((2, 3), keepdim=True).exp()
        trust = (1 + error / (_OUTLYING * usual)).pow(-2)
        trust = functional.interpolate(trust, shape_of(maps), mode="bilinear")
        return found._replace(weight=weight * trust.flatten(1))
