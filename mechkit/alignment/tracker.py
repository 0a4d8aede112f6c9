"""Track one large pair: resample the source by the pose, measure what is left, and fit again."""

import math
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.alignment.canvas import Canvas, is_lone
from mechkit.alignment.grid import Grid
from mechkit.alignment.matches import Matches, MatchFit, Scatter
from mechkit.alignment.matching import SIDE, Consensus
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import Problem
from mechkit.alignment.ransac import INLIER
from mechkit.alignment.tracking import Tracks, track_cells, track_patches
from mechkit.imaging import TINY
from mechkit.interfaces import LocalFeatures
from mechkit.mechanisms.motion import Motion
from mechkit.mechanisms.points import PointMap

_FINEST = 4 * SIDE
_STARTS = 256
_BY_CHANCE = 0.15  # a share of the cells


class Tracked(NamedTuple):
    """A pose (1, P), the last measurement of it, and how far (N,) each match agrees."""

    unit: Tensor
    tracks: Tracks
    agreement: Tensor
    moved: float
    """How far the last fit moved the matches, in tolerances."""

    @property
    def share(self) -> Tensor:
        """Of the cells that show anything, those that agree."""
        return (self.agreement * self.tracks.texture).sum() / (self.tracks.texture.sum() + 1)

    @property
    def support(self) -> Tensor:
        """The weight of the agreeing cells: what candidates of any proposer are ranked by."""
        tracks = self.tracks
        votes = self.agreement * tracks.texture * tracks.prominence.clamp(min=0)
        return votes.mean() * math.sqrt(tracks.extent)


class Tracking(NamedTuple):
    unit: Tensor
    coarse: Tracked
    fine: Tracked
    patches: Tracked
    misfit: Tensor
    precision: Tensor


@attrs.frozen
class Tracker:
    motion: Motion
    grid: Grid
    pairs: MapPairs
    features: LocalFeatures
    free: Tensor

    @classmethod
    def of(cls, problem: Problem, pair: MapPairs) -> "Tracker":
        """One small thing on a plain ground says nothing of how the whole frame is distorted."""
        grid = problem.grid
        held = grid.free(grid.distorting if problem.geometry else (), pair.device) & is_lone(
            pair.targets
        )
        return cls(problem.motion, grid, pair, problem.features, problem.moving & ~held)

    def _to_source(self, unit: Tensor) -> PointMap:
        return self.motion.to_source(self.grid.space.from_unit(unit))

    def fitted(self, found: Consensus) -> Tensor:
        """The pose (1, P) that best explains some matches, from the nearest of a coarse grid."""
        grid, count = self.grid, len(found.inliers)
        plain = torch.eye(2, device=self.free.device)[..., None].expand(-1, -1, count)
        inliers = found.inliers.to(plain.dtype)
        matches = Matches(
            found.target[None],
            found.source[None],
            plain,
            plain * (found.target_cell / found.source_cell),
            inliers,
            torch.full_like(inliers, found.target_cell),
        )
        starts = grid.starts(_STARTS).to(self.free.device)
        few = matches.select(found.inliers.nonzero()[:, 0][::3])
        misses = few.misses(self._to_source(starts)(few.points))
        if grid.shifts:
            misses = misses - misses.median(2, keepdim=True).values
        unit = starts[misses.abs().clamp(max=1e4).mean((1, 2)).argmin(), None]
        lenient = matches._replace(tolerance=1e4 * matches.tolerance)
        unit = MatchFit(self.motion, grid, lenient, coarseness=1e4)(unit, self.free, 8)
        # Matches that an affine map missed may join in, now that the mechanism can bend further.
        return MatchFit(self.motion, grid, matches._replace(weight=0.5 + inliers / 2), 2.0)(
            unit, self.free, 1
        )

    def explains(self, unit: Tensor, found: Consensus) -> bool:
        """Whether most of these matches agree with a pose (1, P)."""
        misses = (self._to_source(unit)(found.target[None])[0] - found.source).norm(dim=0)
        return bool(
            ((misses < INLIER * found.source_cell) & found.inliers).sum() > found.inliers.sum() / 2
        )

    def track(self, unit: Tensor, side: float, radius: int | None) -> Tracked | None:
        """One round, on cells within `radius` or else on patches."""
        canvas = Canvas.of(self.pairs, self._to_source(unit), side)
        if canvas is None:
            return None
        tracks = track_cells(canvas, self.features, radius) if radius else track_patches(canvas)
        matches = tracks.matches
        before = matches.misses(canvas.to_source(matches.points))[0]
        unit = MatchFit(self.motion, self.grid, matches, 1.5 * (radius or 1))(unit, self.free, 2)
        after = matches.misses(self._to_source(unit)(matches.points))[0]
        agreement = matches.agreement(after) * (matches.weight > 0)
        gaps = ((after - before).norm(dim=0) / matches.tolerance).clamp(max=10)
        moved = (gaps * tracks.texture).sum() / (tracks.texture.sum() + TINY)
        return Tracked(unit, tracks, agreement, float(moved))

    def settled(
        self,
        state: Tracked,
        side: float = SIDE,
        radius: int | None = 3,
        rounds: int = 6,
        limit: float = 0.5,
    ) -> Tracked:
        """Until the pose comes to rest, a round loses support, or only chance agrees."""
        support = 0.0
        for _ in range(rounds):
            if state.moved < limit:
                break
            state = self.track(state.unit, side, radius) or state._replace(moved=0)
            if support > (support := float(state.support)) or state.share < _BY_CHANCE:
                break
        return state

    def coarse(self, unit: Tensor) -> Tracked | None:
        return self.track(unit, SIDE, 3)

    def _scatter(self, state: Tracked, bias: float) -> Scatter:
        return MatchFit(self.motion, self.grid, state.tracks.matches).scatter(state.unit, bias)

    def finish(self, coarse: Tracked) -> Tracking:
        """Up the pyramid on features, then on pixels as far as they agree."""
        fine = self.settled(coarse._replace(moved=1), 2 * SIDE, 2, 3, 0.5)
        patches = self.settled(fine._replace(moved=1), _FINEST, None, 3, 0.2)
        cells, pixels = self._scatter(fine, 0.1), self._scatter(patches, 0.04)
        # Each kind of match counts by its own scatter. Patches see only where the pose is close.
        reach = (1 + (cells.misfit / patches.tracks.matches.tolerance).square()).reciprocal()
        pixels = pixels._replace(
            inliers=pixels.inliers._replace(weight=pixels.inliers.weight * reach)
        )
        fit = MatchFit(self.motion, self.grid, cells.inliers.join(pixels.inliers))
        unit = fit(patches.unit, self.free, 1)
        # A misfit that is well within the patches' reach is measured better by them.
        misfit = cells.misfit.where(reach.mean() < 0.8, pixels.misfit)
        return Tracking(unit, coarse, fine, patches, misfit, cells.precision + pixels.precision)
