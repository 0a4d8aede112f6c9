"""A mechanism with no matrix: the centre turns, and the turn fades towards the edge."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mechkit import Mechanism, Parameter, hookimpl


class Swirl(Mechanism):
    name = "swirl"
    parameters = (Parameter("angle", -150, 150, unit="degrees"),)

    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        y = torch.arange(height).to(images)[:, None] - (height - 1) / 2
        x = torch.arange(width).to(images) - (width - 1) / 2
        fade = torch.exp(-(x**2 + y**2) / (0.3 * min(height, width)) ** 2)
        turn = params.deg2rad()[:, :, None] * fade
        source_x, source_y = x * turn.cos() - y * turn.sin(), x * turn.sin() + y * turn.cos()
        grid = torch.stack([2 * source_x / width, 2 * source_y / height], -1)
        return grid_sample(images, grid, align_corners=False)

    def unapply(self, images: Tensor, params: Tensor) -> Tensor:
        return self.apply(images, -params)


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Swirl()]
