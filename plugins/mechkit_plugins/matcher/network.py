"""The matcher's networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mechkit import channels_last
from mechkit.extend import PoseIdentifier, bundled_identifier
from mechkit_plugins.matcher.appearance import appearance_network
from mechkit_plugins.matcher.local import LocalNetwork

_KERNELS_AND_STRIDES = ((5, 2), (3, 1), (3, 2), (3, 1))


class _UnitFeatures(nn.Module):
    """One unit vector an image, with faint parts lifted towards the strong ones."""

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.float().permute(0, 2, 3, 1)
        cells = cells * (cells.square().sum(3, keepdim=True) + 0.01).rsqrt().sqrt()
        return functional.normalize(cells.flatten(1))


class _AsColour(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return channels_last(images.expand(-1, 3, -1, -1))


def encoder(widths: Sequence[int]) -> nn.Sequential:
    """It keeps a coarse map and does not pool it, so its features tell poses apart as well."""
    layers: list[nn.Module] = [_AsColour()]
    for before, after, (kernel, stride) in zip(
        (3, *widths), widths, _KERNELS_AND_STRIDES, strict=False
    ):
        convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1], _UnitFeatures())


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
        self.encoder = encoder(widths)
        self.calibration = Calibration()
        self.local: LocalNetwork | None = LocalNetwork()
        self.poses: PoseIdentifier | None = PoseIdentifier()
        self.poses.load_state_dict(bundled_identifier(torch.device("cpu")).state_dict())
        self.appearance: nn.Sequential | None = appearance_network()
        self.register_load_state_dict_pre_hook(_without_missing_parts)  # type: ignore[no-untyped-call]


def _without_missing_parts(network: MatcherNetwork, state: dict[str, Tensor], *_: object) -> None:
    """A file of an earlier format lacks some networks, and fills its other roles."""
    for part in {"local", "poses", "appearance"} - {name.partition(".")[0] for name in state}:
        setattr(network, part, None)
