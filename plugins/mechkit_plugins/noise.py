"""Images made from random numbers alone, on the generator's device."""

import math

import attrs
import torch
from torch import Tensor

from mechkit import DataSource, ImageSet, MechkitError, ProceduralImages, hookimpl


@attrs.frozen
class _Painter:
    """Paints `count` images. Lengths are in pixels of a 28 px image, whatever the `size`."""

    count: int
    size: int
    generator: torch.Generator

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """One value for each image, or an array of `shape` for each."""
        values = torch.empty(self.count, *(shape or (1, 1, 1)), device=self.generator.device)
        return values.uniform_(low, high, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(
            self.count, *shape, generator=self.generator, device=self.generator.device
        )

    def axis(self, count: int) -> Tensor:
        return torch.linspace(-1, 1, count, device=self.generator.device)

    def field(self, finest: float, coarsest: float) -> Tensor:
        """Gaussian noise of unit variance, smoothed over a random length."""
        sigma = self.uniform(math.log(finest), math.log(coarsest)).exp()
        knots = min(self.size, math.ceil(28 / finest) + 1)
        distance = 14 * (self.axis(self.size)[:, None] - self.axis(knots))
        kernel = _bell(distance / sigma)
        kernel = kernel / kernel.norm(dim=-1, keepdim=True)
        smoothed: Tensor = kernel @ self.normal(1, knots, knots) @ kernel.mT
        return smoothed

    def envelope(self, low: float, high: float) -> Tensor:
        radius = self.axis(self.size).hypot(self.axis(self.size)[:, None])
        return ((self.uniform(low, high) + 0.18 * self.field(3, 7) - radius) * 9 + 0.5).clamp(0, 1)

    def strokes(self) -> Tensor:
        """Up to three curves of a pen, with bends, waves and corners."""
        curves, points, nib = 3, 24, 0.07
        time = (self.axis(points) + 1) / 2
        wave = (2 * math.pi * (time + self.uniform(0, 1, curves, 1))).sin()
        heading = (
            self.uniform(0, 2 * math.pi, curves, 1)
            + 3 * self.normal(curves, 1) * time
            + 0.7 * self.normal(curves, 1) * wave * (self.uniform(0, 1, curves, 1) < 0.6)
            + 1.5 * self.normal(curves, 1) * (time > self.uniform(0, 2, curves, 1))
        )
        stride = self.uniform(0.5, 2.1, curves, 1) / points
        path = (torch.stack([heading.cos(), heading.sin()], 1) * stride[:, None]).cumsum(-1)
        path = path - path.mean(-1, keepdim=True) + 0.22 * self.normal(2, curves, 1)
        drawn = self.uniform(0, 1, curves, 1) < (0.67 - 0.35 * self.axis(curves))[:, None]
        path = path.where(drawn[:, None], path[:, :, :1]).flatten(2)
        low, high = path.aminmax(dim=-1, keepdim=True)
        zoom = self.uniform(1.1, 1.6, 1, 1) / (high - low).amax(1, keepdim=True)
        path = (path - (low + high) / 2) * zoom
        # A Gaussian dab at each point is a product of two profiles, so all dabs are one matmul.
        rows, columns = _bell((self.axis(self.size) - path[..., None]) / nib).unbind(1)
        load = (drawn * stride * zoom).repeat_interleave(points, 1) / (2.5 * nib)
        density = ((rows * load).mT @ columns)[:, None]
        level = self.uniform(0.15, 0.65)
        return ((density - level) / (1.2 * level) + 0.5).clamp(0, 1)

    def texture(self) -> Tensor:
        """Shading, grain and patches."""
        tone = self.uniform(0.3, 0.85) + self.uniform(0, 0.2) * self.field(2, 8)
        tone = tone + self.uniform(0, 0.4).square() * self.field(0.4, 1.5)
        for _ in range(2):
            patches = (6 * (self.field(1.5, 6) - self.uniform(0, 1.2))).clamp(0, 1)
            tone = tone + self.uniform(-0.35, 0.35) * patches
        return tone.clamp(0.05, 1)

    def blobs(self) -> Tensor:
        body = (5 * (self.field(2.5, 7) + self.uniform(0, 1.6))).clamp(0, 1)
        return body * self.envelope(0.65, 1.05) * self.texture()

    def slabs(self) -> Tensor:
        """A shape with straight edges, and two smaller ones joined to it or cut from it."""
        x, y = self.axis(self.size), self.axis(self.size)[:, None]
        heading = self.uniform(0, 2 * math.pi)

        def slab(heading: Tensor, spread: float, widest: float) -> Tensor:
            right, down = (axis - spread * self.normal(1, 1, 1) for axis in (x, y))
            along = right * heading.cos() + down * heading.sin()
            across = down * heading.cos() - right * heading.sin()
            width = self.uniform(0.1, widest) + 0.15 * self.normal(1, 1, 1) * along
            depth = torch.minimum(self.uniform(0.3, 0.95) - along.abs(), width - across.abs())
            return (14 * (depth + 0.04 * self.field(2, 5)) + 0.5).clamp(0, 1)

        body = slab(heading, 0.08, 0.7)
        for _ in range(2):
            heading = heading + 0.5 * self.normal(1, 1, 1) * (self.uniform(0, 1) < 0.6)
            part = slab(heading, 0.3, 0.4)
            joined = body.maximum(part * self.uniform(0.7, 1))
            body = joined.where(self.uniform(0, 1) < 0.7, body * (1 - part * self.uniform(0, 1)))
        return body * self.texture()

    def tinted(self, images: Tensor, share: float) -> Tensor:
        saturation = self.uniform(0, 0.5) * (self.uniform(0, 1) < share)
        return (images * (1 + saturation * self.normal(3, 1, 1))).clamp(0, 1)

    def scenes(self) -> Tensor:
        """Two coloured textures that fill the frame."""
        first, second = (self.tinted(self.texture() * self.uniform(0.3, 1), 0.8) for _ in range(2))
        return first.lerp(second, (5 * self.field(2.5, 7) + 0.5).clamp(0, 1))


def _bell(distance: Tensor) -> Tensor:
    # The cap keeps denormal numbers, which are very slow, out of the products.
    return (distance.square() / -2).clamp(min=-20).exp()


def figures(count: int, size: int, generator: torch.Generator) -> Tensor:
    """At least `count` strokes, blobs and slabs (N, 1, size, size), light on black."""
    strokes, blobs, slabs = (
        _Painter(math.ceil(share * count / 18), size, generator) for share in (13, 2, 3)
    )
    return torch.cat([strokes.strokes(), blobs.blobs(), slabs.slabs()])


def scenes(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Coloured textures (count, 3, size, size) that fill the frame."""
    return _Painter(count, size, generator).scenes()


def noise(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Figures and scenes (count, 3, size, size), in both polarities."""
    drawn = figures(math.ceil(0.9 * count), size, generator)
    finish = _Painter(len(drawn), size, generator)
    drawn = finish.tinted(drawn, 0.2)
    drawn = drawn.where(finish.uniform(0, 1) > 0.06, 1 - drawn)
    images = torch.cat([drawn, scenes(math.ceil(0.1 * count), size, generator)])
    return images[torch.randperm(len(images), generator=generator, device=generator.device)[:count]]


def _open_noise(option: str) -> ImageSet:
    if option:
        raise MechkitError(f"`noise` has no part {option!r}. Write `noise` alone.")
    return ProceduralImages("noise", noise)


def _open_bernoulli(option: str) -> ImageSet:
    """Independent black and white pixels. `bernoulli:0.5` sets the share of white."""
    try:
        white = float(option or 0.3)
    except ValueError:
        white = math.nan
    if not 0 < white < 1:
        raise MechkitError(f"{option!r} is not a share of white pixels. Write `bernoulli:0.3`.")

    def draw(count: int, size: int, generator: torch.Generator) -> Tensor:
        return (_Painter(count, size, generator).uniform(0, 1, 1, size, size) < white).float()

    return ProceduralImages(f"bernoulli:{white:g}", draw, is_texture=True)


@hookimpl
def mechkit_data_sources() -> list[DataSource]:
    return [DataSource("noise", _open_noise), DataSource("bernoulli", _open_bernoulli)]
