"""Training pairs as the paper makes them."""

import attrs
import torch
from torch import Tensor

from mechkit import ImageSet, Mechanism, Pairs, Space


@attrs.frozen
class PaperPairs:
    """A `PairSource` whose sources are themselves transformed at random.

    A texture is drawn on a larger canvas and cropped after the warp, so no margin shows.
    """

    mechanism: Mechanism
    images: ImageSet
    size: int

    def __call__(self, count: int, generator: torch.Generator) -> Pairs:
        margin = 0
        if self.images.is_texture:
            only_turns = all(parameter.period for parameter in self.mechanism.space)
            margin = round(self.size * (6 if only_turns else 18) / 28)
        source = self.images.sample(count, self.size + 2 * margin, generator)
        source = self.mechanism.apply(source, self.mechanism.sample(count, generator, self.size))
        params = self.mechanism.sample(count, generator, self.size)
        crop = slice(margin, margin + self.size)
        target = self.mechanism.apply(source, params)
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
