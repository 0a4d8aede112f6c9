"""Mechanisms made of others, applied in order."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from mechkit.imaging import Shape, shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.matrix import MatrixMechanism, in_pixels
from mechkit.mechanisms.parameters import Parameter, Space
from mechkit.mechanisms.points import PointMap


def compose(*mechanisms: Mechanism) -> Mechanism:
    """The mechanism that applies these in order. Neighbouring matrices resample once."""
    parts = [part for mechanism in mechanisms for part in mechanism.parts]
    if len(parts) == 1:
        return parts[0]
    all_matrices = all(isinstance(part, MatrixMechanism) for part in parts)
    return _MatrixProduct(parts) if all_matrices else _Chain(parts)


def _distinct_parameters(parts: Sequence[Mechanism]) -> Iterator[Parameter]:
    """The first use of a name keeps it; later ones become `swirl.angle`, then `swirl2.angle`."""
    uses: Counter[str] = Counter()
    for part in parts:
        for parameter in part.parameters:
            name = parameter.name
            uses[name] += 1
            if uses[name] > 1:
                qualified = f"{part.name}.{name}"
                uses[qualified] += 1
                name = qualified if uses[qualified] == 1 else f"{part.name}{uses[qualified]}.{name}"
            yield attrs.evolve(parameter, name=name)


def _split(parts: Sequence[Mechanism], params: Tensor) -> list[tuple[Mechanism, Tensor]]:
    columns = params.split([len(part.parameters) for part in parts], -1)
    return list(zip(parts, columns, strict=True))


class _Composite(Mechanism):
    def __init__(self, parts: Sequence[Mechanism]) -> None:
        self._parts = tuple(parts)
        self.name = "+".join(part.name for part in parts)
        self.parameters = tuple(_distinct_parameters(parts))
        self.in_place = all(part.in_place for part in parts)

    @property
    def parts(self) -> tuple[Mechanism, ...]:
        own = iter(self.parameters)  # these hold any ranges changed since composing
        return tuple(
            part.with_ranges(
                {p.name: (q.low, q.high) for p, q in zip(part.parameters, own, strict=False)}
            )
            for part in self._parts
        )

    @property
    def invertible(self) -> bool:
        return all(part.invertible for part in self._parts)


class _MatrixProduct(_Composite, MatrixMechanism):
    def matrix(self, params: Tensor) -> Tensor:
        matrices = [
            part.matrix(own)
            for part, own in _split(self._parts, params)
            if isinstance(part, MatrixMechanism)
        ]
        return functools.reduce(torch.matmul, reversed(matrices))


class _Chain(_Composite):
    def __init__(self, parts: Sequence[Mechanism]) -> None:
        super().__init__(parts)
        self.steps: list[Mechanism] = []
        for is_matrix, group in itertools.groupby(parts, lambda p: isinstance(p, MatrixMechanism)):
            run = list(group)
            self.steps += [compose(*run)] if is_matrix else run
        # The step that changes the frame, when source and target differ in shape.
        self.reframing = min(
            self.steps, key=lambda step: (not isinstance(step, MatrixMechanism), step.in_place)
        )

    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        return self.render(images, params, shape_of(images))

    def unapply(self, images: Tensor, params: Tensor) -> Tensor:
        for step, own in reversed(_split(self.steps, params)):
            images = step.unapply(images, own)
        return images

    def point_map(self, params: Tensor, shape: Shape) -> PointMap:
        maps = [step.point_map(own, shape) for step, own in reversed(_split(self.steps, params))]
        return lambda points: functools.reduce(lambda moved, step: step(moved), maps, points)

    def render(self, images: Tensor, params: Tensor, shape: Shape) -> Tensor:
        for step, own in _split(self.steps, params):
            images = step.render(images, own, self._frame_after(step, images, shape))
        return images

    def restore(self, images: Tensor, params: Tensor, shape: Shape) -> Tensor:
        for step, own in reversed(_split(self.steps, params)):
            images = step.restore(images, own, self._frame_after(step, images, shape))
        return images

    def _frame_after(self, step: Mechanism, images: Tensor, shape: Shape) -> Shape:
        return shape if step is self.reframing else shape_of(images)


@attrs.frozen
class Geometry:
    """The matrix that accounts for all the movement in a mechanism."""

    mechanism: MatrixMechanism
    start: int
    """The column of its first parameter."""

    def matrix(self, params: Tensor) -> Tensor:
        """Matrices (..., 3, 3) about the centres, from the whole mechanism's params (..., P)."""
        own = params[..., self.start : self.start + len(self.mechanism.parameters)]
        return self.mechanism.matrix(own.reshape(-1, own.shape[-1])).view(*own.shape[:-1], 3, 3)

    def pixel_matrix(self, params: Tensor, source: Shape, target: Shape) -> Tensor:
        return in_pixels(self.matrix(params), source, target)

    def shifts(self, space: Space) -> list[str]:
        """The free parameters that only translate, provided that they span the plane."""
        middle = torch.full((len(space) + 1, len(space)), 0.5)
        middle[1:] += torch.eye(len(space)) / 4
        matrices = self.matrix(space.from_unit(middle))
        change = matrices[1:] - matrices[0]
        only_shifts = (change[..., :2] == 0).flatten(1).all(1) & change.flatten(1).any(1)
        if torch.linalg.matrix_rank(change[only_shifts, :2, 2]) < 2:
            return []
        return list(itertools.compress(space.names, only_shifts.tolist()))


def steps_of(mechanism: Mechanism) -> tuple[list[Mechanism], Mechanism]:
    """What it does in turn, each with one resampling, and the step that changes the frame."""
    if isinstance(mechanism, _Chain):
        return mechanism.steps, mechanism.reframing
    return [mechanism], mechanism


def geometry_of(mechanism: Mechanism) -> Geometry | None:
    """The mechanism's one matrix, if nothing else in it moves a pixel."""
    steps, _ = steps_of(mechanism)
    moving = [step for step in steps if not step.in_place]
    if len(moving) != 1 or not isinstance(moving[0], MatrixMechanism):
        return None
    start = sum(len(step.parameters) for step in steps[: steps.index(moving[0])])
    return Geometry(moving[0], start)
