"""Find a matrix mechanism's parameters: scan, refine, and take the winner up to full size."""

import functools
import math
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from mechkit.imaging import TINY, mean_side, shape_of
from mechkit.mechanisms.compose import Geometry
from mechkit.mechanisms.matrix import affine_matrix
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.search.beam import Beam
from mechkit.search.grid import Grid
from mechkit.search.levels import GreyPairs, Level, WarpedLevel
from mechkit.search.pairs import Grain, denoised
from mechkit.search.refine import in_pieces, match_matrices
from mechkit.search.residual import residual
from mechkit.search.scan import Scan

STARTS = 8
FINALISTS = 3
_CONTEST_SIDE = 120  # rivals are followed up to this size, and only the winner beyond it
_CONVINCING = 2.3
CLOSE, _FAR = 0.1, 0.3  # misfits
_GRAINY = 0.3
_FAINT_AGREEMENT, _FAINT_GAIN = 0.7, 0.12  # scores
_RESHIFT_SIDE = 300


def sides(coarsest: float, finest: float) -> Iterator[float]:
    """Sides from coarsest to finest, in equal ratios of at most 2.5."""
    count = math.ceil(math.log(finest / coarsest, 2.5) - 0.01) if finest > coarsest else 0
    for step in range(count):
        yield coarsest * (finest / coarsest) ** (step / count)
    yield finest


