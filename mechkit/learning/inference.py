"""Help for learners to put a trained network to work."""

import copy
from collections.abc import Callable

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mechkit.imaging import fill_frame, shape_of, with_channels
from mechkit.interfaces import Candidates, Task
from mechkit.runtime import mixed_precision


def channels_last(images: Tensor) -> Tensor:
    """The memory layout in which convolutions run fastest."""
    return images.contiguous(memory_format=torch.channels_last)


class Frozen:
    """A copy of trained convolutional layers, made fast.

    Batch norms are folded away, and a batch runs in pieces that fit a CPU's cache.
    """

    def __init__(self, layers: nn.Sequential, piece: int, low_precision: bool = False) -> None:
        fused: list[nn.Module] = []
        for layer in copy.deepcopy(layers).eval():
            if isinstance(layer, nn.BatchNorm2d) and isinstance(fused[-1], nn.Conv2d):
                layer = fuse_conv_bn_eval(fused.pop(), layer)  # type: ignore[type-var]
            fused.append(layer)
        self._layers = nn.Sequential(*fused)
        for weights in self._layers.parameters():
            weights.data = channels_last(weights.data) if weights.ndim == 4 else weights.data
        self._piece, self._low_precision = piece, low_precision

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        pieces = images.split(self._piece if images.is_cpu else 128 * self._piece)
        with mixed_precision(images.device, self._low_precision):
            return torch.cat([self._layers(channels_last(piece)).float() for piece in pieces])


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
