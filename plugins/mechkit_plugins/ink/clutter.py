"""Remove what a scan adds to a symbol: specks, smudges and ruled lines."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.extend import Array, Foreground, shape_of

_SMALLEST_SIDE = 40  # below this, a speck cannot be told from a part of the symbol
_FAINT = 0.22
_MOST_LINES = 4
_DOUBT = 0.6
_NEIGHBOURS = np.ones((3, 3), bool)


def cleanings(inks: Tensor, alternatives: bool = True) -> list[list[Foreground]]:
    """For each ink that is light on zero, ways to clean it: the gentlest, then any that differ."""
    is_large = min(shape_of(inks)) >= _SMALLEST_SIDE
    corners = inks[..., :: max(1, inks.shape[2] - 1), :: max(1, inks.shape[3] - 1)].flatten(2)
    is_bright = corners.amax(1) > 0.5 * inks.amax((1, 2, 3))[:, None]
    return [
        _cleanings(ink, is_large, is_filled, alternatives)
        if is_large or is_filled
        else [Foreground(ink, 0)]
        for ink, is_filled in zip(inks, (is_bright.sum(1) >= 3).tolist(), strict=True)
    ]


def _cleanings(
    ink: Tensor, is_large: bool, has_filled_corners: bool, alternatives: bool
) -> list[Foreground]:
    image = ink.cpu().numpy()

    def read(array: Array, doubt: float, hidden: Array | None = None) -> Foreground:
        mask = None if hidden is None else torch.from_numpy(hidden).to(ink)
        return Foreground(torch.from_numpy(array).to(ink), doubt, mask)

    found = [read(image, 0)]
    if is_large:
        gently, firmly = _content_masks(image.max(0))
        found = [read(image * gently, 0)]
    if not alternatives:
        return found
    if is_large:
        if (gently != firmly).any():
            found.append(read(image * firmly, _DOUBT))
        unruled = image.copy()
        lines: list[bool] = []
        while len(lines) < _MOST_LINES:
            seen = unruled.max(0) if lines else image.max(0) * firmly
            if (crosses_page := _erase_line(unruled, seen)) is None:
                break
            lines.append(crosses_page)
        if lines:
            rest = unruled * _content_masks(unruled.max(0))[1]
            erased = (image - unruled).max(0, keepdims=True) > _FAINT * image.max()
            found.append(read(rest, 0, erased) if all(lines) else read(rest, _DOUBT))
    if (has_filled_corners or is_large) and (unfilled := _without_intruders(image)) is not None:
        found.append(read(unfilled, 0))
    return found


def without_clutter(ink: Tensor) -> Tensor:
    """Signed ink (B, C, H, W) with whatever is surely stray set to zero."""
    if min(shape_of(ink)) < _SMALLEST_SIDE or not len(ink):
        return ink
    strength = ink.abs()
    sure = ([way.pixels for way in ways if not way.doubt][-1] for ways in cleanings(strength))
    kept = torch.stack(list(sure))
    removed = strength - kept > _FAINT * strength.amax((1, 2, 3), keepdim=True)
    return (kept * ink.sign()).where(functional.max_pool2d(removed.float(), 3, 1, 1) > 0, ink)


def _without_intruders(image: Array) -> Array | None:
    """Without what only reaches in from the edges: a rotation's fill, or a neighbour's part."""
    from scipy import ndimage  # slow to import

    labels, _ = ndimage.label(image.max(0) > _FAINT * image.max(), _NEIGHBOURS)
    fill = np.isin(labels, np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]))
    middle = labels[tuple(slice(length // 3, -length // 3) for length in labels.shape)]
    if not (fill := fill & (labels > 0) & ~np.isin(labels, middle)).any():
        return None
    kept: Array = image * ~ndimage.maximum_filter(fill, 3)
    return kept if kept.max() > _FAINT * image.max() else None


def _content_masks(ink: Array) -> tuple[Array, Array]:
    """The pixels on or beside marks that are neither faint, tiny, nor small and far off.

    The second mask also drops marks narrower than the pen: most are specks, but some are dots.
    """
    from scipy import ndimage

    marked = ink > _FAINT * ink.max()
    labels, count = ndimage.label(marked, _NEIGHBOURS)
    if count <= 1:
        beside = ndimage.maximum_filter(marked, 3)
        return beside, beside
    points = np.argwhere(marked)
    owner = labels[marked] - 1
    area, mass = np.bincount(owner), np.bincount(owner, ink[marked])
    main = mass.argmax()
    body = labels == main + 1
    outline = sum(np.count_nonzero(np.diff(body, axis=axis)) for axis in (0, 1))
    pen = 2.5 * area[main] / max(outline, 1)
    # Each mark's mass, in dots of the main mark's pen and ink.
    dots = mass / (min(0.55 * pen**2, 0.03 * area[main]) * mass[main] / area[main])
    major = mass >= 0.15 * mass[main]
    if mass[major].sum() >= 0.6 * mass[dots >= 1].sum():  # one symbol, not a page of them
        distance = np.linalg.norm(points - points[major[owner]].mean(0), axis=1)
        dots *= major | (np.bincount(owner, distance) / area <= 1.7 * distance[major[owner]].max())
    gently, firmly = (
        ndimage.maximum_filter(np.append(False, dots >= least)[labels], 3) for least in (0.3, 1)
    )
    return gently, firmly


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
