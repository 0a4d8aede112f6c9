"""The global search of a matrix mechanism: every pose on a grid, against every shift."""

import functools
import math
from collections.abc import Callable

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.grid import NEAR, Grid
from mechkit.alignment.levels import inside
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.solver import match_matrices
from mechkit.batching import chunk_size, constant
from mechkit.imaging import TINY, Shape, mean_side, pixel_centres, shape_of
from mechkit.mechanisms.compose import Geometry
from mechkit.mechanisms.matrix import locate, magnification, to_grid
from mechkit.mechanisms.probes import sobol

_MAX_POSES = 2048
_AFFORDABLE = 512  # poses; past that, distortions are left to the refinement
_MIN_OVERLAP = 0.25
_VALUES_AT_ONCE = 2**20


def significance(correlation: Tensor, overlap: Tensor) -> Tensor:
    """A rank for matches over different areas: a small patch correlates well by chance."""
    return correlation.clamp(-0.999, 0.999).atanh() * overlap.clamp(min=0) ** 0.25


@attrs.frozen
class Scan:
    """Everything about the search that depends only on the shapes of the images."""

    geometry: Geometry
    grid: Grid
    side: float
    """The mean side that the targets are reduced to."""
    poses: Tensor
    """(A, P)"""
    is_shift: Tensor
    """(P,)"""
    reach: list[float]
    """How far the shifts can move a pose along x and y."""
    fixed: frozenset[str]
    """The parameters that are not searched."""

    @staticmethod
    @functools.lru_cache(maxsize=32)
    @torch.inference_mode(False)
    def plan(
        geometry: Geometry,
        grid: Grid,
        source: Shape,
        target: Shape,
        fineness: float,
        device: torch.device,
    ) -> "Scan":
        """For the poses near to laying one frame on the other."""
        zoom, cpu = min(target) / min(source), torch.device("cpu")
        grid = grid.near(grid.still_pose(cpu, zoom), NEAR)
        is_dear = math.prod(grid.counts(set(grid.moving) - grid.shifts)) > _AFFORDABLE
        fixed = grid.distorting if is_dear else frozenset()
        grid = grid.near(grid.still_pose(cpu, zoom), 0, fixed)
        space = grid.space
        shifts = geometry.shifts(space)
        turned = set(grid.moving) - set(shifts)
        # The ends of a long image move further for the same step.
        poses = grid.poses(
            turned, _MAX_POSES, fineness * math.sqrt(min(max(target) / min(target), 4))
        )
        is_shift = grid.free(shifts, poses.device)
        corners = space.from_unit(sobol(64, len(space)).round())
        moved = geometry.matrix(corners.where(is_shift, poses[:, None][:: len(poses) // 8 + 1]))
        still = geometry.matrix(poses[:: len(poses) // 8 + 1])[:, None]
        reach = (moved - still)[..., :2, 2].abs().amax((0, 1)).tolist()
        # Even at its smallest, the source should keep about ten pixels a side.
        footprint = float(magnification(geometry.matrix(poses)).min()) * mean_side(source)
        side = fineness * min(max(16, 10 * mean_side(target) / footprint), 48)
        return Scan(geometry, grid, side, poses.to(device), is_shift.to(device), reach, fixed)

    def best(self, pairs: MapPairs, count: int) -> Tensor:
        """The best distinct poses (B, count, P) of each pair."""
        frame = pairs.targets.frame
        factor = min(1, self.side / mean_side(frame))
        targets = pairs.targets.at(factor)
        shape = shape_of(targets)
        pitch = frame[1] / shape[1], frame[0] / shape[0]
        across, down = (round(own / step) for own, step in zip(self.reach, pitch, strict=True))
        across, down = min(across, shape[1] - 1), min(down, shape[0] - 1)
        window = 2 * down + 1, 2 * across + 1
        shifts = pixel_centres(window, window, targets.device)[:2].T * constant(
            pitch, targets.device
        )

        def shifted(images: Tensor) -> Tensor:
            padded = functional.pad(images[:, 0], (across, across, down, down))
            return padded.unfold(1, shape[0], 1).unfold(2, shape[1], 1).flatten(3).flatten(1, 2).mT

        matrices = self.geometry.matrix(self.poses)
        points = pixel_centres(shape, frame, targets.device)
        spots, _ = locate(to_grid(matrices, pairs.sources.frame), points)

        def coverage(own: float, rows: Tensor | slice) -> tuple[Tensor]:
            return (inside(spots[rows], shape_of(pairs.sources.at(own))),)

        [covered] = pairs.at_source_levels(factor, matrices, coverage)
        valid, in_frame = pairs.targets.valid(factor), shifted(torch.ones_like(targets[:1]))[0]

        def posed(level: Callable[[float], Tensor | None], part: slice) -> Tensor:
            def read(own: float, rows: Tensor | slice) -> tuple[Tensor]:
                images = level(own)
                assert images is not None
                channels = images[part].transpose(0, 1)  # the batch shares one grid
                views = functional.grid_sample(channels, spots[None, rows].mT, align_corners=False)
                return (views[0].transpose(0, 1),)

            return pairs.at_source_levels(factor, matrices, read)[0].transpose(0, 1).contiguous()

        values = points.shape[1] * (len(matrices) + len(shifts)) + len(matrices) * len(shifts)
        chunk = chunk_size(_VALUES_AT_ONCE, values, targets.device)
        tops = []
        for start in range(0, len(targets), chunk):
            part = slice(start, start + chunk)
            views = posed(pairs.sources.at, part)
            if pairs.unbounded:
                scores = _cosines(views, targets[part], shifted(targets[part]))
            else:
                ours = (
                    covered
                    if pairs.sources.mask is None
                    else covered * posed(pairs.sources.valid, part)
                )
                theirs = in_frame if valid is None else shifted(valid[part])
                scores = _masked_correlations(views, ours, shifted(targets[part]), theirs)
            tops.append(scores.flatten(1).topk(min(12 * count, scores[0].numel())))

        scores, index = (torch.cat(column) for column in zip(*tops, strict=True))
        params = self._with_shifts(matrices, index // len(shifts), shifts[index % len(shifts)])
        chosen = self.grid.distinct_best(params, scores, count, apart=1.4)
        return params.take_along_dim(chosen[..., None], 1)

    def _with_shifts(self, matrices: Tensor, pose: Tensor, shift: Tensor) -> Tensor:
        """Parameters for each pose, moved by a shift. They are linear in it."""
        space = self.grid.space
        unit = space.to_unit(self.poses)
        rates = []
        for axis in (0, 1):
            wanted = matrices.clone()
            wanted[:, axis] += matrices[:, 2]
            moved = match_matrices(self.geometry, space, unit, wanted, self.is_shift)
            rates.append(moved - unit)
        return space.from_unit(
            unit[pose] + (shift[..., None] * torch.stack(rates, 1)[pose]).sum(-2)
        )


def _cosines(views: Tensor, targets: Tensor, shifted: Tensor) -> Tensor:
    """Unbounded views (B, A, N) against shifted targets (B, N, S)."""
    lengths = views.norm(dim=2, keepdim=True) * targets.flatten(1).norm(dim=1)[:, None, None]
    return torch.div(views @ shifted, lengths + TINY)


def _masked_correlations(
    views: Tensor, covered: Tensor, shifted: Tensor, in_frame: Tensor
) -> Tensor:
    """The same for whole scenes, each pose and shift judged only where both images have pixels."""
    overlap, shifted = covered @ in_frame, shifted if in_frame.ndim == 2 else shifted * in_frame
    area = overlap.clamp(min=1)
    masked = views * covered
    view_sum, target_sum = masked @ in_frame, covered @ shifted
    view_mean, target_mean = view_sum / area, target_sum / area
    view_energy = ((masked * views) @ in_frame).addcmul_(view_sum, view_mean, value=-1)
    target_energy = (covered @ shifted.square()).addcmul_(target_sum, target_mean, value=-1)
    product = (masked @ shifted).addcmul_(view_sum, target_mean, value=-1)
    floor = 1e-3 * area  # the images have unit variance; a flat patch matches nothing
    scores = product.mul_(view_energy.add_(floor).mul_(target_energy.add_(floor)).rsqrt_())
    enough = overlap >= _MIN_OVERLAP * covered.sum(-1, keepdim=True).clamp(min=16)
    return significance(scores, overlap / in_frame.shape[-2]).masked_fill_(~enough, -1e3)
