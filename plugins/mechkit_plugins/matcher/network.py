"""The matcher's networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mechkit import resize

_KERNELS_AND_STRIDES = ((5, 2), (3, 1), (3, 2), (3, 1))


def _unit_features(maps: Tensor) -> Tensor:
    """One unit vector an image, with faint parts lifted towards the strong ones."""
    cells = maps.float().permute(0, 2, 3, 1)
    cells = cells * (cells.square().sum(3, keepdim=True) + 0.01).rsqrt().sqrt()
    return functional.normalize(cells.flatten(1))


class Encoder(nn.Module):
    """Keeps a coarse map and does not pool it, so its features tell poses apart as well."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.convolutions, self.norms = nn.ModuleList(), nn.ModuleList()
        for before, after, (kernel, stride) in zip(
            (3, *widths), widths, _KERNELS_AND_STRIDES, strict=False
        ):
            self.convolutions.append(
                nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
            )
            self.norms.append(nn.BatchNorm2d(after))

    def forward(self, images: Tensor) -> Tensor:
        maps = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        for index, (convolution, norm) in enumerate(
            zip(self.convolutions, self.norms, strict=True)
        ):
            maps = norm(convolution(maps.relu_() if index else maps))
        return _unit_features(maps)


class FrozenEncoder:
    """A trained `Encoder` as an `Embedding`: fused, and run in pieces that fit the cache."""

    def __init__(self, encoder: Encoder, size: int) -> None:
        self._size = size
        self._layers = [
            fuse_conv_bn_eval(convolution, norm).to(memory_format=torch.channels_last)  # type: ignore[type-var, arg-type]
            for convolution, norm in zip(encoder.convolutions, encoder.norms, strict=True)
        ]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        images = resize(images, (self._size, self._size))
        return torch.cat(
            [self._embed(part) for part in images.split(128 if images.is_cpu else 8192)]
        )

    def _embed(self, images: Tensor) -> Tensor:
        maps = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        for index, layer in enumerate(self._layers):
            maps = layer(maps.relu_() if index else maps)
        return _unit_features(maps)


class Calibration(nn.Module):
    """From the similarity of two embeddings to the log-odds that they show the same thing."""

    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(3.0))
        self.midpoint = nn.Parameter(torch.tensor(1.0))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        closeness = (first * second).sum(1).clamp(-0.999, 0.999).atanh()
        return self.slope * (closeness - self.midpoint)


class MatcherNetwork(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = Encoder(widths)
        self.calibration = Calibration()
