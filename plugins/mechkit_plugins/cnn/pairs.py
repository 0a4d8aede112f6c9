"""Training pairs as the paper makes them."""

import attrs
import torch
from torch import Tensor

from mechkit import ImageSet, Pairs, Space, Task, get_mechanism, with_channels


@attrs.frozen
class PaperPairs:
    """A `PairSource` whose sources are themselves transformed at random.

    A texture is drawn on a larger canvas and cropped after the warp, so no margin shows.
    """

    task: Task
    images: ImageSet

    def __call__(self, count: int, generator: torch.Generator) -> Pairs:
        mechanism, size, margin = get_mechanism(self.task.transformation), self.task.size, 0
        if self.images.is_texture:
            only_turns = all(parameter.period for parameter in mechanism.space)
            margin = round(size * (6 if only_turns else 18) / 28)
        source = self.images.sample(count, size + 2 * margin, generator)
        source = with_channels(source, self.task.channels)
        source = mechanism.apply(source, mechanism.sample(count, generator, size))
        params = mechanism.sample(count, generator, size)
        crop = slice(margin, margin + size)
        target = mechanism.apply(source, params)
        return Pairs(source[..., crop, crop], target[..., crop, crop], params)


def _ends(space: Space, device: torch.device) -> tuple[Tensor, ...]:
    return space.from_unit(torch.arange(2.0, device=device)[:, None].expand(2, len(space))).unbind()


def normalise(space: Space, params: Tensor) -> Tensor:
    """Each range mapped linearly onto [-1, 1]."""
    low, high = _ends(space, params.device)
    return (2 * params - low - high) / (high - low).clamp(min=1e-6)


def denormalise(space: Space, outputs: Tensor) -> Tensor:
    low, high = _ends(space, outputs.device)
    return low.lerp(high, (outputs.clamp(-1, 1) + 1) / 2)
