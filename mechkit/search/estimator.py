"""Estimation for any mechanism: a global search, then refinement from coarse to fine."""

import attrs
import torch
from torch import Tensor

from mechkit.imaging import Pyramid, mean_side, resize, scaled_shape, shape_of
from mechkit.interfaces import Candidates, Embedding
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import Geometry, geometry_of
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.search.align import CLOSE, FINALISTS, STARTS, Aligner, sides
from mechkit.search.beam import Beam
from mechkit.search.grid import Grid
from mechkit.search.levels import GreyPairs, Level, RenderedLevel
from mechkit.search.pairs import Greys, same_channels
from mechkit.search.probes import alters_tone

_MAX_BANK = 2048
_FINEST_RENDERED = 128
_EMBEDDING_WEIGHT = 0.5
_EXACT = 0.02  # a misfit


class SearchEstimator:
    """An `Estimator` that needs only the mechanism.

    An `embedding` of `size` px images, if there is one, helps to choose between close rivals.
    With `retry`, scenes that fit poorly get a slower search that ignores their lighting.
    """

    def __init__(
        self,
        mechanism: Mechanism,
        embedding: Embedding | None = None,
        size: int = DECLARED_SIDE,
        retry: bool = True,
    ) -> None:
        self._mechanism, self._embedding, self._size = mechanism, embedding, size
        self._geometry, self._retry = geometry_of(mechanism), retry

    @torch.no_grad()
    def __call__(
        self, sources: Tensor, targets: Tensor, starts: Tensor | None = None
    ) -> Candidates:
        """With `starts` (B, K, P), refine those poses and skip the global search."""
        grid = Grid.of(self._mechanism).fitted(shape_of(sources), shape_of(targets))
        sources, targets = same_channels(sources, targets)
        beam = None if starts is None else Beam.of(grid, starts)
        unsolved = list(grid.space.names)
        if self._geometry:
            beam = self._align(self._geometry, grid, sources, targets, beam)
            unsolved = list(grid.still)
        if beam is None or unsolved:
            beam = self._fit(grid, Pyramid(sources), Pyramid(targets), beam, unsolved)
        # A repeat of the winner only fills a place, so it takes the lowest score so far.
        return Candidates(beam.params, beam.scores.cummin(1).values)

    def _align(
        self, geometry: Geometry, grid: Grid, sources: Tensor, targets: Tensor, starts: Beam | None
    ) -> Beam:
        """Find the parameters that the matrix depends on."""
        free, greys = grid.free(grid.moving, targets.device), Greys(sources, targets)

        def solve(rows: Tensor, pairs: GreyPairs) -> tuple[Aligner, Beam]:
            aligner = Aligner(geometry, grid, pairs, free)
            if starts is None:
                beam = self._reranked(aligner.search(self._retry), sources, targets, rows)
                return aligner, aligner.polish(beam.best(FINALISTS))
            return aligner, aligner.polish(aligner.descend(starts.select(rows), DECLARED_SIDE))

        found = Beam.of(grid, targets.new_ones(len(targets), FINALISTS, len(grid.space)))
        as_ink = targets.new_zeros(len(targets))
        for rows, pairs in greys.likeliest():
            aligner, beam = solve(rows, pairs)
            found = found.replacing(rows, beam)
            if self._retry and len(doubtful := greys.is_doubtful[rows].nonzero()[:, 0]):
                as_ink[rows[doubtful]] = aligner.misfit(beam, doubtful)

        # What passed for paper may be a quiet part of a scene.
        if len(rows := (as_ink > _EXACT).nonzero()[:, 0]):
            aligner, beam = solve(rows, greys.read(rows, on_paper=False))
            as_scene = aligner.misfit(beam, torch.arange(len(rows), device=rows.device))
            is_better = as_scene < (as_ink[rows] / 2).clamp(max=CLOSE)
            found = found.replacing(rows[is_better], beam.select(is_better))
        return found

    def _fit(
        self, grid: Grid, sources: Pyramid, targets: Pyramid, starts: Beam | None, names: list[str]
    ) -> Beam:
        """Find the named parameters through the mechanism's own `apply`."""
        device, full = targets.images.device, mean_side(targets.frame)
        free_tone = not alters_tone(self._mechanism)

        def level(side: float) -> Level:
            return RenderedLevel(self._mechanism, grid.space, sources, targets, side, free_tone)

        bank = grid.poses(names, _MAX_BANK).to(device)
        if starts is None:
            beam = Beam.of(grid, bank.expand(len(targets.images), -1, -1))
            beam = beam.scored(level(20)).best(STARTS, apart=1.4)
        elif self._geometry:
            mixed = bank.where(grid.free(names, device), starts.params[:, :, None])
            beam = Beam.of(grid, mixed.flatten(1, 2)).scored(level(20)).best(FINALISTS, apart=1.4)
        else:
            beam = starts
        # A reduced image could only coarsen a matrix that was found at full size.
        free = grid.free(grid.space.names if full <= _FINEST_RENDERED else names, device)
        for depth, side in enumerate(sides(DECLARED_SIDE, min(full, _FINEST_RENDERED))):
            beam = beam.refined(level(side), free, 8, rivals=depth < 2)
            if depth == 0 and starts is None:
                rows = torch.arange(len(beam.unit), device=device)
                beam = self._reranked(beam.best(STARTS), sources.images, targets.images, rows)
            beam = beam.best(FINALISTS)
        # Two parameters that nearly cancel are slow to settle.
        return beam.refined(level(side), free, 24, rivals=False) if len(names) > 1 else beam

    def _reranked(self, beam: Beam, sources: Tensor, targets: Tensor, rows: Tensor) -> Beam:
        """Where pixels leave a close contest, add how alike the embedding finds each rival."""
        close = beam.contenders() & (beam.scores >= 0.8 * beam.scores[:, :1])
        close &= close.sum(1, keepdim=True) > 1
        if self._embedding is None or not close.any():
            return beam
        factor = min(1, self._size / min(shape_of(targets)))
        rows = rows[close.nonzero()[:, 0]]
        sources, targets = (
            resize(images, scaled_shape(shape_of(images), factor))[rows]
            for images in (sources, targets)
        )
        params = beam.grid.space.rescale(beam.params[close], factor)
        rebuilt = self._mechanism.render(sources, params, shape_of(targets))
        covered = self._mechanism.coverage(sources, params, shape_of(targets))
        both = torch.cat([rebuilt * covered, targets * covered])
        first, second = self._embedding(resize(both, (self._size, self._size))).chunk(2)
        scores = beam.scores.clone()
        scores[close] += _EMBEDDING_WEIGHT * (first * second).sum(1).clamp(0, 0.999).atanh()
        return attrs.evolve(beam, scores=scores)
