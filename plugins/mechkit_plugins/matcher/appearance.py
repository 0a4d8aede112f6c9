"""The network of appearance: one vector for a thing in its canonical view, in colour."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mechkit import channels_last, smooth

_LAYERS = (32, 4, 2), (32, 3, 1), (64, 4, 2), (64, 3, 1), (64, 3, 1), (24, 1, 1)


class _Contrasts(nn.Module):
    """Detail over its local energy, two opponent colours and tone: none depends on exposure."""

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            red, green, blue = images.expand(-1, 3, -1, -1).split(1, 1)
            grey = (red + green + blue) / 3
            detail, surround = grey - smooth(grey, 3.0), smooth(grey, 6.0)
            energy = smooth(detail.square(), 4.0)
            detail = detail * (energy + 0.05 * energy.mean((2, 3), True) + 1e-6).rsqrt()
            opponents = torch.cat([3 * (red - blue), 4 * (green - grey), 3 * (grey - surround)], 1)
            light = grey.abs() + surround.abs() + 0.01
            return channels_last(torch.cat([detail, opponents / light], 1))


class _Gated(nn.Module):
    """The first channel learns which cells belong to the thing, and the rest describe them."""

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.float().permute(0, 2, 3, 1)
        return functional.normalize((cells[..., 1:] * cells[..., :1].sigmoid()).flatten(1))


def appearance_network() -> nn.Sequential:
    layers: list[nn.Module] = [_Contrasts()]
    before = 4
    for after, kernel, stride in _LAYERS:
        convolution = nn.Conv2d(before, after, kernel, stride, (kernel - 1) // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        before = after
    return nn.Sequential(*layers[:-1], _Gated())
