"""The network of local features: one unit vector for each cell of 4x4 px.

It is a group-equivariant network (Cohen and Welling, 2016) for quarter turns. Turning the image
turns the map and shifts each run of four channels, so one pass serves four angles.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from mechkit import channels_last, mixed_precision
from mechkit.extend import LocalFeatures, fast_type

Convolution: TypeAlias = Callable[[Tensor], Tensor]

_STEM = 16
_DEPTH = 48


def _turned(kernels: Tensor) -> Tensor:
    """Kernels (O, I, G, k, k) in their four turns, as the weights of a plain convolution."""
    turns = [kernels.roll(turn, 2).rot90(turn, (3, 4)) for turn in range(4)]
    return torch.stack(turns, 1).flatten(2, 3).flatten(0, 1)


class _Layer(nn.Module):
    """A group convolution and a batch norm. Halving takes an even kernel, to stay centred."""

    def __init__(self, before: int, after: int, kernel: int) -> None:
        super().__init__()
        self.stride, self.padding = 2 - kernel % 2, (kernel - 1) // 2
        kernels = torch.randn(after // 4, before // 4, 4, kernel, kernel)
        self.kernels = nn.Parameter(kernels / (before * kernel**2) ** 0.5)
        self.gain = nn.Parameter(torch.ones(after // 4))
        self.bias = nn.Parameter(torch.zeros(after // 4))
        self.norm = nn.BatchNorm2d(after, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        gain, bias = self.gain.repeat_interleave(4), self.bias.repeat_interleave(4)
        maps = functional.conv2d(
            maps, channels_last(_turned(self.kernels)), None, self.stride, self.padding
        )
        norm = self.norm
        return functional.batch_norm(
            maps, norm.running_mean, norm.running_var, gain, bias, self.training
        )

    def folded(self) -> Convolution:
        """One plain convolution that does the same, with the four turns' statistics pooled."""
        assert self.norm.running_mean is not None
        assert self.norm.running_var is not None
        mean, variance = (
            x.view(-1, 4).mean(1) for x in (self.norm.running_mean, self.norm.running_var)
        )
        gain = self.gain * (variance + self.norm.eps).rsqrt()
        weight = _turned(self.kernels * gain.view(-1, 1, 1, 1, 1))
        bias, fast = (self.bias - gain * mean).repeat_interleave(4), fast_type(weight.device)
        return functools.partial(
            functional.conv2d,
            weight=channels_last(weight).to(fast),
            bias=bias.to(fast),
            stride=self.stride,
            padding=self.padding,
        )


def _filters(stem: Tensor) -> Tensor:
    """Of zero mean and unit length. They take 2x2 blocks as channels, which is faster."""
    filters = _turned(stem - stem.mean((3, 4), keepdim=True))
    filters = functional.normalize(filters.flatten(1)).view_as(filters)
    return channels_last(functional.pixel_unshuffle(filters, 2))


def _edges(filters: Tensor, images: Tensor) -> Tensor:
    """The strength of the filters over its local mean: blind to polarity and light."""
    blocks = functional.pixel_unshuffle(functional.pad(images, (2, 2, 2, 2), "replicate"), 2)
    edges = functional.conv2d(channels_last(blocks), filters).abs()
    local = functional.avg_pool2d(edges.detach().mean(1, keepdim=True), 2)
    local = functional.avg_pool2d(local, 3, 1, 1, count_include_pad=False)
    return edges * functional.interpolate(1 / (local + 0.01), scale_factor=2, mode="bilinear")


def _features(filters: Tensor, layers: Sequence[Convolution], images: Tensor) -> Tensor:
    edges = _edges(filters, images)
    with mixed_precision(images.device):
        fine = layers[1](layers[0](edges).relu_()).relu_()
        coarse = layers[2](fine).relu_()
        coarse = layers[4](layers[3](coarse).relu_()).add_(coarse).relu_()
        context = functional.interpolate(layers[5](coarse), scale_factor=2, mode="bilinear")
        maps = layers[7](layers[6](torch.cat([fine, context], 1)).relu_()).float()
    return maps * (maps.square().sum(1, keepdim=True) + 1e-6).rsqrt()


class LocalNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Parameter(torch.randn(_STEM // 4, 1, 1, 6, 6) / 6)
        shapes = [(_STEM, 32, 4), (32, 32, 3), (32, 64, 4), (64, 64, 3), (64, 64, 3), (64, 32, 1)]
        shapes += [(64, 48, 3), (48, _DEPTH, 1)]
        self.layers = nn.ModuleList(_Layer(*shape) for shape in shapes)

    def forward(self, images: Tensor) -> Tensor:
        """Maps (B, D, H / 4, W / 4) of grey images in about [0, 1], with sides of 8n px."""
        return _features(_filters(self.stem), list(self.layers), images)

    @torch.no_grad()
    def folded(self) -> LocalFeatures:
        """A faster copy that cannot learn."""
        layers = [layer.folded() for layer in self.layers if isinstance(layer, _Layer)]
        return functools.partial(_features, _filters(self.stem), layers)
