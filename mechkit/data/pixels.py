"""Arrays as people hold them, turned into float images of shape (C, H, W) in [0, 1]."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import Shape

Array: TypeAlias = NDArray[Any]

MAX_PIXELS = 80_000_000
MIN_SIDE = 8


def check_size(shape: Shape, name: str) -> None:
    size = f"{name} is {shape[1]}x{shape[0]} px"
    if shape[0] * shape[1] > MAX_PIXELS:
        limit = MAX_PIXELS // 10**6
        raise UnreadableImageError(f"{size}, over the limit of {limit} megapixels. Shrink it.")
    if min(shape) < MIN_SIDE:
        raise UnreadableImageError(f"{size}. Each side needs at least {MIN_SIDE} px.")


def as_batch(array: Array, name: str) -> Array:
    """A view shaped (N, H, W, C). No image is under 8 px, so a short axis holds channels."""
    match array.shape:
        case (_, _):
            return array[None, :, :, None]
        case (_, _, channels) if channels <= 4:
            return array[None]
        case (_, _, _):
            return array[..., None]
        case (_, _, _, channels) if channels <= 4:
            return array
        case (_, channels, _, _) if channels <= 4:
            return array.transpose(0, 2, 3, 1)
    raise MechkitError(
        f"{name} has shape {array.shape}. Give images as NxHxW, NxHxWxC or NxCxHxW, with C up to 4."
    )


def white_level(array: Array, name: str) -> float:
    """The value that stands for white. Floats may overshoot a little, as after bicubic warps."""
    if array.dtype.kind == "b" or array.size == 0:
        return 1.0
    if array.dtype.kind == "u" and array.dtype.itemsize <= 2:
        return float(np.iinfo(array.dtype).max)
    if array.dtype.kind not in "iuf":
        raise UnreadableImageError(f"{name} holds {array.dtype} values. Give uint8 or float.")
    finite = np.isfinite(array)
    low, high = float(array.min(where=finite, initial=0)), float(array.max(where=finite, initial=0))
    for white, least in ((1.0, 0), (255.0, 8)):
        if -0.5 * white <= low and least <= high <= 1.5 * white:
            return white
    raise UnreadableImageError(
        f"{name} has values from {low:g} to {high:g}, so white is unknown. Scale them to [0, 1]."
    )


def to_image(array: Array, white: float, name: str) -> Tensor:
    """One (H, W, C) array as an image: grey or colour, with any transparency flattened."""
    check_size((array.shape[0], array.shape[1]), name)
    if array.shape[2] == 3 and _is_grey(array[::8, ::8]) and _is_grey(array):
        array = array[..., :1]
    image = torch.from_numpy(np.divide(array.transpose(2, 0, 1), white, dtype="float32", order="C"))
    if array.dtype.kind != "u":
        if not image.isfinite().all():
            raise UnreadableImageError(f"{name} holds NaN or infinite values. Replace them.")
        image.clamp_(0, 1)
    return _flatten_alpha(image) if len(image) in (2, 4) else image


def _is_grey(array: Array) -> bool:
    return bool((array[..., 1:] == array[..., :1]).all())


def _flatten_alpha(image: Tensor) -> Tensor:
    """Lay the image on white, or on black if it is so pale that it would vanish."""
    colour, alpha = image[:-1], image[-1:]
    if (colour == colour[:1]).all():
        colour = colour[:1]
    on_white = (colour - 1) * alpha + 1
    return on_white if (1 - on_white).max() > 0.3 * alpha.max() else colour * alpha
