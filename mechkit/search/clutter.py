"""Remove what a scan adds to a symbol: specks, smudges and ruled lines."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.data.pixels import Array
from mechkit.imaging import shape_of

_SMALLEST_SIDE = 40  # below this, a speck cannot be told from a part of the symbol
_FAINT = 0.22
_MOST_LINES = 4
_NEIGHBOURS = np.ones((3, 3), bool)


class Cleaned(NamedTuple):
    """Ink (B, C, H, W) without specks; and without lines too, which a symbol itself may have."""

    despeckled: Tensor
    unruled: Tensor
    has_line: Tensor
    """(B,)"""
    crosses_page: Tensor
    """(B,): the line runs from edge to edge and far past the symbol, so it is surely stray."""


def clean(ink: Tensor) -> Cleaned:
    """Clean ink that is light on zero."""
    flags = torch.zeros(2, len(ink), dtype=torch.bool)
    if min(shape_of(ink)) < _SMALLEST_SIDE:
        return Cleaned(ink, ink, *flags.to(ink.device))
    despeckled = ink.cpu().numpy().copy()
    unruled = despeckled.copy()
    for row, (first, second) in enumerate(zip(despeckled, unruled, strict=True)):
        first *= _is_content(first.max(0))
        for count in range(_MOST_LINES):
            crosses_page = _erase_line(second, second.max(0) if count else first.max(0))
            if crosses_page is None:
                break
            flags[0, row], flags[1, row] = True, crosses_page and (not count or flags[1, row])
        second[:] = second * _is_content(second.max(0)) if flags[0, row] else first
    images = (torch.from_numpy(array).to(ink.device) for array in (despeckled, unruled))
    return Cleaned(next(images), next(images), flags[0].to(ink.device), flags[1].to(ink.device))


def without_clutter(ink: Tensor) -> Tensor:
    """Signed ink with its specks, and any line that is surely stray, set to zero."""
    strength = ink.abs()
    cleaned = clean(strength)
    kept = cleaned.unruled.where(cleaned.crosses_page.view(-1, 1, 1, 1), cleaned.despeckled)
    removed = strength - kept > _FAINT * strength.amax((1, 2, 3), keepdim=True)
    if not removed.any():
        return ink
    return (kept * ink.sign()).where(functional.max_pool2d(removed.float(), 3, 1, 1) > 0, ink)


def _is_content(ink: Array) -> Array:
    """Which pixels lie on or beside a mark that is neither faint, tiny, nor small and far off."""
    from scipy import ndimage  # slow to import

    marked = ink > _FAINT * ink.max()
    labels, count = ndimage.label(marked, _NEIGHBOURS)
    rows, columns = marked.nonzero()
    if count > 1:
        owner = labels[rows, columns] - 1
        area, mass = np.bincount(owner), np.bincount(owner, ink[rows, columns])
        main = mass.argmax()
        body = labels == main + 1
        outline = np.count_nonzero(body[1:] != body[:-1]) + np.count_nonzero(
            body[:, 1:] != body[:, :-1]
        )
        pen = 2.5 * area[main] / max(outline, 1)
        # A dot of the symbol is about as wide as its pen; a speck is narrower, or fainter.
        keep = mass >= min(0.55 * pen**2, 0.03 * area[main]) * mass[main] / area[main]
        major = mass >= 0.15 * mass[main]
        if mass[major].sum() >= 0.6 * mass[keep].sum():  # one symbol, not a page of them
            points = np.stack([rows, columns], 1)
            centre = points[major[owner]].mean(0)
            distance = np.linalg.norm(points - centre, axis=1)
            keep &= major | (
                np.bincount(owner, distance) / area <= 1.7 * distance[major[owner]].max()
            )
        marked[rows, columns] = keep[owner]
    beside: Array = ndimage.maximum_filter(marked, 3)
    return beside


def _erase_line(image: Array, ink: Array) -> bool | None:
    """Erase a thin straight line that outreaches the rest, and say if it crosses the page.

    Such a line joins the two marks that are furthest apart. Without one, the answer is None.
    """
    from scipy import ndimage

    points = np.argwhere(ink > _FAINT * ink.max()).astype("float32")
    line = _longest_line(ink, points)
    if line is None:
        return None
    origin, along, across = line
    position, offset = (points - origin) @ along, (points - origin) @ across
    near = np.abs(offset) <= 0.04 * min(ink.shape) + 1
    start, end = position[near].min(), position[near].max()
    counts = np.bincount((position[near] - start).astype(int) // 4) / 4
    half_width = np.quantile(counts, 0.4) / 2 + 1.5
    rest = position[np.abs(offset) > half_width]
    if len(rest) < 12 or half_width > 0.04 * (end - start) + 1:
        return None
    first, last = np.quantile(rest, [0.05, 0.95])
    if last - first > 0.85 * (end - start) and len(rest) < len(points) / 3:
        return None

    grid = np.indices(ink.shape).reshape(2, -1).T
    offset = (grid - origin) @ across
    band, offset = grid[np.abs(offset) <= half_width], offset[np.abs(offset) <= half_width]
    for channel in image:
        # Where the symbol crosses the line, it has ink on both sides.
        sides = [
            ndimage.map_coordinates(channel, (band + np.outer(reach - offset, across)).T, order=1)
            for reach in (-half_width - 0.5, half_width + 0.5)
        ]
        values = channel[*band.T]
        darker = values * (values > 1.25 * np.quantile(values, 0.85) + 0.05 * ink.max())
        channel[*band.T] = np.maximum(np.minimum(values, np.minimum(*sides)), darker)
    ends = origin + np.outer([start, end], along)
    at_edges = (np.minimum(ends, np.array(ink.shape) - 1 - ends).min(1) <= 3).all()
    return bool(at_edges and min(first - start, end - last) > 0.08 * (end - start))


def _longest_line(ink: Array, points: Array) -> tuple[Array, Array, Array] | None:
    """A point on, and unit vectors along and across, the longest fully inked chord."""
    if len(points) < 12:
        return None
    # Its ends are among the outermost marks, seen from a few directions.
    angles = np.arange(16) * np.pi / 8
    tips = points[np.unique((points @ np.stack([np.cos(angles), np.sin(angles)])).argmax(0))]
    starts, ends = (tips[index] for index in np.triu_indices(len(tips), 1))
    if not len(starts):
        return None
    lengths = np.linalg.norm(ends - starts, axis=1)
    samples = starts[:, None] + np.linspace(0, 1, 40)[:, None] * (ends - starts)[:, None]
    rows, columns = samples.round().astype(int).transpose(2, 0, 1)
    padded = np.pad(ink > _FAINT * ink.max(), 1)
    inked = np.any(
        [padded[rows + i, columns + j] for i, j in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2))], 0
    )
    lengths = lengths * (inked.mean(1) >= 0.92)
    best = lengths.argmax()
    if lengths[best] < 0.5 * min(ink.shape):
        return None
    origin, along = starts[best], (ends[best] - starts[best]) / lengths[best]
    for reach in (4.0, 2.5):  # the tips lie on the line's edges: fit its middle
        close = points[np.abs((points - origin) @ np.array([-along[1], along[0]])) <= reach]
        origin = close.mean(0)
        along = np.linalg.eigh((close - origin).T @ (close - origin))[1][:, 1]
    return origin, along, np.array([-along[1], along[0]])
