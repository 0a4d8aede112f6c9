"""Arrays as people hold them: which axis is which, and which values are black and white."""

import math
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mechkit.errors import MechkitError, UnreadableImageError

Array: TypeAlias = NDArray[Any]
Values = TypeVar("Values", Array, Tensor)

_OVERSHOOT = 0.25  # as after a bicubic warp


class Levels(NamedTuple):
    """The values that become 0 and 1."""

    black: float
    white: float


UNIT, BYTE = Levels(0, 1), Levels(0, 255)
TYPE_LEVELS = {torch.bool: UNIT, torch.uint8: BYTE, torch.uint16: Levels(0, 65535)}


def usual_levels(low: float, high: float) -> Levels | None:
    """0 to 1 or 0 to 255, if values from `low` to `high` look meant for one of them."""
    for levels, least in ((UNIT, 1 / 256), (BYTE, 8)):
        slack = _OVERSHOOT * levels.white
        if -slack <= low <= levels.white and least <= high <= levels.white + slack:
            return levels
    return None


def levels_of(finite: Tensor) -> Levels:
    """The usual levels where these values fit them, and otherwise their own extremes."""
    if not finite.numel():
        return UNIT
    low, high = torch.stack(finite.aminmax()).tolist()
    return usual_levels(low, high) or Levels(low, high if high > low else low + abs(low) + 1)


def floats(samples: Tensor) -> Tensor:
    """A contiguous copy, in the smaller float type that holds the samples exactly."""
    is_wide = samples.itemsize > (4 if samples.is_floating_point() else 2)
    dtype = torch.float64 if is_wide else torch.float32
    return samples.to(dtype, copy=True, memory_format=torch.contiguous_format)


def in_type(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as the nearest values of a type."""
    if dtype == torch.bool:
        return values > 0.5
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)  # as floats, the largest 64-bit integers round up and overflow
        values = values.clamp(float(limits.min), math.nextafter(limits.max, 0)).round()
    return values.to(dtype)


def as_batch(values: Values, name: str) -> Values:
    """A view shaped (N, C, H, W). No image is under 8 px, so a short axis holds channels."""
    match tuple(values.shape):
        case (_, _):
            return values[None, None]
        case (_, _, channels) if channels <= 4:
            return as_batch(values[None], name)
        case (3, _, _) if isinstance(values, Tensor):
            return values[None]
        case (_, _, _):
            return values[:, None]
        case (_, _, _, channels) if channels <= 4:
            return values.swapaxes(2, 3).swapaxes(1, 2)
        case (_, channels, _, _) if channels <= 4:
            return values
    raise MechkitError(
        f"{name} has shape {tuple(values.shape)}. Give images as NxHxW, NxHxWxC or NxCxHxW, with "
        "C up to 4."
    )


def check_numbers(dtype: np.dtype[Any], name: str) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise UnreadableImageError(f"{name} holds {dtype} values. Give integers or floats.")


def as_tensor(values: Array | Tensor, name: str) -> Tensor:
    """The same values and type, sharing memory where torch can."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise UnreadableImageError(f"{name} holds complex values. Give integers or floats.")
        return values.detach()
    check_numbers(values.dtype, name)
    is_plain = values.flags.writeable and values.dtype.isnative
    if not is_plain or any(step < 0 or step % values.itemsize for step in values.strides):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(values.view(values.dtype.str))  # torch knows one name of each type


def shared_levels(values: Array | Tensor) -> Levels | None:
    """The usual levels, if all of a batch is finite and fits them."""
    if not math.prod(values.shape):
        return None
    if isinstance(values, Tensor):
        if values.dtype in TYPE_LEVELS or values.is_complex():
            return None
        numbers = values if values.is_floating_point() else floats(values)
        return usual_levels(*torch.stack(numbers.aminmax()).tolist())
    if values.dtype.kind == "b" or (values.dtype.kind == "u" and values.itemsize <= 2):
        return None
    return usual_levels(float(values.min()), float(values.max()))


def upright(image: Array, orientation: object) -> Array:
    """An image (H, W, ...) as displayed, given the orientation tag of EXIF or TIFF."""
    if orientation in (5, 6, 7, 8):
        image = image.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    return image[::-1] if orientation in (3, 4, 7, 8) else image
