"""Corresponding points of one pair, and the robust fit of any mechanism to them."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.alignment.grid import Grid
from mechkit.alignment.solver import nudged, refine, solve
from mechkit.imaging import TINY
from mechkit.mechanisms.motion import Motion

_PRIOR = 0.002  # what a match weighs against one squared grid step from the identity
_FIELD_DEGREE = 3
_LENIENT = 2.0  # once the outliers are known, the rest are fitted more like least squares


class Matches(NamedTuple):
    points: Tensor
    """(1, 2, N) in the target"""
    wanted: Tensor
    """(1, 2, N) in the source"""
    across: Tensor
    """(2, 2, N): keeps the part of a miss that the images can tell, as across an edge."""
    whitening: Tensor
    """(2, 2, N): takes a miss in the source to the target's pixels, and then does that."""
    weight: Tensor
    """(N,)"""
    tolerance: Tensor
    """(N,): the miss beyond which a match counts for little."""

    def misses(self, landed: Tensor) -> Tensor:
        """How far (M, 2, N) points that landed in the source are from where they should."""
        gaps = (landed - self.wanted)[:, None]
        return torch.nan_to_num((self.whitening * gaps).sum(2), 1e6, 1e6, 1e6)

    def agreement(self, misses: Tensor, leniency: float = 1.0) -> Tensor:
        """Geman-McClure weights (M, N): 1 for an exact match, and a quarter at the tolerance."""
        return (1 + misses.square().sum(-2) / (leniency * self.tolerance).square()).pow(-2)

    def select(self, columns: Tensor) -> "Matches":
        return Matches(*(field[..., columns] for field in self))

    def join(self, other: "Matches") -> "Matches":
        return Matches(*(torch.cat(fields, -1) for fields in zip(self, other, strict=True)))


class Scatter(NamedTuple):
    """How matches lie about a pose."""

    precision: Tensor
    """(P, P): the inverse covariance of the pose."""
    inliers: Matches
    """Weighted by how well they follow their neighbours, and by their inverse variance."""
    misfit: Tensor
    """The mean length, in pixels, of the smooth field of misses that the pose leaves."""


@attrs.frozen
class MatchFit:
    """The `Objective` of one pose (1, P) on its matches, by iteratively reweighted squares."""

    motion: Motion
    grid: Grid
    matches: Matches
    leniency: float = 1.0
    """The tolerance starts this many times as wide (graduated non-convexity)."""
    coarseness: float = 1.0
    reach, leeway = 6.0, 2.0

    @property
    def side(self) -> float:
        return 0.3 * self.coarseness * min(self.motion.target) / float(self.matches.tolerance.min())

    def _linearised(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The misses (2, N) and their slopes (P, 2, N)."""
        units, nudge = nudged(unit)
        to_source = self.motion.to_source(self.grid.space.from_unit(units[0]))
        misses = self.matches.misses(to_source(self.matches.points))
        is_defined = misses.abs().amax((0, 1)) < 1e5
        return misses[0].where(is_defined, 1e6), (misses[1:] - misses[0]) * is_defined / nudge[
            0, ..., None
        ]

    def step(self, rows: Tensor, unit: Tensor, free: Tensor) -> Tensor:
        misses, slopes = self._linearised(unit)
        slopes = slopes * free[0, :, None, None]
        # A weak pull to the identity holds what a thin strip of matches leaves loose.
        pull = (
            self.grid.stiffness(unit.device)
            * free[0]
            * _PRIOR
            * (self.matches.weight * (self.matches.tolerance / self.coarseness).square()).mean()
        )
        offset = self.grid.still_pose(unit.device) - unit[0]
        left = misses
        for leniency in (self.leniency, self.leniency**0.5, 1.0, 1.0):
            weight = self.matches.weight * self.matches.agreement(left, leniency)
            weighted = (slopes * weight).flatten(1)
            normal = weighted @ slopes.flatten(1).T + pull.diag()
            change = solve(normal[None], (pull * offset - weighted @ misses.flatten())[None])
            left = misses + (change @ slopes.flatten(1)).view_as(misses)
        return change.nan_to_num(0, 0, 0)

    def __call__(self, unit: Tensor, free: Tensor, iterations: int) -> Tensor:
        rows = torch.zeros(1, dtype=torch.long, device=unit.device)
        return refine(self, self.grid, rows, unit, free, iterations)

    def scatter(self, unit: Tensor, bias: float) -> Scatter:
        """A cubic field is fitted to the misses: what it explains is no independent noise.

        `bias` is the share of the tolerance by which all matches may err unseen.
        """
        matches = self.matches
        misses, slopes = self._linearised(unit)
        weight = matches.weight * matches.agreement(misses)
        information = (slopes * weight).flatten(1) @ slopes.flatten(1).T
        count = weight.sum().square() / (weight.square().sum() + TINY**2)
        noise = (weight * misses.square()).sum() / (count - len(slopes)).clamp(min=0.1)

        terms = _monomials(matches.points[0])
        basis = (matches.across.transpose(0, 1)[:, None] * terms[:, None]).flatten(0, 1)
        left = misses
        for leniency in (4.0, 2.0, 1.0):
            weighted = (basis * matches.weight * matches.agreement(left, leniency)).flatten(1)
            normal, moments = weighted @ basis.flatten(1).T, weighted @ misses.flatten()
            ridge = 1e-3 * normal.diagonal().mean() * torch.eye(len(basis), device=unit.device)
            field = solve((normal + ridge)[None], moments[None])[0]
            left = misses - (field @ basis.flatten(1)).view_as(misses)
        shared = field @ moments + (weight * (bias * matches.tolerance).square()).sum()
        variance = noise.maximum(shared / len(basis)) + TINY
        seen = (matches.weight > 0) * matches.agreement(left, 2 * _LENIENT)
        lengths = (field.view(2, -1) @ terms).norm(dim=0)
        misfit = (seen * lengths).sum() / (seen.sum() + TINY)
        weight = matches.weight * matches.agreement(left, _LENIENT) / variance
        inliers = matches._replace(
            weight=weight, tolerance=_LENIENT * matches.tolerance + 3 * misfit
        )
        return Scatter(information / variance, inliers, misfit)


def _monomials(points: Tensor) -> Tensor:
    """(T, N), of points (2, N) scaled to their own extent."""
    centred = points - points.mean(1, keepdim=True)
    x, y = centred / (centred.abs().amax(1, keepdim=True) + 1)
    degrees = range(_FIELD_DEGREE + 1)
    return torch.stack([x**i * y**j for i in degrees for j in degrees if i + j <= _FIELD_DEGREE])
