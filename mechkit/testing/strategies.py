"""Hypothesis strategies for images and parameters. They draw values, so failures shrink."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import attrs
import torch
from hypothesis import strategies as st
from torch import Tensor

from mechkit.imaging import Shape, smooth
from mechkit.mechanisms.base import Transformation
from mechkit.mechanisms.parameters import DECLARED_SIDE, Parameter

Pattern: TypeAlias = Literal["smooth", "noise", "black", "white"]
PATTERNS: tuple[Pattern, ...] = ("smooth", "noise", "black", "white")


@attrs.frozen
class Picture:
    """A recipe for images, short enough to read in a counter-example."""

    pattern: Pattern = "smooth"
    channels: int = 1
    height: int = DECLARED_SIDE
    width: int = DECLARED_SIDE
    seed: int = 0

    @property
    def shape(self) -> Shape:
        return self.height, self.width

    def render(self, count: int = 1) -> Tensor:
        """Images (count, C, H, W). Smooth ones stay dim, so that a gain does not clip them."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.rand(count, self.channels, *self.shape, generator=generator)
        if self.pattern != "smooth":
            return {"noise": noise, "black": 0 * noise, "white": 0 * noise + 1}[self.pattern]
        waves = smooth(noise, min(self.shape) / 9)
        low, high = waves.amin((2, 3), keepdim=True), waves.amax((2, 3), keepdim=True)
        return 0.1 + 0.5 * (waves - low) / (high - low)


def pictures(
    patterns: Sequence[Pattern] = PATTERNS, min_side: int = 8, max_side: int = 40
) -> st.SearchStrategy[Picture]:
    """Recipes for grey and colour images of any proportions."""
    side = st.integers(min_side, max_side)
    channels = st.sampled_from([1, 3])
    return st.builds(Picture, st.sampled_from(patterns), channels, side, side, st.integers(0, 99))


def images(
    count: int = 1, patterns: Sequence[Pattern] = PATTERNS, min_side: int = 8, max_side: int = 40
) -> st.SearchStrategy[Tensor]:
    """Batches (count, C, H, W) in [0, 1]."""
    return pictures(patterns, min_side, max_side).map(lambda picture: picture.render(count))


def _values(parameter: Parameter) -> st.SearchStrategy[float]:
    """Drawn as an offset from the identity, which is what a failure then shrinks towards."""
    low, high = parameter.low, parameter.high
    origin = min(max(parameter.identity, low), high)
    offsets = st.floats(low - origin, high - origin, allow_subnormal=False)
    return offsets.map(lambda offset: min(max(origin + offset, low), high))


def named_parameters(
    mechanism: Transformation, side: int = DECLARED_SIDE
) -> st.SearchStrategy[dict[str, float]]:
    """A value in range for each parameter, for images with this shorter side."""
    space = mechanism.space.fitted((side, side), (side, side))
    values = st.tuples(*map(_values, space))
    return values.map(lambda row: dict(zip(space.names, row, strict=True)))


def parameters(
    mechanism: Transformation, count: int = 1, side: int = DECLARED_SIDE
) -> st.SearchStrategy[Tensor]:
    """Batches (count, P) in range, for images with this shorter side."""
    rows = st.lists(named_parameters(mechanism, side), min_size=count, max_size=count)
    return rows.map(lambda drawn: torch.tensor([list(row.values()) for row in drawn]))


@attrs.frozen
class Case:
    """Images, and a row of parameters for each that suits their size."""

    picture: Picture
    values: list[dict[str, float]]

    @property
    def images(self) -> Tensor:
        return self.picture.render(len(self.values))

    @property
    def params(self) -> Tensor:
        return torch.tensor([list(row.values()) for row in self.values])


@st.composite
def cases(
    draw: st.DrawFn,
    mechanism: Transformation,
    count: int = 1,
    patterns: Sequence[Pattern] = PATTERNS,
    min_side: int = 8,
) -> Case:
    picture = draw(pictures(patterns, min_side))
    rows = named_parameters(mechanism, min(picture.shape))
    return Case(picture, [draw(rows) for _ in range(count)])
