"""The poses that are still in the running during a search."""

import math

import attrs
import torch
from torch import Tensor

from mechkit.alignment.direct import Level
from mechkit.alignment.grid import Grid
from mechkit.alignment.scan import significance
from mechkit.alignment.solver import refine
from mechkit.batching import rows_to_do

FINALISTS = 3
FAR_BEHIND = 0.55
"""A pose with under this share of the best score is no contender."""
RANGE_SLACK = 0.02
"""How far outside its range, as a share of it, an estimate still counts as inside."""


@attrs.frozen
class Beam:
    """Poses (B, K, P) for each pair, with ranges mapped onto [0, 1], and their scores (B, K)."""

    grid: Grid
    unit: Tensor
    scores: Tensor

    @classmethod
    def of(cls, grid: Grid, params: Tensor) -> "Beam":
        return cls.unscored(grid, grid.space.to_unit(params))

    @classmethod
    def unscored(cls, grid: Grid, unit: Tensor) -> "Beam":
        return cls(grid, unit, torch.zeros_like(unit[..., 0]))

    @property
    def params(self) -> Tensor:
        return self.grid.space.wrap(self.grid.space.from_unit(self.unit))

    def select(self, rows: Tensor) -> "Beam":
        return Beam(self.grid, self.unit[rows], self.scores[rows])

    def join(self, other: "Beam") -> "Beam":
        unit, scores = (
            torch.cat([self.unit, other.unit], 1),
            torch.cat([self.scores, other.scores], 1),
        )
        return Beam(self.grid, unit, scores)

    def padded(self, count: int) -> "Beam":
        """With the last pose repeated, up to `count`."""
        columns = torch.arange(count, device=self.unit.device).clamp(max=self.unit.shape[1] - 1)
        return Beam(self.grid, self.unit[:, columns], self.scores[:, columns])

    def contenders(self) -> Tensor:
        """Which poses (B, K) are worth more work: no repeats, and none far behind the best."""
        wanted = (self.unit != self.unit[:, :1]).any(2) & (
            self.scores >= FAR_BEHIND * self.scores[:, :1]
        )
        wanted[:, 0] = True
        return wanted

    def scored(self, level: Level, wanted: Tensor | None = None) -> "Beam":
        """Scored at this level. Of two equal fits, the one inside the ranges wins."""
        wanted = torch.ones_like(self.scores, dtype=torch.bool) if wanted is None else wanted
        places, count = rows_to_do(wanted.flatten()), wanted.shape[1]
        fit = level.agreement(places // count, self.unit.flatten(0, 1)[places])
        scores = self.scores.flatten().index_copy(0, places, significance(*fit.unbind(1)))
        scores = scores.view_as(wanted) * (
            0.9 + 0.1 * self.grid.space.contains(self.params, RANGE_SLACK)
        )
        return Beam(self.grid, self.unit, scores.where(wanted, -math.inf))

    def refined(self, level: Level, free: Tensor, iterations: int, rivals: bool = True) -> "Beam":
        """Refine and score the contenders or, without `rivals`, only refine the leader."""
        wanted, unit = self.contenders(), self.unit.flatten(0, 1)
        leaders = torch.arange(0, len(unit), wanted.shape[1], device=unit.device)
        places = rows_to_do(wanted.flatten()) if rivals else leaders
        better = refine(level, self.grid, places // wanted.shape[1], unit[places], free, iterations)
        beam = Beam(self.grid, unit.index_copy(0, places, better).view_as(self.unit), self.scores)
        return beam.scored(level, wanted) if rivals else beam

    def best(self, count: int, apart: float = 0.3) -> "Beam":
        """The `count` best distinct poses, best first; the best is repeated to fill the rest."""
        chosen = self.grid.distinct_best(self.params, self.scores, count, apart)
        chosen = torch.cat([chosen, chosen[:, :1].expand(-1, count - chosen.shape[1])], 1)
        unit = self.unit.take_along_dim(chosen[..., None], 1)
        return Beam(self.grid, unit, self.scores.gather(1, chosen))
