"""Help for learners to put a trained network to work."""

import functools
from collections.abc import Callable

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mechkit.batching import chunk_size
from mechkit.imaging import fill_frame, shape_of, with_channels
from mechkit.interfaces import Candidates, Task
from mechkit.runtime import fast_type, mixed_precision


def channels_last(images: Tensor) -> Tensor:
    """The memory layout in which convolutions run fastest."""
    return images.contiguous(memory_format=torch.channels_last)


def _fused(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Callable[[Tensor], Tensor]:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    weight, bias = fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)
    return functools.partial(
        functional.conv2d,
        weight=channels_last(weight.detach()).to(fast_type(weight.device)),
        bias=bias.detach().to(fast_type(weight.device)),
        stride=convolution.stride,
        padding=convolution.padding,
        dilation=convolution.dilation,
        groups=convolution.groups,
    )


class Frozen:
    """Trained convolutional layers, made fast.

    Batch norms are folded away, precision is lowered where that is faster, and a batch runs in
    pieces that fit a CPU's cache.
    """

    def __init__(self, layers: nn.Sequential, piece: int) -> None:
        self._piece = piece
        self._layers: list[Callable[[Tensor], Tensor]] = []
        for layer in layers:
            if isinstance(layer, nn.BatchNorm2d) and isinstance(
                last := self._layers[-1], nn.Conv2d
            ):
                self._layers[-1] = _fused(last, layer)
            else:
                self._layers.append(layer)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        pieces = images.split(chunk_size(self._piece, 1, images.device))
        with mixed_precision(images.device):
            return torch.cat(list(map(self._run, pieces)))

    def _run(self, maps: Tensor) -> Tensor:
        for layer in self._layers:
            maps = layer(maps)
        return maps.float()


def as_trained(images: Tensor, task: Task) -> Tensor:
    """The central square of any images, at the size and with the channels of a task."""
    return with_channels(fill_frame(images, (task.size, task.size)), task.channels)


@attrs.frozen
class FixedSizeEstimator:
    """An `Estimator` from a function that gives params (B, P) for pairs like those of its task."""

    predict: Callable[[Tensor, Tensor], Tensor]
    task: Task

    @torch.no_grad()
    def __call__(self, sources: Tensor, targets: Tensor) -> Candidates:
        params = self.predict(as_trained(sources, self.task), as_trained(targets, self.task))
        side = min(shape_of(targets))
        space = self.task.transformation.space
        params = space.rescale(params, side / self.task.size, side / min(shape_of(sources)))
        return Candidates(params[:, None], torch.ones_like(params[:, :1]))
