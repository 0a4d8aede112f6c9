"""Point maps: where each point of a transformed image came from.

Points are (B, 2, N), as x and y in pixels about the centre. One that has no image is NaN.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.imaging import Shape, pixel_centres

PointMap: TypeAlias = Callable[[Tensor], Tensor]

_KNOTS = 32
_NEWTON_STEPS = 6


def lattice(shape: Shape, frame: Shape, like: Tensor) -> Tensor:
    """The centres (1, 2, N) of the cells of a `shape` grid that covers `frame`."""
    return pixel_centres(shape, frame, like.device)[None, :2].to(like.dtype)


def times(points: Tensor, x: float, y: float) -> Tensor:
    return torch.stack([points[:, 0] * x, points[:, 1] * y], 1)


def sample(images: Tensor, points: Tensor, frame: Shape, padding: str = "zeros") -> Tensor:
    """Bilinear values (B, C, N) of images that cover `frame`."""
    grid = times(points, 2 / frame[1], 2 / frame[0]).nan_to_num(9.0).mT[:, None]
    grid = grid.expand(len(images), -1, -1, -1)
    return functional.grid_sample(images, grid, "bilinear", padding, False)[:, :, 0]


def within(points: Tensor, frame: Shape) -> Tensor:
    """Which points (B, N) lie in the frame."""
    return (points[:, 0].abs() <= frame[1] / 2) & (points[:, 1].abs() <= frame[0] / 2)


def traced(apply: Callable[[Tensor, Tensor], Tensor], params: Tensor, shape: Shape) -> PointMap:
    """The point map of any warp, read from what it does to an image of x, y and 1."""
    centres, side = lattice(shape, shape, params), max(shape)
    ramps = functional.pad(centres / side + 0.5, (0, 0, 0, 1), value=1.0).unflatten(2, shape)
    moved, cover = apply(ramps.repeat(len(params), 1, 1, 1), params).split(2, 1)
    flow = (moved / cover - 0.5) * side - centres.unflatten(2, shape)
    flow = flow.where(cover > 0.999, torch.nan)
    return lambda points: points + sample(flow, points, shape, "border")


def inverted(point_map: PointMap, domain: Shape, codomain: Shape) -> PointMap:
    """The inverse of a map from one frame to another, by Newton's method from a coarse table."""

    def inverse(wanted: Tensor) -> Tensor:
        knots, marks = (lattice((_KNOTS, _KNOTS), frame, wanted) for frame in (domain, codomain))
        landed = point_map(knots).nan_to_num(1e6)
        nearest = torch.cdist(marks.mT, landed.mT).argmin(2)
        table = knots[0].T[nearest].mT.unflatten(2, (_KNOTS, _KNOTS))
        points, nudge = sample(table, wanted, codomain, "border"), max(domain) / 1000
        for _ in range(_NEWTON_STEPS):
            # Nudges go inwards, where the map is defined.
            step = nudge - 2 * nudge * (points > 0).to(points.dtype)
            tried = torch.cat([points, points + times(step, 1, 0), points + times(step, 0, 1)], 2)
            here, right, down = point_map(tried).chunk(3, 2)
            (a, c), (b, d) = (right - here).unbind(1), (down - here).unbind(1)
            x, y = (wanted - here).unbind(1)
            change = torch.stack([d * x - b * y, a * y - c * x], 1) / (a * d - b * c)[:, None]
            points = points + (step * change).nan_to_num(0, 0, 0)
        is_solved = (point_map(points) - wanted).abs().amax(1, True) < max(codomain) / 200
        return points.where(is_solved, torch.nan)

    return inverse
