"""Small tensor operations on images of shape (B, C, H, W)."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Shape: TypeAlias = tuple[int, int]
"""Height and width, in pixels."""

TINY = 1e-8
_MOST_SHRINK = 32
_MOST_KEPT = 2**14  # pixels


def shape_of(images: Tensor) -> Shape:
    return images.shape[-2], images.shape[-1]


def scaled_shape(shape: Shape, factor: float) -> Shape:
    return max(2, round(shape[0] * factor)), max(2, round(shape[1] * factor))


def mean_side(shape: Shape) -> float:
    """The side of a square with the same area."""
    return math.sqrt(shape[0] * shape[1])


def resize(images: Tensor, shape: Shape) -> Tensor:
    """Resample to `shape` without aliasing, keeping the frame's edges in place."""
    if shape_of(images) == shape:
        return images
    if not images.numel():  # CUDA's kernel has no guard for an empty batch
        return images.new_empty(*images.shape[:2], *shape)
    # It also keeps a filter's weights in shared memory, which a great reduction overflows.
    height, width = (
        max(new, -(-old // _MOST_SHRINK)) for new, old in zip(shape, shape_of(images), strict=True)
    )
    step = functional.interpolate(images, (height, width), mode="bilinear", antialias=True)
    return resize(step, shape)


def reduced(images: Tensor, side: float) -> Tensor:
    """The images at this mean side, if they are larger."""
    shape = shape_of(images)
    return resize(images, scaled_shape(shape, min(1, side / mean_side(shape))))


def fill_frame(images: Tensor, shape: Shape) -> Tensor:
    """The largest central part with the proportions of `shape`, resized to it."""
    height, width = shape_of(images)
    rows, columns = scaled_shape(shape, min(height / shape[0], width / shape[1]))
    top, left = (height - rows) // 2, (width - columns) // 2
    return resize(images[..., top : top + rows, left : left + columns], shape)


def on_own_background(move: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """`move(images)`, with what it uncovers in the colour of their borders and not black."""
    edges = [images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1]]
    colour = torch.cat(edges, -1).median(-1).values[..., None, None]
    if not colour.any():
        return move(images)
    grey = move(torch.full_like(images, 0.25))
    level = grey.amax((2, 3), keepdim=True)
    return move(images) + colour * 4 * (level - grey)


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Grey as colour or colour as grey."""
    if images.shape[1] == channels:
        return images
    return images.mean(1, keepdim=True).expand(-1, channels, -1, -1)


def smooth(images: Tensor, sigma: float | Tensor) -> Tensor:
    """Gaussian blur for small images. `sigma` may be one for each image, shaped (B, 1, 1, 1)."""

    def kernel(length: int) -> Tensor:
        position = torch.arange(length, device=images.device, dtype=images.dtype)
        # The cap keeps denormal numbers, which are very slow, out of the products.
        exponent = (((position[:, None] - position) / sigma).square() / 2).clamp(max=20)
        return (-exponent).softmax(-1)

    return kernel(images.shape[-2]) @ images @ kernel(images.shape[-1]).mT


def standardised(rows: Tensor) -> Tensor:
    """Rows with zero mean and unit length, so that a dot product is a correlation."""
    return functional.normalize(rows - rows.mean(-1, keepdim=True), dim=-1, eps=1e-4)


def correlation(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """Weighted correlation along the last axis; 0 where either side is flat."""
    weight = weight / weight.sum(-1, keepdim=True).clamp(min=TINY)
    both = torch.stack([first, second], -2)
    both = both - both @ weight[..., None]
    products = (both * weight[..., None, :]) @ both.mT
    return products[..., 0, 1] / (products[..., 0, 0] * products[..., 1, 1] + TINY**2).sqrt()


def is_blank(images: Tensor) -> Tensor:
    """Which images hold one flat colour."""
    return (images.amax((2, 3)) - images.amin((2, 3))).amax(1) < 1e-5  # under a 16-bit step


def centres_of(rows: Tensor, columns: Tensor, shape: Shape, frame: Shape) -> Tensor:
    """Points (3, N) for pixels of a `shape` grid that covers `frame`, about the frame's centre."""
    y, x = (
        (index + 0.5) * (length / count) - length / 2
        for index, count, length in zip((rows, columns), shape, frame, strict=True)
    )
    y, x = torch.broadcast_tensors(y, x)
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _centres(shape: Shape, frame: Shape, device: torch.device) -> Tensor:
    rows, columns = (torch.arange(count, device=device) for count in shape)
    return centres_of(rows[:, None], columns, shape, frame)


def pixel_centres(shape: Shape, frame: Shape, device: torch.device) -> Tensor:
    """The centres (3, N) of all those pixels, in the frame's pixels. Never change them in place."""
    make = _centres if shape[0] * shape[1] <= _MOST_KEPT else _centres.__wrapped__
    return make(tuple(shape), tuple(frame), device)
