"""How sure a pose is, in pixels, and the simplest pose that the images leave possible."""

import attrs
import torch
from torch import Tensor

from mechkit.alignment.problem import Problem
from mechkit.alignment.solver import nudged
from mechkit.imaging import TINY, mean_side
from mechkit.mechanisms.matrix import invert
from mechkit.mechanisms.motion import determinant, local_maps
from mechkit.mechanisms.points import lattice, sample, within

_SIGNIFICANT = 9.0  # chi-squared: three standard errors
_UNSEEN = 0.03  # px: no resampling is truer than this


@attrs.frozen
class Overlap:
    """A lattice on the targets, and where poses (B, P) take it."""

    problem: Problem
    points: Tensor
    """(1, 2, N)"""
    landed: Tensor
    """(B, 2, N)"""
    weight: Tensor
    """(B, N): sums to 1 over the points that both images show."""
    zoom: Tensor
    """(B, N): from the source's pixels to the target's."""
    share: Tensor
    """(B,): of the target."""

    @classmethod
    def of(cls, problem: Problem, unit: Tensor) -> "Overlap":
        motion, grey = problem.motion, problem.grey
        count = min(48, max(8, round(mean_side(motion.target) / 5)))
        points = lattice((count, count), motion.target, unit)
        landed, maps = local_maps(motion.to_source(problem.grid.space.from_unit(unit)), points)
        zoom = determinant(maps).abs().rsqrt()
        seen = (within(landed, motion.source) & zoom.isfinite()).to(unit.dtype)
        for images, spots in ((grey.sources, landed), (grey.targets, points)):
            if images.mask is not None:
                seen = seen * sample(images.mask, spots, images.frame, "border")[:, 0]
        weight = seen / seen.sum(1, keepdim=True).clamp(min=1)
        return cls(problem, points, landed, weight, zoom.nan_to_num(0, 0, 0), seen.mean(1))

    def moves(self, others: Tensor) -> Tensor:
        """How far (B, K, 2, N) other poses (B, K, P) move each point, in the target's pixels."""
        params = self.problem.grid.space.from_unit(others.flatten(0, 1))
        landed = torch.unflatten(
            self.problem.motion.to_source(params)(self.points), 0, others.shape[:2]
        )
        return (landed - self.landed[:, None]) * self.zoom[:, None, None]

    def distances(self, others: Tensor) -> Tensor:
        """The mean of that (B, K)."""
        moves = self.moves(others).square().sum(2).sqrt()
        return (moves.nan_to_num(max(self.problem.motion.target)) * self.weight[:, None]).sum(2)

    def metric(self, unit: Tensor) -> Tensor:
        """(B, P, P): takes a small change of the poses to its mean squared movement."""
        units, nudge = nudged(unit)
        slopes = self.moves(units[:, 1:]).nan_to_num(0, 0, 0) * self.weight[:, None, None].sqrt()
        slopes = slopes.flatten(2) / nudge
        return slopes @ slopes.mT


@attrs.frozen
class Posterior:
    """A Gaussian (Laplace's approximation) over poses (B, P)."""

    unit: Tensor
    covariance: Tensor
    metric: Tensor
    is_dropped: Tensor
    """(B, P): fixed at the identity."""

    @classmethod
    def of(cls, unit: Tensor, precision: Tensor, metric: Tensor, free: Tensor) -> "Posterior":
        both = free[:, None] & free
        prior = torch.eye(len(free), device=unit.device)  # a pose lies within about its range
        covariance = invert((precision.nan_to_num(0, 0, 0) * both + prior).double()).float() * both
        return cls(unit, covariance, metric, torch.zeros_like(unit, dtype=torch.bool))

    @property
    def spread(self) -> Tensor:
        """The standard error (B,) of a point, in pixels."""
        return (self.covariance * self.metric).sum((1, 2)).clamp(min=0).sqrt()

    def loosest(self, pixels: float) -> Tensor:
        """The poses (B, P), moved by this many pixels in the way that the images resist least."""
        power = self.covariance @ self.metric
        for _ in range(3):
            power = power / (power.abs().amax((1, 2), keepdim=True) + TINY**2)
            power = power @ power
        way = power.take_along_dim(power.square().sum(1, keepdim=True).argmax(2, keepdim=True), 2)
        length = (way.mT @ self.metric @ way).clamp(min=TINY).sqrt()
        return self.unit + (pixels * way / length)[..., 0].clamp(-0.3, 0.3)

    def simplified(self, identity: Tensor, columns: Tensor, count: int, most: float) -> "Posterior":
        """Backward elimination among `count` `columns` (P,), each moving points by under `most`."""
        unit, covariance, is_dropped = self.unit, self.covariance, self.is_dropped
        for _ in range(count):
            gap, variance = unit - identity, covariance.diagonal(dim1=1, dim2=2) + TINY**2
            # Fixing one parameter moves the others as they covary with it.
            ways = covariance / variance[:, None]
            moved = gap.abs() * (ways * (self.metric @ ways)).sum(1).clamp(min=0).sqrt()
            doubt = (gap.square() / variance / _SIGNIFICANT).maximum(moved / most)
            doubt = doubt.minimum(moved / _UNSEEN).where(columns & ~is_dropped, 2.0)
            least, column = doubt.min(1, keepdim=True)
            chosen = torch.zeros_like(is_dropped).scatter(1, column, least < 1)
            way = (ways * chosen[:, None]).sum(2)
            unit = unit - way * (gap * chosen).sum(1, keepdim=True)
            covariance = covariance - way[:, :, None] * (covariance * chosen[:, :, None]).sum(
                1, True
            )
            is_dropped = is_dropped | chosen
        return Posterior(unit, covariance, self.metric, is_dropped)
