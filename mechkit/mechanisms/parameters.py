"""Named parameters, and arithmetic on batches of their values."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Self, TypeAlias, TypeVar

import attrs
import torch
from torch import Tensor

from mechkit.errors import MechkitError, unknown_name
from mechkit.imaging import Shape

DECLARED_SIDE = 28
"""Ranges in pixels are declared for an image with this shorter side."""

Ranges: TypeAlias = Mapping[str, tuple[float, float]]
Factor = TypeVar("Factor", float, Tensor | float)

MAX_VALUE = 1e6

_ANY_ZOOM = 15  # from the least to the most
_POWER_OF_LENGTH = {"pixels": 1, "1/pixels": -1}


@attrs.frozen
class Parameter:
    """One number that a mechanism takes.

    `unit` is free text, but four units carry meaning. `pixels` and `1/pixels` follow the size of
    the image. A `factor` is positive and searched on a log scale. `zoom` is the factor that
    magnifies the image, so it also absorbs a difference in size between two images.
    """

    name: str
    low: float = attrs.field(converter=float)
    high: float = attrs.field(converter=float)
    identity: float = attrs.field(default=0.0, converter=float)
    unit: str = ""
    period: float | None = None
    in_true_pixels: bool = attrs.field(default=False, kw_only=True)
    """Whether a zoom's range holds as it stands between two images of unequal size."""

    def __attrs_post_init__(self) -> None:
        subject = f"The range of {self.name!r}, {self.low:g}:{self.high:g},"
        if not (math.isfinite(self.low) and math.isfinite(self.high)):
            raise MechkitError(f"{subject} is not finite. Give two numbers, LOW:HIGH.")
        if self.low > self.high:
            raise MechkitError(f"{subject} is reversed. Write {self.high:g}:{self.low:g}.")
        if self.is_factor and min(self.low, self.identity) <= 0:
            raise MechkitError(f"{subject} and its identity must be above 0: it is a factor.")

    @property
    def can_rest(self) -> bool:
        """Whether its range holds its identity."""
        return self.low <= self.identity <= self.high

    @property
    def is_factor(self) -> bool:
        return self.unit in ("factor", "zoom")


class _Columns(NamedTuple):
    low: Tensor
    high: Tensor
    identity: Tensor
    period: Tensor
    is_factor: Tensor
    origin: Tensor
    span: Tensor


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _columns(parameters: tuple[Parameter, ...], device: torch.device) -> _Columns:
    """Cached, because a copy to a GPU in every training step would stall it."""
    rows = []
    for p in parameters:
        start, end = (math.log(p.low), math.log(p.high)) if p.is_factor else (p.low, p.high)
        rows.append((p.low, p.high, p.identity, p.period or 0.0, p.is_factor, start, end - start))
    return _Columns(*(torch.tensor(column, device=device) for column in zip(*rows, strict=True)))


