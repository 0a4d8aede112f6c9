"""The views that the matcher learns to bring together or keep apart."""

import attrs
import torch
from torch import Tensor

from mechkit import Grid, Mechanism, Pairs, Space, standardised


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
        direction = torch.empty_like(pairs.params).uniform_(-1, 1, generator=generator)
        direction = direction / direction.abs().amax(1, keepdim=True).clamp(min=1e-6)
        length = torch.empty_like(direction[:, :1]).uniform_(least, most, generator=generator)
        miss = direction * length * self.step
        unit = self.space.to_unit(pairs.params)
        low, high = unit.clamp(max=0), unit.clamp(min=1)
        # Go the other way where the miss would leave the range.
        stays = (unit + miss >= low) & (unit + miss <= high)
        unit = (unit + miss).where(stays, unit - miss).clamp(low, high)
        return self.mechanism.apply(pairs.source, self.space.from_unit(unit))
