"""Mechanisms that are a 3x3 matrix, and the warps that follow from it."""

import abc
import functools

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.batching import by_octave
from mechkit.imaging import Shape, pixel_centres, resize, scaled_shape, shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.points import PointMap

_PIXELS_AT_ONCE = 2**21


def affine_matrix(
    xx: Tensor | float = 1.0,
    xy: Tensor | float = 0.0,
    yx: Tensor | float = 0.0,
    yy: Tensor | float = 1.0,
    dx: Tensor | float = 0.0,
    dy: Tensor | float = 0.0,
) -> Tensor:
    """Matrices (..., 3, 3) for x' = xx·x + xy·y + dx and y' = yx·x + yy·y + dy.

    At least one entry must be a tensor.
    """
    entries = (xx, xy, dx, yx, yy, dy, 0.0, 0.0, 1.0)
    like = next(entry for entry in entries if isinstance(entry, Tensor))
    filled = [e if isinstance(e, Tensor) else torch.full_like(like, e) for e in entries]
    return torch.stack(filled, -1).view(*like.shape, 3, 3)


def invert(matrices: Tensor) -> Tensor:
    """The inverses, without the check for singularity that would stall a GPU."""
    inverses: Tensor = torch.linalg.inv_ex(matrices).inverse
    return inverses


def magnification(matrices: Tensor) -> Tensor:
    """How much each matrix enlarges lengths at the origin."""
    area = matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] * matrices[..., 1, 0]
    return area.abs().sqrt() / matrices[..., 2, 2].abs()


def in_pixels(matrices: Tensor, source: Shape, target: Shape) -> Tensor:
    """Matrices about the images' centres, as matrices between their pixel indices."""
    one = matrices.new_ones(())
    leave = affine_matrix(one, dx=-(source[1] - 1) / 2, dy=-(source[0] - 1) / 2)
    enter = affine_matrix(one, dx=(target[1] - 1) / 2, dy=(target[0] - 1) / 2)
    return enter @ matrices @ leave


def stretch(source: Shape, target: Shape, like: Tensor) -> Tensor:
    """The matrix, about the centres, of resizing from one shape to the other."""
    return affine_matrix(like.new_full((), target[1] / source[1]), yy=target[0] / source[0])


def to_grid(matrices: Tensor, source: Shape) -> Tensor:
    """Matrices from target points to the source's, with its frame running from -1 to 1."""
    x, y, depth = invert(matrices).unbind(-2)
    return torch.stack([x * (2 / source[1]), y * (2 / source[0]), depth], -2)


def locate(matrices: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Where matrices (M, 3, 3) take points (3, N), as (M, 2, N), and their depths (M, 1, N)."""
    landed = (matrices.flatten(0, 1) @ points.to(matrices.dtype)).view(-1, 3, points.shape[1])
    return landed[:, :2] / landed[:, 2:], landed[:, 2:]


def projected(matrices: Tensor, points: Tensor) -> Tensor:
    """Where matrices (M, 3, 3) take points (M or 1, 2, N). Those past the horizon are NaN."""
    landed = torch.baddbmm(
        matrices[..., 2:], matrices[..., :2], points.expand(len(matrices), -1, -1)
    )
    return landed[:, :2] / functional.threshold(landed[:, 2:], 0, torch.nan)


def warp(images: Tensor, matrices: Tensor, shape: Shape, padding: str = "zeros") -> Tensor:
    """Bilinear warp by matrices about the centres; `padding` fills where no pixel lands."""
    height, width = shape
    if height > 1 and height * width > _PIXELS_AT_ONCE:  # or the grid would dwarf the image
        top, one = height // 2, matrices.new_ones(())
        halves = ((height - top) / 2, top), (-top / 2, height - top)
        return torch.cat(
            [
                warp(images, affine_matrix(one, dy=dy) @ matrices, (rows, width), padding)
                for dy, rows in halves
            ],
            2,
        )
    # Building the grid here takes a third of the time of kornia's `warp_perspective`.
    with torch.autocast(images.device.type, enabled=False):
        to_source = to_grid(matrices.to(images.dtype), shape_of(images))
        spots, _ = locate(to_source, pixel_centres(shape, shape, images.device))
        grid = spots.view(len(spots), 2, *shape).permute(0, 2, 3, 1).expand(len(images), -1, -1, -1)
        return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def warp_smoothly(images: Tensor, matrices: Tensor, shape: Shape, padding: str = "zeros") -> Tensor:
    """`warp`, first reducing the images that it would shrink enough to alias."""

    def at(factor: float, rows: Tensor | slice) -> tuple[Tensor]:
        small = resize(images[rows], scaled_shape(shape_of(images), factor))
        enlarge = stretch(shape_of(small), shape_of(images), matrices)
        return (warp(small, matrices[rows] @ enlarge, shape, padding),)

    return by_octave(1.25 * magnification(matrices), 4 / max(shape_of(images)), 1, at)[0]


def warp_reduced(
    images: Tensor, frame: Shape, matrices: Tensor, shape: Shape, padding: str = "zeros"
) -> Tensor:
    """`warp_smoothly` for reduced copies of images, by matrices meant for their whole `frame`."""
    return warp_smoothly(
        images, matrices @ stretch(shape_of(images), frame, matrices), shape, padding
    )


class MatrixMechanism(Mechanism):
    """A mechanism that moves points by a matrix. Subclasses give `matrix` in place of `apply`."""

    @abc.abstractmethod
    def matrix(self, params: Tensor) -> Tensor:
        """Matrices (B, 3, 3) from source to target points: pixels about the centre, y down."""

    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        return warp(images, self.matrix(params), shape_of(images))

    def unapply(self, images: Tensor, params: Tensor) -> Tensor:
        return warp(images, invert(self.matrix(params)), shape_of(images))

    def render(self, images: Tensor, params: Tensor, shape: Shape) -> Tensor:
        resample = warp if shape == shape_of(images) else warp_smoothly
        return resample(images, self.matrix(params), shape)

    def restore(self, images: Tensor, params: Tensor, shape: Shape) -> Tensor:
        return warp_smoothly(images, invert(self.matrix(params)), shape)

    def point_map(self, params: Tensor, shape: Shape) -> PointMap:
        return functools.partial(projected, invert(self.matrix(params)))

    def pixel_matrix(self, params: Tensor, source: Shape, target: Shape) -> Tensor:
        """Matrices (B, 3, 3) from a source's pixels (x, y, 1) to a target's."""
        return in_pixels(self.matrix(params), source, target)