@attrs.frozen
class Space:
    """An ordered set of parameters. Methods take values shaped (..., P), in natural units."""

    parameters: tuple[Parameter, ...]

    def __len__(self) -> int:
        return len(self.parameters)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.parameters)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(p.name for p in self)

    def index(self, name: str) -> int:
        if name not in self.names:
            raise unknown_name("parameter", name, self.names)
        return self.names.index(name)

    def identity(self, device: torch.device) -> Tensor:
        return _columns(self.parameters, device).identity.clone()

    def named(self, values: Tensor) -> dict[str, float]:
        return dict(zip(self.names, values.tolist(), strict=True))

    def with_ranges(self, ranges: Ranges) -> Self:
        parameters = list(self)
        for name, (low, high) in ranges.items():
            index = self.index(name)
            parameters[index] = attrs.evolve(parameters[index], low=low, high=high)
        return type(self)(tuple(parameters))

    def multipliers(self, length: Factor, zoom: Factor) -> list[Factor]:
        """What each value is multiplied by when the images grow, and the target by `zoom` more."""
        factors: list[Factor] = [length ** _POWER_OF_LENGTH.get(p.unit, 0) for p in self]
        units = [p.unit for p in self]
        if "zoom" in units:
            factors[units.index("zoom")] = zoom
        return factors

    def rescale(self, values: Tensor, length: Tensor | float, zoom: Tensor | float = 1.0) -> Tensor:
        """The same transformation, for images `length` times as large."""
        factors = self.multipliers(length, zoom)
        return torch.stack([v * f for v, f in zip(values.unbind(-1), factors, strict=True)], -1)

    def with_true_zoom(self, names: Collection[str]) -> Self:
        """With the zoom's range in true pixels, if it is among `names`."""
        return type(self)(
            tuple(
                attrs.evolve(p, in_true_pixels=True) if p.unit == "zoom" and p.name in names else p
                for p in self
            )
        )

    def fitted(self, source: Shape, target: Shape) -> Self:
        """These declared ranges, in the pixels of a pair of images."""
        is_true = any(p.in_true_pixels for p in self)
        zoom = 1.0 if is_true else min(target) / min(source)
        factors = self.multipliers(min(target) / DECLARED_SIDE, zoom)
        ranges = {p.name: (p.low * f, p.high * f) for p, f in zip(self, factors, strict=True)}
        for p in self:  # a zoom range that is meant to take anything also takes a part of a field
            if p.unit == "zoom" and p.high >= _ANY_ZOOM * p.low and not is_true:
                low, high = ranges[p.name]
                ranges[p.name] = min(low, max(p.low, 0.8)), max(high, min(p.high, 1.25))
        return self.with_ranges(ranges)

    def declared(self, ranges: Ranges, side: int) -> Ranges:
        """Ranges given in the pixels of an image with this shorter side, as they are declared."""
        for p in self.with_ranges(ranges):  # a mistake is reported in the user's own numbers
            least = 1 / MAX_VALUE if p.is_factor else -MAX_VALUE
            if p.name in ranges and not least <= p.low <= p.high <= MAX_VALUE:
                raise MechkitError(
                    f"The range of {p.name!r}, {p.low:g}:{p.high:g}, is outside the limit of "
                    f"{least:g}:{MAX_VALUE:g}. Narrow it."
                )
        factors = dict(zip(self.names, self.multipliers(DECLARED_SIDE / side, 1.0), strict=True))
        return {name: (a * factors[name], b * factors[name]) for name, (a, b) in ranges.items()}

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Values drawn uniformly, on the generator's device."""
        columns = _columns(self.parameters, generator.device)
        unit = torch.rand(count, len(self), generator=generator, device=generator.device)
        return columns.low.lerp(columns.high, unit)

    def from_unit(self, unit: Tensor) -> Tensor:
        """Map [0, 1] onto each range, factors on a log scale."""
        columns = _columns(self.parameters, unit.device)
        values = columns.origin + unit * columns.span
        return torch.where(columns.is_factor, (values * columns.is_factor).exp(), values)

    def to_unit(self, values: Tensor) -> Tensor:
        columns = _columns(self.parameters, values.device)
        values = torch.where(columns.is_factor, values.clamp(min=1e-6).log(), values)
        return torch.where(columns.span > 0, (values - columns.origin) / columns.span, 0.5)

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """`first - second`, the short way round for periodic parameters."""
        period = _columns(self.parameters, first.device).period
        gap = first - second
        return gap - period * (gap / period.where(period > 0, 1.0)).round()

    def wrap(self, values: Tensor) -> Tensor:
        """Periodic values, brought to within half a period of the middle of their range."""
        columns = _columns(self.parameters, values.device)
        middle = (columns.low + columns.high) / 2
        return torch.where(columns.period > 0, middle + self.difference(values, middle), values)

    def contains(self, values: Tensor, slack: float = 0.0) -> Tensor:
        """Which rows lie in range, give or take `slack` times each range."""
        return ((self.to_unit(self.wrap(values)) - 0.5).abs() <= 0.5 + slack).all(-1)

    def check(self, values: Tensor) -> None:
        """Refuse values that no image can be transformed by."""
        if values.ndim != 2 or values.shape[1] != len(self):
            raise MechkitError(
                f"Expected parameters of shape (B, {len(self)}) for {', '.join(self.names)}, "
                f"not {tuple(values.shape)}."
            )
        for parameter, column in zip(self, values.unbind(1), strict=True):
            if not column.isfinite().all():
                raise MechkitError(f"{parameter.name!r} is NaN or infinite. Give a finite number.")
            if parameter.is_factor and (column <= 0).any():
                raise MechkitError(f"{parameter.name!r} is a factor. Give a value above 0.")
