"""How the local features learn: from points that the mechanism itself brings together."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import Grid, Mechanism
from mechkit.extend import lattice, sample, within
from mechkit_plugins.matcher.local import LocalNetwork
from mechkit_plugins.matcher.scenes import Dice, Sensor, Site, fixed_pattern, photographed

_VIEW = 96, 96
_FRAME = 160, 160  # a view is the middle of it, so that a small change uncovers nothing
_MISS = 1.4  # grid steps: what the coarser hypotheses of the matching leave
_POINTS = 9, 9
_TEMPERATURE = 0.07
_OTHER_SENSOR = 0.6


@attrs.frozen
class Correspondences:
    mechanism: Mechanism
    grid: Grid
    steps: Tensor
    scenes: int

    @classmethod
    def of(cls, mechanism: Mechanism, scenes: int, device: torch.device) -> "Correspondences":
        grid = Grid.of(mechanism).fitted(_FRAME, _FRAME)
        return cls(mechanism, grid, grid.step_sizes(device), scenes)

    def draw(self, dice: Dice) -> tuple[Tensor, Tensor]:
        """Views (2B, 1, H, W), sources first, and points (2B, 2, N) that correspond."""
        space = self.grid.space
        still = space.to_unit(space.identity(self.steps.device))
        # The misses of many parameters would add up to more than any search leaves.
        miss = _MISS * dice.uniform(-1, 1, len(space)) * dice.chance(4 / len(space), len(space))
        point_map = self.mechanism.point_map(space.from_unit(still + miss * self.steps), _FRAME)
        # Half the pairs overlap only in part, or a view's border would tell where a point is.
        is_partial = dice.chance(0.5, 1, 1) & (
            dice.chance(0.5, 1, 1) ^ (torch.arange(2, device=miss.device)[:, None] > 0)
        )
        offset = dice.uniform(-1, 1, 2, 1) * torch.where(is_partial, 56, 10)

        def to_source(points: Tensor) -> Tensor:
            found = point_map(points)
            return found.where(found.isfinite(), points) + offset

        site, sensor = Site.draw(dice, self.scenes), Sensor.draw(dice)
        samples = lattice((2 * _VIEW[0], 2 * _VIEW[1]), _VIEW, offset).expand(dice.count, -1, -1)
        tones = (
            site.paint(sensor, samples, _VIEW),
            site.paint(sensor.other(dice, _OTHER_SENSOR), to_source(samples), _VIEW),
        )
        pattern = fixed_pattern(dice, _VIEW, 0.15)
        points = lattice(_POINTS, _VIEW, offset) * (0.92 - offset.abs() / _VIEW[0]) - offset / 2
        points = points + dice.uniform(-2, 2, 2, points.shape[2])
        views = [photographed(own, dice) + pattern for own in tones]
        return torch.cat(views), torch.cat([to_source(points), points])

    def loss(self, network: LocalNetwork, count: int, generator: torch.Generator) -> Tensor:
        """Symmetric InfoNCE: each point must pick out its partner among all those of the batch."""
        views, points = self.draw(Dice(count, generator))
        features = functional.normalize(sample(network(views), points, _VIEW), dim=1)
        first, second = features.mT.flatten(0, 1).chunk(2)
        is_seen = within(points[:count] * 1.03, _VIEW).flatten()
        logits = first / _TEMPERATURE @ second.T
        own = (first * second).sum(1) / _TEMPERATURE
        losses = (logits.logsumexp(0) + logits.logsumexp(1)) / 2 - own
        return (losses * is_seen).sum() / is_seen.sum().clamp(min=1)