def _best_shift(level: Level, rows: Tensor, unit: Tensor) -> Tensor:
    """By phase correlation: how far (M, 2) down and right each target lies, as shares of it."""
    values, target, weight, *_ = level.predict(rows, unit)
    shape = level.shape[1:]
    # Without a window, a pattern would also match itself across the frame's edges.
    down, across = (torch.hann_window(side, device=rows.device).sqrt() for side in shape)
    ours, theirs = (
        torch.fft.rfft2(x.view(-1, *shape) * down[:, None] * across)
        for x in (values * weight, target)
    )
    cross = theirs * ours.conj()
    peaks = torch.fft.irfft2(cross / (cross.abs() + TINY) ** 0.7, shape).flatten(1).argmax(1)
    shares = torch.stack([peaks // shape[1] / shape[0], peaks % shape[1] / shape[1]], 1)
    return shares - shares.round()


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
        """The finalists of a global search. With `retry`, hard pairs get more work."""
        grain = Grain.of(self.pairs)
        smoothed = attrs.evolve(self, pairs=denoised(self.pairs, grain))
        beam = smoothed._search(retry)
        if retry and len(rows := (grain.target > _GRAINY).nonzero()[:, 0]):
            beam = beam.replacing(rows, smoothed._settled(beam, rows))
            # Against a clean source, smoothing only loses detail once the pose is near.
            if len(rows := rows[grain.source[rows] < 0.7 * grain.target[rows]]):
                beam = beam.replacing(rows, self._settled(beam, rows))
        if retry and len(rows := grain.is_sparse.nonzero()[:, 0]):
            beam = self._with_faint_detail(beam, rows)
        return beam

    def _with_faint_detail(self, beam: Beam, rows: Tensor) -> Beam:
        """A lone edge lets a pose slide along it, unless the texture beside it counts as much."""
        faint = self._on_detail(rows, faintest=1e-3)
        held = Beam.unscored(self.grid, beam.unit[rows])
        refined = faint.descend(held, DECLARED_SIDE)
        level = faint._level()
        found = faint._rescanned(refined.unit).scored(level).best(FINALISTS)
        before, after = held.scored(level).scores[:, 0], found.scores[:, 0]
        is_better = after > (before + _FAINT_GAIN).clamp(min=_FAINT_AGREEMENT)
        return beam.replacing(rows[is_better], found.select(is_better))

    def _settled(self, beam: Beam, rows: Tensor) -> Beam:
        """Some rows, refined for as long as faint images need."""
        level = attrs.evolve(self, pairs=self.pairs.select(rows))._level()
        return beam.select(rows).refined(level, self.free, 10).best(FINALISTS)

    def _search(self, retry: bool) -> Beam:
        beam = self._scan(STARTS)
        if retry and not self.pairs.on_paper and len(rows := self._unexplained(beam, CLOSE)):
            detail = self._on_detail(rows)
            both = detail._rescanned(beam.unit[rows])
            scores = both.scored(detail._level()).scores
            scores += both.scored(self._level(), rows=rows).scores / 2
            beam = beam.replacing(rows, Beam(self.grid, both.unit, scores / 1.5).best(FINALISTS))
        can_reshift = self._finest >= _CONTEST_SIDE and self.geometry.shifts(self.grid.space)
        if retry and can_reshift and len(rows := self._unexplained(beam, _FAR)):
            beam = beam.replacing(rows, self._on_detail(rows)._reshifted(beam.unit[rows]))
        return beam

    def _rescanned(self, found: Tensor) -> Beam:
        """Poses (B, K, P), joined by the finalists of a finer scan from more starts."""
        return Beam.unscored(self.grid, torch.cat([found, self._scan(2 * STARTS, 1.25).unit], 1))

    def _unexplained(self, beam: Beam, limit: float) -> Tensor:
        """The rows whose winner fits poorly, and not for noise alone."""
        rows = (beam.scores[:, 0] < _CONVINCING).nonzero()[:, 0]
        return rows[self.misfit(beam, rows) > limit] if len(rows) else rows

    def misfit(self, beam: Beam, rows: Tensor) -> Tensor:
        """Of the winners in these rows."""
        return residual(self._level(), rows, beam.unit[rows, 0]).misfit

    def _on_detail(self, rows: Tensor, faintest: float = 0.3) -> "Aligner":
        return attrs.evolve(self, pairs=self.pairs.detail(rows, faintest))

    def _reshifted(self, found: Tensor) -> Beam:
        """The best of poses (B, K, P) and their half turns, each at its best shift in fine detail.

        On lines of text or a brick wall, the coarse scan is often a line off, or upside down.
        """
        space, geometry = self.grid.space, self.geometry
        level = WarpedLevel(geometry, space, self.pairs, _RESHIFT_SIDE, every_pixel=True)
        half_turn = found.new_tensor([(p.period or 0) / 2 for p in space]) * self.free
        turned = space.to_unit(space.wrap(space.from_unit(found[:, :1]) + half_turn))
        unit = torch.cat([found, turned, self._still()], 1)
        rows = torch.arange(len(unit), device=unit.device).repeat_interleave(unit.shape[1])
        shift = in_pieces(level, functools.partial(_best_shift, level), rows, unit.flatten(0, 1))
        dy, dx = (shift * shift.new_tensor(self.pairs.targets.frame)).unbind(1)
        wanted = affine_matrix(dx=dx, dy=dy) @ geometry.matrix(space.from_unit(unit.flatten(0, 1)))
        is_shift = self.grid.free(geometry.shifts(space), unit.device)
        moved = match_matrices(geometry, space, unit.flatten(0, 1), wanted, is_shift)
        unit = torch.cat([found, moved.view_as(unit)], 1)
        beam = Beam.unscored(self.grid, unit).scored(level)
        return beam.best(FINALISTS, apart=0.05).refined(level, self.free, 3).best(FINALISTS)

    def _still(self) -> Tensor:
        """For each pair, the pose (B, 1, P) in range that is nearest to changing nothing."""
        space = self.grid.space
        ratio = min(self.pairs.targets.frame) / min(self.pairs.sources.frame)
        unit = space.to_unit(space.rescale(space.identity(self.free.device), 1.0, ratio))
        return unit.clamp(0, 1).where(self.free, 0.5).expand(len(self.pairs.targets.images), 1, -1)

    def _scan(self, starts: int, fineness: float = 1.0) -> Beam:
        scan = Scan.plan(self.geometry, self.grid, self.pairs, fineness)
        # Small moves are the commonest, and fine patterns hide them from the scan.
        still = self.grid.space.from_unit(self._still())
        found = torch.cat([still, scan.best(self.pairs, starts - 1)], 1)
        return self.descend(Beam.of(self.grid, found), scan.side)

    def descend(self, beam: Beam, coarsest: float) -> Beam:
        finest = min(self._finest, _CONTEST_SIDE)
        for side in sides(coarsest, finest):
            iterations = 6 if side == finest > coarsest else 4
            beam = beam.refined(self._level(side), self.free, iterations).best(FINALISTS)
        return beam

    def polish(self, beam: Beam) -> Beam:
        """Refine the winner of large images, on detail if they are scenes with their own light."""
        if self._finest <= _CONTEST_SIDE:
            return beam
        everything = torch.arange(len(beam.unit), device=beam.unit.device)
        fine = self if self.pairs.on_paper else self._on_detail(everything)
        for side in list(sides(_CONTEST_SIDE, self._finest))[1:]:
            beam = beam.refined(fine._level(side), self.free, 6, rivals=False)
        return beam
