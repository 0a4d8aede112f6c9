"""Resample a picture in its own type and channels."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.data.picture import Picture, opacity_of
from mechkit.data.pixels import floats, in_type
from mechkit.imaging import Shape, resize, scaled_shape, shape_of

PointMap: TypeAlias = Callable[[Tensor], Tensor]
"""From pixels (..., 2) as float64 x, y, to pixels of another image; NaN where there are none."""

_PIXELS_AT_ONCE = 2**20
_WHOLE = 0.05  # px: no estimate is exact, and interpolating by less than this only adds error
_TRACE = 1e-3  # the weight at which an invalid pixel spoils its neighbour
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def resample(picture: Picture, locate: PointMap, shape: Shape) -> tuple[Picture, Tensor]:
    """The picture on a frame of `shape`, and where (H, W) that is valid.

    `locate` takes the frame's pixels to the picture's. Whole pixels are copied exactly, and others
    are bilinear. What is uncovered is 0, or NaN in a picture that has NaN.
    """
    samples, device = picture.samples, picture.samples.device
    rows, columns = (torch.arange(n, dtype=torch.float64, device=device) for n in shape)
    bands = rows.split(max(1, _PIXELS_AT_ONCE // shape[1]))

    def spots(band: Tensor) -> Tensor:
        points = torch.stack(torch.meshgrid(columns, band, indexing="xy"), -1)
        return locate(points).nan_to_num(-9, -9, -9).clamp(-9, 2**30)

    holes = ~samples.isfinite().all(0, keepdim=True)
    invalid = holes if picture.mask is None else holes | ~picture.mask
    # torch can index and select only among signed integers of every width.
    bits, blank = (
        tensor.view(_SIGNED[samples.itemsize])
        for tensor in (samples, samples.new_full((1,), math.nan if holes.any() else 0))
    )
    is_whole = all(((s := spots(band)) - s.round()).abs().max() <= _WHOLE for band in bands)
    planes = None if is_whole else _planes(picture, holes, invalid, _step(spots, rows))
    size = columns.new_tensor(picture.shape[::-1])
    parts, valid = [], []
    for band in map(spots, bands):
        inside = ((band >= -0.5) & (band < size - 0.5)).all(-1)
        if planes is None:
            x, y = band.round().long().mul(inside[..., None]).unbind(-1)
            values, spoilt = bits[:, y, x], invalid[0, y, x]
        else:
            values, spoilt = _interpolated(picture, planes, (2 * band + 1) / size - 1)
        parts.append(values.view(bits.dtype).where(inside, blank))
        valid.append(inside & ~spoilt)
    moved = torch.cat(parts, 1).view(samples.dtype)
    warped = Picture.of(moved, picture.levels, picture.has_alpha, picture.calibration)
    return warped, torch.cat(valid)


def _step(spots: Callable[[Tensor], Tensor], rows: Tensor) -> float:
    """How many of the picture's pixels lie between two of the frame's, along its middle."""
    middle = spots(rows[len(rows) // 2 - 1 :][:2])
    lengths = (middle[1] - middle[0]).norm(dim=-1)
    return float(lengths[lengths > 0].median().nan_to_num(1))


def _planes(picture: Picture, holes: Tensor, invalid: Tensor, step: float) -> Tensor:
    """What is interpolated (1, C + 2, H, W), reduced first where it would alias."""
    values = floats(picture.samples).nan_to_num(0, 0, 0)
    if picture.has_alpha:  # or the colour of what is transparent would bleed
        opacity = opacity_of(picture.samples)
        values = torch.cat([values[:-1] * opacity, values[-1:], opacity])
    planes = torch.cat([values, holes, invalid])[None]
    return planes if step < 1.5 else resize(planes, scaled_shape(shape_of(planes), 1.25 / step))


def _interpolated(picture: Picture, planes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Samples (C, H, W) at `grid`, and which of them (H, W) draw on invalid ones."""
    found = functional.grid_sample(
        planes, grid[None].to(planes.dtype), padding_mode="border", align_corners=False
    )[0]
    dtype, values = picture.samples.dtype, found[: len(picture.samples)]
    if picture.has_alpha:
        values[:-1] /= found[-3].clamp(min=1e-6)
    values = values.masked_fill(found[-2] > _TRACE, math.nan)
    return in_type(values, dtype), found[-1] > _TRACE
