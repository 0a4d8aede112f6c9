"""Where the pixels of a source lie in its target."""

from collections.abc import Callable

import torch
from torch import Tensor

from mechkit.imaging import Shape
from mechkit.mechanisms.base import Mechanism


def matrix_map(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Points (..., 2) through a matrix (3, 3) between pixels; NaN beyond the horizon."""

    def locate(points: Tensor) -> Tensor:
        own = matrix.to(points)
        mapped = points @ own[:, :2].T + own[:, 2]
        return (mapped[..., :2] / mapped[..., 2:]).masked_fill(mapped[..., 2:] <= 0, torch.nan)

    return locate


def mechanism_map(
    mechanism: Mechanism, params: Tensor, source: Shape, target: Shape
) -> Callable[[Tensor], Tensor]:
    """Whole pixels (..., 2) through any mechanism that can be undone, given its params (P,).

    Undoing it on an image whose channels are x, y and 1 shows where each pixel went.
    """
    still = [part.in_place for part in mechanism.parts for _ in part.parameters]
    params = mechanism.space.identity(params.device).where(params.new_tensor(still) > 0, params)
    rows, columns = (torch.arange(n, device=params.device) / n for n in target)
    x, y = torch.meshgrid(columns, rows, indexing="xy")
    ramps = torch.stack([x, y, torch.ones_like(x)])[None]
    found = mechanism.restore(ramps, params[None], source)[0].permute(1, 2, 0)
    field = found[..., :2] / found[..., 2:] * found.new_tensor(target[::-1])
    field = field.masked_fill(found[..., 2:] < 0.5, torch.nan)
    return lambda points: field.to(points)[points[..., 1].long(), points[..., 0].long()]
