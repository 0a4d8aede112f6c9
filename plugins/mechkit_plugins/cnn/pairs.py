"""Training pairs as the paper makes them."""

import attrs
import torch
from torch import Tensor

from mechkit import ImageSet, Pairs, Space, Task, get_mechanism, with_channels

_STRATUM = 64


@attrs.frozen
class PaperPairs:
    """A `PairSource` whose sources are themselves transformed at random.

    A texture is drawn on a larger canvas and cropped after the warp, so no margin shows.
    """

    task: Task
    images: ImageSet
    stratified: bool = False
    """Whether each batch spreads evenly over each parameter's distribution.

    The last batch norms see one value for each pair, so they subtract the batch's mean answer.
    In a small batch drawn freely, that mean is a large error.
    """

    def __call__(self, count: int, generator: torch.Generator) -> Pairs:
        mechanism, size, margin = get_mechanism(self.task.transformation), self.task.size, 0
        if self.images.is_texture:
            only_turns = all(parameter.period for parameter in mechanism.space)
            margin = round(size * (6 if only_turns else 18) / 28)
        source = self.images.sample(count, size + 2 * margin, generator)
        source = with_channels(source, self.task.channels)
        source = mechanism.apply(source, mechanism.sample(count, generator, size))
        params = mechanism.sample(count * (_STRATUM if self.stratified else 1), generator, size)
        if self.stratified:
            params = _latin_hypercube(params, generator)
        crop = slice(margin, margin + size)
        target = mechanism.apply(source, params)
        return Pairs(source[..., crop, crop], target[..., crop, crop], params)


def _latin_hypercube(pool: Tensor, generator: torch.Generator) -> Tensor:
    """For each parameter, one of every `_STRATUM` values in order of size, shuffled."""
    strata = pool.sort(0).values.view(-1, _STRATUM, pool.shape[1])
    chance = torch.rand(strata.shape, generator=generator, device=generator.device)
    chosen = strata.gather(1, chance.argmax(1, keepdim=True))[:, 0]
    return chosen.gather(0, chance[:, 0].argsort(0))


def _ends(space: Space, device: torch.device) -> tuple[Tensor, ...]:
    return space.from_unit(torch.arange(2.0, device=device)[:, None].expand(2, len(space))).unbind()


def normalise(space: Space, params: Tensor) -> Tensor:
    """Each range mapped linearly onto [-1, 1]."""
    low, high = _ends(space, params.device)
    return (2 * params - low - high) / (high - low).clamp(min=1e-6)


def denormalise(space: Space, outputs: Tensor) -> Tensor:
    low, high = _ends(space, outputs.device)
    return low.lerp(high, (outputs.clamp(-1, 1) + 1) / 2)
