"""Find a matrix mechanism's parameters: scan, refine, and take the winner up to full size."""

import math
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from mechkit.imaging import mean_side, shape_of
from mechkit.mechanisms.compose import Geometry
from mechkit.search.beam import Beam
from mechkit.search.grid import Grid
from mechkit.search.levels import GreyPairs, WarpedLevel
from mechkit.search.residual import residual
from mechkit.search.scan import Scan

STARTS = 8
FINALISTS = 3
_CONTEST_SIDE = 72  # rivals are followed up to this size, and only the winner beyond it
_CONVINCING = 2.3
_CLOSE = 0.1


def sides(coarsest: float, finest: float) -> Iterator[float]:
    """Sides from coarsest to finest, in equal ratios of at most 2.5."""
    count = math.ceil(math.log(finest / coarsest, 2.5) - 0.01) if finest > coarsest else 0
    for step in range(count):
        yield coarsest * (finest / coarsest) ** (step / count)
    yield finest


@attrs.frozen
class Aligner:
    geometry: Geometry
    grid: Grid
    pairs: GreyPairs
    free: Tensor
    """(P,): the parameters to find."""

    @property
    def _finest(self) -> float:
        return mean_side(shape_of(self.pairs.targets.images))

    def _level(self, side: float = _CONTEST_SIDE) -> WarpedLevel:
        return WarpedLevel(self.geometry, self.grid.space, self.pairs, side)

    def search(self, retry: bool) -> Beam:
        """The finalists of a global search. Scenes that fit poorly get another, on detail."""
        beam = self._scan(STARTS)
        doubtful = (beam.scores[:, 0] < _CONVINCING).nonzero()[:, 0]
        if self.pairs.on_paper or not retry or not len(doubtful):
            return beam
        # Where noise alone spoils the fit, another search would find nothing better.
        doubtful = doubtful[
            residual(self._level(), doubtful, beam.unit[doubtful, 0]).misfit > _CLOSE
        ]
        if not len(doubtful):
            return beam
        detail = attrs.evolve(self, pairs=self.pairs.detail(doubtful))
        unit = torch.cat([beam.unit[doubtful], detail._scan(2 * STARTS, 1.25).unit], 1)
        both = Beam(self.grid, unit, torch.zeros_like(unit[..., 0]))
        scores = both.scored(detail._level()).scores
        scores += both.scored(self._level(), rows=doubtful).scores / 2
        return beam.replacing(doubtful, Beam(self.grid, unit, scores / 1.5).best(FINALISTS))

    def _scan(self, starts: int, fineness: float = 1.0) -> Beam:
        scan = Scan.plan(self.geometry, self.grid, self.pairs, fineness)
        return self.descend(Beam.of(self.grid, scan.best(self.pairs, starts)), scan.side)

    def descend(self, beam: Beam, coarsest: float) -> Beam:
        for depth, side in enumerate(sides(coarsest, min(self._finest, _CONTEST_SIDE))):
            beam = beam.refined(self._level(side), self.free, 6 if depth else 4).best(FINALISTS)
        return beam

    def polish(self, beam: Beam) -> Beam:
        """Refine the winner of large images, on detail if they are scenes with their own light."""
        if self._finest <= _CONTEST_SIDE:
            return beam
        everything = torch.arange(len(beam.unit), device=beam.unit.device)
        fine = (
            self if self.pairs.on_paper else attrs.evolve(self, pairs=self.pairs.detail(everything))
        )
        for side in list(sides(_CONTEST_SIDE, self._finest))[1:]:
            beam = beam.refined(fine._level(side), self.free, 6, rivals=False)
        return beam
