"""The one solver: damped Gauss-Newton steps from a pose to the nearest best fit.

A pose is `unit` (M, P): its parameters, with each range mapped onto [0, 1].
"""

from typing import Protocol

import torch
from torch import Tensor

from mechkit.alignment.grid import Grid
from mechkit.batching import constant, rows_to_do
from mechkit.imaging import TINY
from mechkit.mechanisms.compose import Geometry
from mechkit.mechanisms.parameters import DECLARED_SIDE, Space

_NUDGE = 2e-3
_SETTLED = 0.03  # of a grid step at 28 px, and less in proportion on larger images


class Objective(Protocol):
    @property
    def side(self) -> float:
        """The size of image that it resolves."""

    @property
    def reach(self) -> float:
        """How many grid steps its linearisation is trusted for."""

    @property
    def leeway(self) -> float:
        """How far outside its range, as a share of it, a pose may follow the images."""

    def step(self, rows: Tensor, unit: Tensor, free: Tensor) -> Tensor:
        """The change (M, P) for poses of the pairs in `rows` (M,), where `free` (1, P) allows."""


def nudged(unit: Tensor) -> tuple[Tensor, Tensor]:
    """Poses (M, 1 + P, P), then each nudged towards mid-range, and those nudges (M, P, 1)."""
    nudge = torch.where(unit > 0.5, -_NUDGE, _NUDGE)
    return torch.cat([unit[:, None], unit[:, None] + nudge.diag_embed()], 1), nudge[..., None]


def solve(normal: Tensor, right: Tensor) -> Tensor:
    """Damped a little, so that a parameter with no effect stays where it is."""
    diagonal = normal.diagonal(dim1=1, dim2=2)
    damping = 1e-5 * diagonal + 1e-9 * diagonal.amax(1, keepdim=True) + TINY
    solution: Tensor = torch.linalg.solve_ex(normal + damping.diag_embed(), right).result
    return solution


def refine(
    objective: Objective, grid: Grid, rows: Tensor, unit: Tensor, free: Tensor, iterations: int
) -> Tensor:
    """Improve poses (M, P) in the parameters marked `free` (P,)."""
    reach = grid.step_sizes(unit.device)
    low, high = _limits(grid.space, objective.leeway, unit.device)

    unit = unit.clone()
    moving = torch.arange(len(unit), device=unit.device)
    last, pace = torch.zeros_like(unit), torch.ones_like(unit[:, :1])
    for _ in range(iterations):
        if not len(moving):
            break
        change = objective.step(rows[moving], unit[moving], free[None]) / reach
        # Steps overshoot on thin lines. How far this one turns back tells by how much.
        following = (change * last).sum(1, True) / (last.square().sum(1, True) + TINY)
        pace = pace / (1 - following.clamp(max=0))
        length = (pace * change).abs().amax(1, True)
        step = reach * pace * change / (length / objective.reach).clamp(min=1)
        unit[moving] = (unit[moving] + step).clamp(low, high)
        pace = pace * (length > _SETTLED * min(1, DECLARED_SIDE / objective.side))
        goes_on = rows_to_do(pace[:, 0] > 0)
        moving, last, pace = moving[goes_on], change[goes_on], pace[goes_on]
    return unit


def _limits(space: Space, leeway: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """A pose may leave its range, so that it is reported as outside and not clipped.

    It never passes an identity that ends the range: there, a blur of less than none, say,
    is meaningless.
    """
    limits = [
        (-1e3, 1e3)
        if p.period
        else (-leeway * (p.low != p.identity), 1 + leeway * (p.high != p.identity))
        for p in space
    ]
    low, high = constant(limits, device).unbind(1)
    return low, high


def match_matrices(
    geometry: Geometry, space: Space, unit: Tensor, wanted: Tensor, free: Tensor
) -> Tensor:
    """Poses (M, P) changed to give the `wanted` matrices, which are linear in the `free` (P,)."""
    units, nudge = nudged(unit.double())
    matrices = geometry.matrix(space.from_unit(units)).flatten(2)
    jacobian = (matrices[:, 1:] - matrices[:, :1]) / nudge * free[:, None]
    error = wanted.flatten(1) - matrices[:, 0]
    normal = jacobian @ jacobian.mT + 1e-9 * torch.eye(len(space), device=unit.device)
    change: Tensor = torch.linalg.solve_ex(normal, jacobian @ error[..., None]).result[..., 0]
    return unit + change.to(unit.dtype)
