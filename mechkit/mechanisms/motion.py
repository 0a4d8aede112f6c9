"""How any mechanism moves points between two frames."""

import functools

import attrs
import torch
from torch import Tensor

from mechkit.imaging import Shape, mean_side, scaled_shape
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of, steps_of
from mechkit.mechanisms.matrix import MatrixMechanism, projected
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.mechanisms.points import PointMap, inverted, times
from mechkit.mechanisms.probes import follows_resolution

_FINEST_TRACE = 256
_PIXELS_TRACED = 2**20


@attrs.frozen
class Motion:
    """Parameters (M, P) are in the target's pixels, and points about each frame's centre."""

    mechanism: Mechanism
    source: Shape
    target: Shape

    def to_source(self, params: Tensor) -> PointMap:
        steps, reframing = steps_of(self.mechanism)
        columns = params.split([len(step.parameters) for step in steps], 1)
        maps, frame = [], self.target
        for step, own in zip(steps[::-1], columns[::-1], strict=True):
            maps.append(_point_map(step, own, frame))
            if step is reframing:
                frame = self.source
                if not isinstance(step, MatrixMechanism):  # it acts on a resized source
                    across, down = frame[1] / self.target[1], frame[0] / self.target[0]
                    maps.append(functools.partial(times, x=across, y=down))
        return lambda points: functools.reduce(lambda moved, step: step(moved), maps, points)

    def to_target(self, params: Tensor) -> PointMap:
        if geometry := geometry_of(self.mechanism):
            return functools.partial(projected, geometry.matrix(params))
        return inverted(self.to_source(params), self.target, self.source)

    def map_pixels(self, params: Tensor, pixels: Tensor, inverse: bool = False) -> Tensor:
        """Where pixels (..., 2) of the source lie in the target, by params (P,); or the reverse."""
        frames = (self.target, self.source) if inverse else (self.source, self.target)
        leave, enter = ((pixels.new_tensor(frame[::-1]) - 1) / 2 for frame in frames)
        point_map = (self.to_source if inverse else self.to_target)(params[None].to(pixels))
        return point_map((pixels - leave).reshape(1, -1, 2).mT).mT.reshape(pixels.shape) + enter


def _point_map(step: Mechanism, params: Tensor, frame: Shape) -> PointMap:
    """A map that must be measured is smooth, so a reduced frame measures it well."""
    is_measured = type(step).point_map is Mechanism.point_map and not step.in_place
    side = max(DECLARED_SIDE, min(_FINEST_TRACE, (_PIXELS_TRACED / max(1, len(params))) ** 0.5))
    if not is_measured or mean_side(frame) <= side or not follows_resolution(step):
        return step.point_map(params, frame)
    factor = max(2, round(min(frame) * side / mean_side(frame))) / min(frame)
    small = step.point_map(step.space.rescale(params, factor), scaled_shape(frame, factor))
    return lambda points: small(points * factor) / factor


def local_maps(point_map: PointMap, points: Tensor) -> tuple[Tensor, Tensor]:
    """Where points (1, 2, N) land (M, 2, N), and the map's derivative there (M, 2, 2, N)."""
    nudges = torch.eye(3, device=points.device)[1:, :, None]
    here, *beside = point_map((points[:, :, None] + nudges).flatten(2)).chunk(3, 2)
    return here, torch.stack(beside, 2) - here[:, :, None]


def determinant(maps: Tensor) -> Tensor:
    """Of matrices (..., 2, 2, N)."""
    return maps[..., 0, 0, :] * maps[..., 1, 1, :] - maps[..., 0, 1, :] * maps[..., 1, 0, :]


def inverse_of(maps: Tensor) -> Tensor:
    """Of matrices (2, 2, N)."""
    a, b, c, d = maps.flatten(0, 1).unbind()
    return torch.stack([d, -b, -c, a]).view_as(maps) / (a * d - b * c)
