"""How a transformation acts on a capsule's pose. Every action is a product T·A."""

import abc

import attrs
import torch
from torch import Tensor

from mechkit import MatrixMechanism, Mechanism, Space, Task, alters_tone, geometry_of

_PIXELS_IN_A_UNIT = 4 / 28  # of the side, so that poses stay near 1


@attrs.frozen
class Action(abc.ABC):
    space: Space
    """In the pixels of the model's images."""
    size: int

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """How many numbers a capsule gives for its pose."""

    @abc.abstractmethod
    def pose(self, outputs: Tensor) -> Tensor:
        """Those numbers (..., outputs) as a matrix A (..., n, m)."""

    @abc.abstractmethod
    def matrix(self, params: Tensor) -> Tensor:
        """T (B, n, n)."""

    def numbers(self, pose: Tensor) -> Tensor:
        """The inverse of `pose`."""
        return pose.flatten(-2)[..., : self.outputs]


@attrs.frozen
class Add(Action):
    """The parameters are added to as many numbers: (x, y) for a shift, or a light's direction."""

    @property
    def outputs(self) -> int:
        return len(self.space)

    def pose(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs, torch.ones_like(outputs[..., :1])], -1)[..., None]

    def matrix(self, params: Tensor) -> Tensor:
        count = len(self.space)
        matrices = torch.eye(count + 1, device=params.device).repeat(len(params), 1, 1)
        for index, parameter in enumerate(self.space):
            span = (parameter.high - parameter.low) / 4 or 1
            unit = self.size / 28 if parameter.unit == "pixels" else span
            matrices[:, index, count] = (params[:, index] - parameter.identity) / unit
        return matrices


@attrs.frozen
class Multiply(Action):
    """A 3x3 pose is multiplied by the transformation's own matrix, of the plane or of space."""

    transformation: MatrixMechanism

    @property
    def outputs(self) -> int:
        return 9

    def pose(self, outputs: Tensor) -> Tensor:
        return outputs.view(*outputs.shape[:-1], 3, 3)

    def matrix(self, params: Tensor) -> Tensor:
        matrices = self.transformation.matrix(params)
        if isinstance(self.transformation, Mechanism):
            matrices[:, :2, 2] /= _PIXELS_IN_A_UNIT * self.size
            matrices[:, 2, :2] *= _PIXELS_IN_A_UNIT * self.size
        return matrices


@attrs.frozen
class Gain(Action):
    """One number is multiplied by the factor, and then scales what the capsule generates."""

    @property
    def outputs(self) -> int:
        return 1

    def pose(self, outputs: Tensor) -> Tensor:
        return outputs[..., None]

    def matrix(self, params: Tensor) -> Tensor:
        return params[..., None]


def action_for(task: Task) -> Action:
    """Chosen by what the transformation can do, never by its name."""
    transformation, space = task.transformation, task.space
    if isinstance(transformation, Mechanism):
        geometry = geometry_of(transformation)
        if geometry and len(geometry.shifts(space)) == len(space):
            return Add(space, task.size)
        if [p.is_factor for p in space] == [True] and alters_tone(transformation):
            return Gain(space, task.size)
    if hasattr(transformation, "matrix"):
        return Multiply(space, task.size, transformation)  # type: ignore[arg-type]
    return Add(space, task.size)
