"""The backbone of the paper's Table B.3, and its three ways to look at a pair (Fig. 4)."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from mechkit import channels_last

Layout: TypeAlias = Literal["pair", "siamese", "single"]

SMALLEST_SIZE = 25
_KERNELS = (5, 3, 3, 2)


def table_widths(colour: bool, joint: bool) -> list[list[int]]:
    """The channels of the three convolutions in each of the four blocks."""
    first, rest = ([192, 128, 64], 128) if colour else ([96, 64, 32], 32)
    factor = (1.5 if colour else 2) if joint else 1
    return [[round(factor * width) for width in block] for block in [first] + 3 * [3 * [rest]]]


def _backbone(channels: int, widths: Sequence[Sequence[int]]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for block, first_kernel in zip(widths, _KERNELS, strict=True):
        for width, kernel in zip(block, (first_kernel, 1, 1), strict=True):
            convolution = nn.Conv2d(channels, width, kernel, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
        # Pooling before the last ReLU gives the same, and leaves it a quarter of the work.
        layers.insert(-1, nn.MaxPool2d(3, 2, padding=1))
    return nn.Sequential(*layers, nn.Flatten())


class PairNetwork(nn.Module):
    """From two batches of images in [0, 1] to `outputs` numbers for each pair."""

    mask: Tensor

    def __init__(
        self,
        layout: Layout,
        size: int,
        channels: int,
        widths: Sequence[Sequence[int]],
        outputs: int,
    ) -> None:
        super().__init__()
        self._layout = layout
        channels *= 2 if layout == "pair" else 1
        self.backbone = _backbone(channels, widths).eval()
        features = self.backbone(torch.zeros(1, channels, size, size)).shape[1]
        self.head: nn.Module = nn.Linear(features, outputs)
        if layout == "siamese":
            self.head = nn.Sequential(nn.Linear(2 * features, features), nn.ReLU(), self.head)
        self.register_buffer("mask", torch.ones(size, size))

    def use_circular_mask(self) -> None:
        """Hide the corners, where a warp leaves edges that would give its parameters away."""
        axis = torch.arange(len(self.mask)) - (len(self.mask) - 1) / 2
        self.mask.copy_(axis.hypot(axis[:, None]) <= len(self.mask) / 2)

    def forward(
        self, first: Tensor, second: Tensor, backbone: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """`backbone` stands in for the network's own: a faster copy, once it is trained."""
        images = second
        if self._layout != "single":
            images = torch.cat([first, second], 1 if self._layout == "pair" else 0)
        features = (backbone or self.backbone)(channels_last(2 * self.mask * images - 1))
        if self._layout == "siamese":
            features = torch.cat(features.chunk(2), 1)
        with torch.autocast(features.device.type, enabled=False):
            outputs: Tensor = self.head(features.float())
        return outputs


class InterpretNetwork(nn.Module):
    def __init__(self, estimator: PairNetwork, identifier: PairNetwork | None) -> None:
        super().__init__()
        self.estimator, self.identifier = estimator, identifier
