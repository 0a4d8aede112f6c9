"""The base classes of everything that can be learned."""

import abc
import copy
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol, Self

import attrs
import torch
from torch import Tensor

from mechkit.errors import MechkitError
from mechkit.imaging import Shape, resize, shape_of
from mechkit.mechanisms.parameters import DECLARED_SIDE, Parameter, Ranges, Space
from mechkit.mechanisms.points import PointMap, inverted, lattice, sample, traced


class Pairs(NamedTuple):
    """`params` (B, P) took `source` to `target`, both (B, C, H, W)."""

    source: Tensor
    target: Tensor
    params: Tensor


class PairSource(Protocol):
    def __call__(self, count: int, generator: torch.Generator, /) -> Pairs:
        """Draw training pairs, on the generator's device."""


class ImageSource(Protocol):
    def sample(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        """Draw square images, on the generator's device."""


class Transformation(abc.ABC):
    """A named change with parameters, of which pairs can be drawn.

    Most are a `Mechanism`. Subclass this one for a change that cannot be computed from the
    image alone, such as a new viewpoint.
    """

    name: str
    parameters: tuple[Parameter, ...]

    @property
    def space(self) -> Space:
        """The parameters as declared, for a 28 px image."""
        return Space(tuple(self.parameters))

    def with_ranges(self, ranges: Ranges, side: int = DECLARED_SIDE) -> Self:
        """A copy with other ranges, given in the pixels of an image with this shorter side."""
        if not ranges:
            return self  # what was measured of it stays cached
        changed = copy.copy(self)
        changed.parameters = self.space.with_ranges(self.space.declared(ranges, side)).parameters
        return changed

    def sample(self, count: int, generator: torch.Generator, side: int = DECLARED_SIDE) -> Tensor:
        """Parameters (count, P) for images with this shorter side, on the generator's device."""
        return self.space.rescale(self.space.sample(count, generator), side / DECLARED_SIDE)

    @abc.abstractmethod
    def pair_source(self, images: ImageSource, size: int) -> PairSource:
        """Pairs of `size` px images."""

    def channels_of(self, images: ImageSource, size: int) -> int:
        """How many channels its pairs have."""
        return images.sample(1, size, torch.Generator()).shape[1]

    def __repr__(self) -> str:
        return self.name


class Mechanism(Transformation):
    """A way that images change. Subclasses give `name`, `parameters` and `apply`."""

    in_place: bool = False
    """True if nothing moves, as with a change of tone or focus. Searches are then faster."""
    __add__: ClassVar[Callable[["Mechanism", "Mechanism"], "Mechanism"]]
    """Apply this, then the other. The package binds it to `compose`."""

    @abc.abstractmethod
    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        """Transform images (B, C, H, W) by params (B, P) of the same dtype and device."""

    def unapply(self, images: Tensor, params: Tensor) -> Tensor:
        """Undo `apply`, given the same parameters. By default, the point map is inverted."""
        if self.in_place:
            raise MechkitError(f"{self.name!r} cannot be undone: it has no `unapply`.")
        shape = shape_of(images)
        inverse = inverted(self.point_map(params, shape), shape, shape)
        return sample(images, inverse(lattice(shape, shape, images)), shape).view_as(images)

    def point_map(self, params: Tensor, shape: Shape) -> PointMap:
        """From points (B or 1, 2, N) of the result to those (B, 2, N) that they came from.

        By default it is measured from `apply`. A formula is faster.
        """
        if self.in_place:
            return lambda points: points.expand(len(params), -1, -1)
        return traced(self.apply, params, shape)

    def combine(self, first: Tensor, second: Tensor) -> Tensor:
        """The parameters that do what `first` and then `second` do. Optional."""
        raise NotImplementedError

    @property
    def invertible(self) -> bool:
        """Whether it has an `unapply` of its own."""
        return type(self).unapply is not Mechanism.unapply

    @property
    def parts(self) -> tuple["Mechanism", ...]:
        """The mechanisms that this one applies, in order."""
        return (self,)

    def __call__(self, images: Tensor, params: Tensor) -> Tensor:
        """`apply`, after checking the parameters and matching their batch and dtype."""
        if images.ndim != 4 or not images.is_floating_point():
            raise MechkitError(
                f"Expected float images of shape (B, C, H, W), not {images.dtype} "
                f"{tuple(images.shape)}."
            )
        self.space.check(params)
        if len(images) != len(params) and 1 not in (len(images), len(params)):
            raise MechkitError(
                f"Got {len(images)} images and {len(params)} rows of parameters. "
                "Give as many of each, or one of either."
            )
        count = len(params) if len(images) == 1 else len(images)
        images = images.expand(count, -1, -1, -1)
        if count == 0:
            return images
        exact = images.to(torch.promote_types(images.dtype, torch.float32))
        return self.apply(exact, params.to(exact).expand(count, -1)).to(images.dtype)

    def render(self, images: Tensor, params: Tensor, shape: Shape) -> Tensor:
        """`apply`, onto a frame of another shape. Parameters are in that frame's pixels."""
        return self.apply(resize(images, shape), params)

    def restore(self, images: Tensor, params: Tensor, shape: Shape) -> Tensor:
        """Undo `render`, onto a source frame of this shape."""
        return resize(self.unapply(images, params), shape)

    def coverage(self, source: Tensor, params: Tensor, shape: Shape) -> Tensor:
        """Which pixels (B, 1, H, W) of `render` come from inside the source, as 0 or 1."""
        grey = source.new_full((len(params), source.shape[1], *shape_of(source)), 0.5)
        moved = self.render(grey, params, shape).mean(1, keepdim=True)
        centre = moved.amax((2, 3), keepdim=True)
        return ((moved >= 0.95 * centre) | self.in_place).to(source.dtype)

    def pair_source(self, images: ImageSource, size: int) -> PairSource:
        return _AppliedPairs(self, images, size)


@attrs.frozen
class _AppliedPairs:
    mechanism: Mechanism
    images: ImageSource
    size: int

    def __call__(self, count: int, generator: torch.Generator) -> Pairs:
        source = self.images.sample(count, self.size, generator)
        params = self.mechanism.sample(count, generator, self.size)
        return Pairs(source, self.mechanism.apply(source, params), params)
