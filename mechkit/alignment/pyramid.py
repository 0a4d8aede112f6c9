"""A batch of images at every reduction."""

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

from torch import Tensor

from mechkit.imaging import TINY, Shape, mean_side, resize, scaled_shape, shape_of

T = TypeVar("T")


def blurred(images: Tensor, factor: float) -> Tensor:
    """Without the detail that a reduction by `factor` loses."""
    shape = shape_of(images)
    return resize(resize(images, scaled_shape(shape, factor)), shape)


class Pyramid:
    """Each level is made once, from the nearest finer one. `mask` is 1 where a pixel is valid."""

    def __init__(self, images: Tensor, frame: Shape, mask: Tensor | None = None) -> None:
        self.images, self.frame, self.mask = images, frame, mask
        self._levels = {shape_of(images): images}
        self._masks = None if mask is None else Pyramid(mask, frame)
        self._kept: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.images)

    @property
    def side(self) -> float:
        """The mean side of the finest level."""
        return mean_side(shape_of(self.images))

    def at(self, factor: float) -> Tensor:
        """The images at `factor` times the frame's size, or the finest that there are."""
        shape = min(scaled_shape(self.frame, factor), shape_of(self.images))
        if shape not in self._levels:
            finer = [level for level in self._levels if level[0] >= 1.9 * shape[0]]
            self._levels[shape] = resize(self._levels[min(finer)] if finer else self.images, shape)
        return self._levels[shape]

    def near(self, factor: float) -> float:
        """The nearest half octave below the finest level, so that levels are shared."""
        finest = self.side / mean_side(self.frame)
        return finest * min(1.0, math.sqrt(2) ** round(2 * math.log2(factor / finest)))

    def valid(self, factor: float) -> Tensor | None:
        """Weights (B, 1, H, W) for that level, which fall to 0 a little inside the mask's edge."""
        return None if self._masks is None else (4 * self._masks.at(factor) - 3).clamp(min=0)

    def kept(self, key: object, make: Callable[[], T]) -> T:
        """Something derived from these images, made once."""
        if key not in self._kept:
            self._kept[key] = make()
        found: T = self._kept[key]
        return found

    def select(self, rows: Tensor) -> Self:
        """Some of the images, in order."""
        if len(rows) == len(self):
            return self
        mask = None if self.mask is None else self.mask[rows]
        return type(self)(self.images[rows], self.frame, mask)


class WhitenedPyramid(Pyramid):
    """Local contrast normalisation at each level: lighting hardly shows, and faint detail does."""

    _FAINTEST = 0.02  # detail under this share of the mean energy stays faint

    def at(self, factor: float) -> Tensor:
        images = super().at(factor)
        shape = shape_of(images)

        def whitened() -> Tensor:
            detail = images - blurred(images, 1 / 4)
            energy = blurred(detail.square(), 1 / 4)
            floor = self._FAINTEST * energy.mean((2, 3), keepdim=True) + TINY
            return detail * (energy + floor).rsqrt()

        return self.kept(shape, whitened)
