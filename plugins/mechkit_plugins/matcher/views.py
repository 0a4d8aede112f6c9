"""The views that the matcher learns to bring together or keep apart."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import Grid, Mechanism, Pairs, Space, smooth, standardised


def _uniform(generator: torch.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=generator.device).uniform_(low, high, generator=generator)


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def restyle(images: Tensor, generator: torch.Generator) -> Tensor:
    """The same things as another hand or camera would show them."""
    count, _, size, _ = images.shape
    each = count, 1, 1, 1
    linear = torch.eye(2, device=images.device) + 0.09 * _normal(generator, count, 2, 2)
    slant = torch.cat([linear, 0.03 * _normal(generator, count, 2, 1)], 2)
    knots = 0.065 * _normal(generator, count, 2, 4, 4)
    bend = functional.interpolate(knots, size, mode="bicubic", align_corners=True)
    grid = functional.affine_grid(slant, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid + bend.permute(0, 2, 3, 1), align_corners=False)
    images = images.lerp(
        smooth(images, 0.85 * size / 28), _uniform(generator, -0.3, 0.8, *each)
    ).clamp(0, 1)
    # Bending the tone curve of a blurred image makes its strokes thicker or thinner.
    weight = _uniform(generator, -1, 1, *each).exp()
    images = images * weight / (1 + (weight - 1) * images)
    grain = _uniform(generator, 0, 0.2, *each).square() * _normal(generator, count, 1, size, size)
    return (images * _uniform(generator, 0.7, 1.1, *each) + grain).clamp(0, 1)


@attrs.frozen
class Views:
    """Pairs as a search would see them, at a pose that is a little or far off the right one."""

    mechanism: Mechanism
    space: Space
    step: Tensor
    """(P,): one step of the search's grid, as a share of each range."""
    has_wrong_poses: bool
    """A range of under four steps, as for brightness, holds no pose that looks wrong."""

    @classmethod
    def of(cls, mechanism: Mechanism, size: int, device: torch.device) -> "Views":
        grid = Grid.of(mechanism).fitted((size, size), (size, size))
        return cls(mechanism, grid.space, grid.step_sizes(device), max(grid.steps) >= 4)

    def searched(self, pairs: Pairs) -> Pairs:
        """The pairs as the search meets them: it compares guesses from `source` with `target`.

        Where it can, it undoes the query and compares that with the reference as it is.
        """
        if not self.mechanism.invertible:
            return pairs
        undone = self.mechanism.unapply(pairs.target, pairs.params)
        likeness = (standardised(undone.flatten(1)) * standardised(pairs.source.flatten(1))).sum(1)
        # A view that has lost much of the image would teach the network to ignore parts.
        undone = undone.where(likeness.view(-1, 1, 1, 1) > 0.85, pairs.source)
        identity = self.space.identity(undone.device).expand_as(pairs.params)
        return Pairs(undone, pairs.source, identity)

    def guesses(
        self, pairs: Pairs, least: float, most: float, generator: torch.Generator
    ) -> Tensor:
        """Guesses that are off by `least` to `most` grid steps along the worst parameter."""
        direction = _uniform(generator, -1, 1, *pairs.params.shape)
        direction = direction / direction.abs().amax(1, keepdim=True).clamp(min=1e-6)
        miss = direction * _uniform(generator, least, most, len(direction), 1) * self.step
        unit = self.space.to_unit(pairs.params)
        low, high = unit.clamp(max=0), unit.clamp(min=1)
        # Go the other way where the miss would leave the range.
        stays = (unit + miss >= low) & (unit + miss <= high)
        unit = (unit + miss).where(stays, unit - miss).clamp(low, high)
        return self.mechanism.apply(pairs.source, self.space.from_unit(unit))
