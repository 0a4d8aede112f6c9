"""Prepare: pixels and masks become pyramids of what the other stages compare."""

import math
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.pyramid import Pyramid, WhitenedPyramid
from mechkit.batching import by_octave
from mechkit.imaging import (
    mean_side,
    reduced,
    resize,
    scaled_shape,
    shape_of,
    smooth,
    with_channels,
)
from mechkit.interfaces import Features
from mechkit.mechanisms.matrix import magnification

_FINEST, _COARSEST = 2048, 5
_MOST_DENOISED = 160  # a pyramid averages the noise of larger images away


@attrs.frozen
class Prepared:
    """A batch of images, as they came and in grey of unit variance."""

    colour: Pyramid
    grey: Pyramid
    axis: Tensor | None
    """(B, 1, C): the colour axis that the grey lies along."""

    @classmethod
    def of(
        cls, images: Tensor, mask: Tensor | None = None, like: "Prepared | None" = None
    ) -> "Prepared":
        """A target takes the axis of its source, `like`."""
        frame, images = shape_of(images), reduced(images, _FINEST)
        if mask is not None:
            mask = resize(mask.to(images.dtype), shape_of(images))
            images = _inpainted(images, mask)
        grey, axis = images, None
        if images.shape[1] > 1:
            axis = _principal_axis(images) if like is None or like.axis is None else like.axis
            grey = (axis @ images.flatten(2)).unflatten(2, shape_of(images))
        grey = _without_spikes(grey)
        grey = unit_energy(grey - grey.mean((2, 3), keepdim=True))
        return cls(Pyramid(images, frame, mask), Pyramid(grey, frame, mask), axis)


def _inpainted(images: Tensor, mask: Tensor) -> Tensor:
    """Push-pull interpolation fills what is masked, so that the mask leaves no edge."""
    shape = shape_of(images)
    if max(shape) <= 2:
        return images
    half = scaled_shape(shape, 0.5)
    weight = resize(mask, half)
    coarse = resize(images * mask, half) / weight.clamp(min=1e-6)
    return resize(_inpainted(coarse, (4 * weight).clamp(max=1)), shape).lerp(images, mask)


def _principal_axis(images: Tensor) -> Tensor:
    """The colour axis that varies most, so that hue alone is visible too, by power iteration."""
    stride = max(1, min(shape_of(images)) // 64)
    pixels = images[..., ::stride, ::stride].flatten(2)
    pixels = pixels - pixels.mean(2, keepdim=True)
    spread = pixels @ pixels.mT
    for _ in range(4):
        spread = functional.normalize(spread.flatten(1), eps=1e-30).view_as(spread)
        spread = spread @ spread
    # Of the two directions, the one in which green, red and blue count in that order.
    start = 0.3 * spread[:, :1] + 0.6 * spread[:, 1:2] + 0.1 * spread[:, 2:]
    return functional.normalize(start, dim=2)


def _without_spikes(images: Tensor) -> Tensor:
    """A hot pixel is cut down, or it would be all the contrast that there is."""
    stride = max(1, min(shape_of(images)) // 64)
    values = images[..., ::stride, ::stride].flatten(2)
    high, low = (
        values.topk(2 + values.shape[2] // 1000, 2, way).values[..., -1:, None]
        for way in (True, False)
    )
    room = (4 * (high - low)).where(high > low, torch.inf)
    return images.clamp(low - room, high + room)


def unit_energy(images: Tensor) -> Tensor:
    return images * images.square().mean((2, 3), keepdim=True).clamp(min=1e-18).rsqrt()


@attrs.frozen
class MapPairs:
    """One feature map for each image of some pairs."""

    sources: Pyramid
    targets: Pyramid
    unbounded: bool = False
    """Whether the maps are zero beyond their frames, and not unknown."""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def device(self) -> torch.device:
        return self.targets.images.device

    def each(self, change: Callable[[Pyramid], Pyramid]) -> "MapPairs":
        return MapPairs(change(self.sources), change(self.targets), self.unbounded)

    def select(self, rows: Tensor) -> "MapPairs":
        return self.each(lambda pyramid: pyramid.select(rows))

    def through(self, features: Features) -> tuple[Tensor, "MapPairs"]:
        """The rows that a plugin's features suit, and their maps."""
        both = self.sources, self.targets
        greys = (p.at(p.near(1024 / mean_side(p.frame))) for p in both)
        rows, *maps = features(*(g - g.amin((2, 3), keepdim=True) for g in greys))  # black is 0
        sources, targets = (
            Pyramid(
                unit_energy(own),
                p.frame,
                None if p.mask is None else resize(p.mask[rows], shape_of(own)),
            )
            for own, p in zip(maps, both, strict=True)
        )
        return rows, MapPairs(sources, targets, features.unbounded)

    def whitened(self) -> tuple[Tensor, "MapPairs"]:
        """All the rows, and their local detail."""
        rows = torch.arange(len(self), device=self.device)
        return rows, self.each(lambda p: WhitenedPyramid(p.images, p.frame, p.mask))

    def denoised(self) -> "MapPairs":
        """Smoothed as far as they are grainy: interpolated noise pulls a fit to half pixels."""
        both = self.sources, self.targets
        if (
            self.unbounded
            or max(*shape_of(both[0].images), *shape_of(both[1].images)) > _MOST_DENOISED
        ):
            return self
        ours, theirs = ((p.images - smooth(p.images, 0.7)).abs().mean((1, 2, 3)) for p in both)
        sigma = (1.8 * ours.maximum(theirs).sqrt()).clamp(max=1.5).view(-1, 1, 1, 1)
        sigma = sigma.where(sigma > 0.55, 0.1)
        return self.each(lambda p: Pyramid(smooth(p.images, sigma), p.frame, p.mask))

    def at_source_levels(
        self,
        factor: float,
        matrices: Tensor,
        job: Callable[[float, Tensor | slice], Sequence[Tensor]],
    ) -> Sequence[Tensor]:
        """`job(level, rows)` at the source's level that each pose makes as sharp as the target."""
        finest = 16 * factor * min(self.targets.frame) / min(self.sources.frame)
        # An unreduced target may be sharper than its pitch allows, if it was warped plainly.
        sharpness = factor * (1.3 if factor == 1 else 1)
        whole = 2.0 ** math.ceil(-math.log2(finest))  # any larger share is the same image
        shares = sharpness * magnification(matrices) / finest
        least = _COARSEST / (finest * mean_side(self.sources.frame))
        return by_octave(shares, least, min(1, whole), lambda own, rows: job(finest * own, rows))


def in_colour(sources: Prepared, targets: Prepared) -> MapPairs:
    """The images as they came, or both in grey if either is."""
    both = sources.colour, targets.colour
    channels = min(p.images.shape[1] for p in both)
    return MapPairs(*both).each(
        lambda p: Pyramid(with_channels(p.images, channels), p.frame, p.mask)
    )
