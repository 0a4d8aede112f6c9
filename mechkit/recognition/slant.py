"""Undo what a verifier's pose leaves: the gaps in its grid, and a slant that its mechanism lacks.

This is Lucas-Kanade on maps of local features, for a homography. A `pose` is a matrix from a
reference's canvas to a query's, with each running from -1 to 1.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.cells import cell_weights
from mechkit.imaging import TINY, pixel_centres, resize, scaled_shape, shape_of, smooth
from mechkit.mechanisms.matrix import invert, warp
from mechkit.recognition.framing import MARGIN, zooming

_STEPS = 3
_PACE = 0.9
_DAMPING = 2e-3


def undone(close_ups: Tensor, poses: Tensor, side: int) -> Tensor:
    """Canonical views (B * V, C, side, side) of close-ups (B, C, H, W), by poses (B, V, 3, 3)."""
    width = min(close_ups.shape[-1], round(1.4 * MARGIN * side))
    images = resize(close_ups, (width, width)).repeat_interleave(poses.shape[1], 0)
    leave, enter = (zooming(poses.new_full((), x)) for x in (2 * MARGIN / width, side / 2))
    return warp(images, enter @ invert(poses.flatten(0, 1)) @ leave, (side, side), "border")


def tones(images: Tensor) -> Tensor:
    """Grey as unit vectors, to align by. Unlike local features, they let a ring turn freely."""
    angles = smooth(resize(images, scaled_shape(shape_of(images), 0.5)), 0.6)
    return torch.cat([angles.cos(), angles.sin()], 1)


def refined(
    describe: Callable[[Tensor], Tensor],
    close_ups: Tensor,
    references: Tensor,
    poses: Tensor,
    centred: bool,
) -> Tensor:
    """Better poses (B, V, 3, 3), at the resolution of their references (B * V, C, H, W)."""
    templates = describe(references)
    weights = resize(cell_weights(references, centred), shape_of(templates))
    padded = functional.pad(templates, (1, 1, 1, 1), "replicate")
    across = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]).flatten(2)
    down = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]).flatten(2)
    xx, xy, yy = ((a * b).sum(1, True) for a, b in ((across, across), (across, down), (down, down)))
    x, y, one = pixel_centres(shape_of(templates), (2, 2), poses.device)
    # How each of the eight entries moves each cell, across and down.
    u = torch.stack([x, y, one, 0 * x, 0 * x, 0 * x, -x * x, -x * y])
    v = torch.stack([0 * x, 0 * x, 0 * x, x, y, one, -x * y, -y * y])
    still, damping = (torch.eye(n, device=poses.device) for n in (3, 8))
    for _ in range(_STEPS):
        maps = describe(undone(close_ups, poses, references.shape[-1]))
        likeness = (maps * templates).sum(1, True).clamp(min=0.1)
        # A cell that is less alike counts for less, and its slope is the fainter for it.
        belief = (weights * likeness).flatten(2)
        errors = (likeness * templates - maps).flatten(2)
        gx, gy = (belief * (slope * errors).sum(1, True) for slope in (across, down))
        belief = belief * likeness.flatten(2)
        normal = (belief * (xx * u + xy * v)) @ u.T + (belief * (xy * u + yy * v)) @ v.T
        normal = normal + damping * _DAMPING * normal[:, 2:3, 2:3].add(normal[:, 5:6, 5:6] + TINY)
        change = torch.linalg.solve_ex(normal, (gx @ u.T + gy @ v.T).mT).result[..., 0]
        change = functional.pad(change * (4 * _PACE / templates.shape[-1]), (0, 1))
        poses = poses @ (still + change.view_as(poses))
    return poses / poses[..., 2:, 2:]
