"""The verifier for things in clutter: slide each reference's local features over the query's."""

import math

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import (
    Evidence,
    Gallery,
    Grid,
    MechkitError,
    References,
    SearchEstimator,
    Tools,
    Verifier,
    affine_matrix,
    channels_last,
    geometry_of,
    hookimpl,
    mixed_precision,
    resize,
    shape_of,
)
from mechkit.extend import CELL, cell_features, cell_weights, chunk_size, warp_smoothly

_CANVAS = 96
_TEMPLATE = 48
_DEPTH = 32
_DENSITY = 0.8  # of the grid: local features bear more than pixels do
_MOST_POSES = 256
_MOST_REACH = 12  # cells
_COST_OF_A_STEP = 0.002
_SCORES_AT_ONCE = 2**22


@attrs.frozen
class _CorrelationGallery:
    references: References
    tools: Tools
    axes: Tensor
    """(d, D, 1, 1): the principal axes of the references' features, which the rest are cut to."""
    templates: Tensor
    """(N, d, h, w), weighted so that their product with a map is a correlation."""
    kept: Tensor

    def keeping(self, kept: Tensor) -> Gallery:
        return attrs.evolve(self, kept=kept)

    def verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        mechanism, shape = self.tools.mechanism, shape_of(queries)
        geometry, grid = geometry_of(mechanism), Grid.of(mechanism).fitted(shape, shape)
        assert geometry
        shifts = geometry.shifts(grid.space)
        posed = [name for name in grid.moving if name not in shifts]
        poses = grid.poses(posed, _MOST_POSES, _DENSITY)
        matrices = geometry.matrix(poses) @ affine_matrix(
            poses.new_tensor(_CANVAS / _TEMPLATE), yy=_CANVAS / _TEMPLATE
        )
        costs = _COST_OF_A_STEP * grid.distance(poses, grid.space.identity(poses.device))
        # A small thing may be many of its own cells from the middle.
        reach = max([(p.high - p.low) / 2 for p in grid.space if p.name in shifts], default=0)
        cells = reach / CELL / matrices[:, :2, :2].det().abs().sqrt()
        margins = cells.round().clamp(min=bool(shifts), max=_MOST_REACH).int()

        found, grey = [], queries.mean(1, keepdim=True)
        for margin in margins.unique().tolist():
            own = (x[margins == margin].to(queries.device) for x in (poses, matrices, costs))
            found.append(self._slide(grey, margin, *own))
        scores, params, moves = (torch.stack(column, 2) for column in zip(*found, strict=True))
        scores, best = scores.masked_fill(~self.kept[:, None], -math.inf).max(2)
        reference, score = self._best_of_each_class(scores)
        rows = torch.arange(len(queries), device=queries.device)[:, None]
        params, moves = (x[rows, reference, best[rows, reference]] for x in (params, moves))
        if shifts:  # they are linear in their parameters
            along = torch.tensor([[float(n == own) for n in grid.space.names] for own in shifts])
            ways = (geometry.matrix(poses[:1] + along) - geometry.matrix(poses[:1]))[:, :2, 2]
            params = params + moves @ (ways.pinverse() @ along).to(params)
        if grid.still:  # features are blind to tone and focus, so pixels must measure those
            leaders = rows[:, 0], (score * hypotheses).argmax(1)
            sources, starts = self.references.images[reference[leaders]], params[leaders][:, None]
            params[leaders] = SearchEstimator(mechanism)(sources, queries, starts).params[:, 0]
        return Evidence(reference, params, score.clamp(1e-3, 1) * hypotheses)

    def _slide(
        self, queries: Tensor, margin: int, poses: Tensor, matrices: Tensor, costs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each query and reference (B, N): the best score, its pose and its shift."""
        side, span = _TEMPLATE + 2 * CELL * margin, 2 * margin + 1
        onto = torch.linalg.inv_ex(matrices).inverse

        def slide(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            repeated = part.repeat_interleave(len(poses), 0)
            views = warp_smoothly(repeated, onto.repeat(len(part), 1, 1), (side, side), "border")
            maps = cell_features(self.tools.features, views)
            with mixed_precision(maps.device):
                maps = functional.conv2d(channels_last(maps), self.axes)
                surfaces = functional.conv2d(maps, self.templates)
            peaks, places = functional.max_pool2d(surfaces, span, return_indices=True)
            scores, best = (peaks.float().view(len(part), len(poses), -1) - costs[:, None]).max(1)
            place = places.view(len(part), len(poses), -1).gather(1, best[:, None])[:, 0]
            steps = CELL * (torch.stack([place % span, place // span], 2) - margin).float()
            return scores, poses[best], (matrices[best, :2, :2] @ steps[..., None])[..., 0]

        each = len(poses) * (span**2 * len(self.kept) + 8 * side**2)
        chunk = chunk_size(_SCORES_AT_ONCE, each, queries.device)
        scores, params, moves = map(torch.cat, zip(*map(slide, queries.split(chunk)), strict=True))
        return scores, params, moves

    def _best_of_each_class(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """References (B, K) and their scores, from scores (B, N)."""
        classes = self.references.classes.expand_as(scores)
        best = scores.new_full((len(scores), self.references.class_count), -math.inf)
        best = best.scatter_reduce(1, classes, scores, "amax")
        rows = torch.arange(scores.shape[1], device=scores.device) * (
            scores == best.gather(1, classes)
        )
        return torch.zeros_like(best, dtype=torch.long).scatter_reduce(
            1, classes, rows, "amax"
        ), best


class Correlation(Verifier):
    name = "correlation"
    side = _CANVAS

    def prepare(self, references: References, tools: Tools) -> Gallery:
        if geometry_of(tools.mechanism) is None:
            raise MechkitError(
                f"{tools.mechanism.name!r} has no matrix to correlate by. Use --verifier search."
            )
        images = resize(references.images, (_TEMPLATE, _TEMPLATE))
        maps, weights = cell_features(tools.features, images), cell_weights(images)
        # Without their mean, or any flat or even part of a query would match.
        maps = maps - (maps * weights).sum((2, 3), keepdim=True)
        maps = maps * weights / (maps.square() * weights + 1e-9).sum((1, 2, 3), True).sqrt()
        cells = maps.transpose(0, 1).flatten(1)
        axes = torch.linalg.eigh(cells @ cells.T).eigenvectors[:, -_DEPTH:].T[..., None, None]
        templates = channels_last(functional.conv2d(maps, axes))
        kept = torch.ones_like(references.classes, dtype=torch.bool)
        return _CorrelationGallery(references, tools, axes, templates, kept)

    def with_ranges(self, gallery: Gallery, references: References, tools: Tools) -> Gallery:
        assert isinstance(gallery, _CorrelationGallery)
        return attrs.evolve(gallery, tools=tools)

    def suitability(self, tools: Tools, count: int, in_clutter: bool) -> float:
        return 2 if in_clutter else -1


@hookimpl
def mechkit_verifiers() -> list[Verifier]:
    return [Correlation()]
