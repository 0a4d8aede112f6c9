"""Random changes of style, which leave what an image shows alone."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.imaging import smooth


def _uniform(generator: torch.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=generator.device).uniform_(low, high, generator=generator)


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def _waves(generator: torch.Generator, batch: tuple[int, int], knots: int, size: int) -> Tensor:
    """Smooth fields (*batch, size, size) through `knots` by `knots` normal values."""
    each = torch.eye(knots**2, device=generator.device).view(1, -1, knots, knots)
    shapes = functional.interpolate(each, size, mode="bicubic", align_corners=True)
    return (_normal(generator, *batch, knots**2) @ shapes[0].flatten(1)).view(*batch, size, size)


def restyle(images: Tensor, generator: torch.Generator) -> Tensor:
    """The same things, in square images, as another hand or camera would show them."""
    count, _, size, _ = images.shape
    each = count, 1, 1, 1
    linear = torch.eye(2, device=images.device) + 0.1 * _normal(generator, count, 2, 2)
    slant = torch.cat([linear, 0.03 * _normal(generator, count, 2, 1)], 2)
    bend = 0.08 * _waves(generator, (count, 2), 4, size)
    grid = functional.affine_grid(slant, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid + bend.permute(0, 2, 3, 1), align_corners=False)
    images = images * (1 + 0.12 * _waves(generator, (count, 1), 5, size))
    images = images.lerp(
        smooth(images, 0.85 * size / 28), _uniform(generator, -0.3, 0.8, *each)
    ).clamp(0, 1)
    # Bending the tone curve of a blurred image makes its strokes thicker or thinner.
    weight = _uniform(generator, -1, 1, *each).exp()
    images = images * weight / (1 + (weight - 1) * images)
    grain = _uniform(generator, 0, 0.2, *each).square() * _normal(generator, count, 1, size, size)
    return (images * _uniform(generator, 0.7, 1.1, *each) + grain).clamp(0, 1)
