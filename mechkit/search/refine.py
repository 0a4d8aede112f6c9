"""Analysis by synthesis: Gauss-Newton steps from a pose to the nearest best fit."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.imaging import TINY, correlation
from mechkit.mechanisms.compose import Geometry
from mechkit.mechanisms.parameters import DECLARED_SIDE, Space
from mechkit.search.grid import Grid
from mechkit.search.levels import Level, Prediction, nudged

_VALUES_AT_ONCE = 2**17  # on a CPU, larger pieces fall out of the cache
_LEAST_GAIN = 0.25  # of the ratio of contrasts
_SETTLED = 0.03  # of a grid step at 28 px, and less in proportion on larger images


def in_pieces(level: Level, job: Callable[..., Tensor], rows: Tensor, unit: Tensor) -> Tensor:
    piece = max(1, _VALUES_AT_ONCE * (1 if rows.is_cpu else 64) // level.cost)
    return torch.cat(list(map(job, rows.split(piece), unit.split(piece))))


def agreement(level: Level, rows: Tensor, unit: Tensor) -> Tensor:
    """How well each pose explains its target, and over what share of it: (M, 2)."""

    def measure(rows: Tensor, unit: Tensor) -> Tensor:
        values, target, weight, *_ = level.predict(rows, unit)
        if level.free_tone:
            return torch.stack([correlation(values, target, weight), weight.mean(1)], 1)
        error = (weight * (values - target).square()).sum(1)
        spread = (weight * (target - target.mean(1, keepdim=True)).square()).sum(1)
        return torch.stack([1 / (1 + error / (2 * spread + TINY)), weight.mean(1)], 1)

    return in_pieces(level, measure, rows, unit)


def _step(prediction: Prediction, free: Tensor, free_tone: bool) -> Tensor:
    values, target, weight, jacobian, nuisance = prediction
    assert jacobian is not None
    rest = [column[:, None] for column in (nuisance, values, target) if column is not None]
    columns = torch.cat([jacobian, *rest], 1)
    weighted = columns * weight[:, None]
    gram = weighted @ columns.mT
    if free_tone:  # about the means
        sums, total = weighted.sum(2, keepdim=True), weight.sum(1)[:, None, None]
        gram = gram - sums * sums.mT / total.clamp(min=TINY)
    free = functional.pad(free, (0, len(rest)), value=True)
    gram = gram * (free[:, None] & free)
    if not free_tone:
        change = _solve(gram[:, :-2, :-2], gram[:, :-2, -1] - gram[:, :-2, -2])
        return change[:, : jacobian.shape[1]].nan_to_num(0, 0, 0)
    # Solve for the gain too. Far from a fit it is next to nothing, and the step would run away.
    solution = _solve(gram[:, :-1, :-1], gram[:, :-1, -1])
    contrast = ((gram[:, -1, -1:] + TINY) / (gram[:, -2, -2:-1] + TINY)).sqrt()
    gain = solution[:, -1:].maximum(_LEAST_GAIN * contrast)
    return (solution[:, : jacobian.shape[1]] / gain).nan_to_num(0, 0, 0)


def _solve(normal: Tensor, right: Tensor) -> Tensor:
    """Damped a little, so that a parameter with no effect stays where it is."""
    diagonal = normal.diagonal(dim1=1, dim2=2)
    damping = 1e-4 * diagonal + 1e-7 * diagonal.amax(1, keepdim=True) + TINY
    solution: Tensor = torch.linalg.solve_ex(normal + damping.diag_embed(), right).result
    return solution


def refine(
    level: Level, grid: Grid, rows: Tensor, unit: Tensor, free: Tensor, iterations: int
) -> Tensor:
    """Improve poses (M, P) in the parameters marked `free` (P,)."""
    reach = grid.step_sizes(unit.device)
    low, high = _limits(grid.space, unit.device)

    def step(rows: Tensor, unit: Tensor) -> Tensor:
        return _step(level.predict(rows, unit, linearise=True), free, level.free_tone)

    unit = unit.clone()
    moving = torch.arange(len(unit), device=unit.device)
    last, pace = torch.zeros_like(unit), torch.ones_like(unit[:, :1])
    for _ in range(iterations):
        if not len(moving):
            break
        change = in_pieces(level, step, rows[moving], unit[moving]) / reach
        # Steps overshoot on thin lines. How far this one turns back tells by how much.
        following = (change * last).sum(1, True) / (last.square().sum(1, True) + TINY)
        pace = pace / (1 - following.clamp(max=0))
        length = (pace * change).abs().amax(1, True)
        unit[moving] = (unit[moving] + reach * pace * change / length.clamp(min=1)).clamp(low, high)
        goes_on = length[:, 0] > _SETTLED * min(1, DECLARED_SIDE / level.side)
        moving, last, pace = moving[goes_on], change[goes_on], pace[goes_on]
    return unit


def _limits(space: Space, device: torch.device) -> tuple[Tensor, Tensor]:
    """A pose may leave its range a little, so that it is reported as outside and not clipped.

    It never passes an identity that ends the range: there, a blur of less than none, say,
    is meaningless.
    """
    limits = [
        (-1e3, 1e3)
        if p.period
        else (-0.25 * (p.low != p.identity), 1 + 0.25 * (p.high != p.identity))
        for p in space
    ]
    low, high = torch.tensor(limits, device=device).unbind(1)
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
