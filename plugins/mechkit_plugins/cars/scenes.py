"""Pairs of stereo views that differ by a known viewpoint or light.

Space has x to the right, y up and z towards the cameras. The two eyes are an image's channels.
"""

import abc
import functools

import numpy as np
import torch
from torch import Tensor

from mechkit import (
    ImageSet,
    ImageSource,
    MechkitError,
    Pairs,
    PairSource,
    Parameter,
    Transformation,
)

_CARS = {"train": 1000, "test": 100}
_VIEWS = 6
_AMBIENT = 0.35


def rotation(angles: Tensor) -> Tensor:
    """Matrices (..., 3, 3) for (yaw, pitch, roll) in degrees, applied in that order."""
    turns = []
    for angle, (i, j) in zip(angles.deg2rad().unbind(-1), ((2, 0), (1, 2), (0, 1)), strict=True):
        turn = torch.eye(3, device=angles.device).repeat(*angle.shape, 1, 1)
        turn[..., i, i] = turn[..., j, j] = angle.cos()
        turn[..., j, i], turn[..., i, j] = angle.sin(), -angle.sin()
        turns.append(turn)
    return turns[2] @ turns[1] @ turns[0]


def _angles(matrices: Tensor) -> Tensor:
    """The inverse of `rotation`."""
    yaw = torch.atan2(-matrices[..., 2, 0], matrices[..., 2, 2])
    roll = torch.atan2(-matrices[..., 0, 1], matrices[..., 1, 1])
    return torch.stack([yaw, matrices[..., 2, 1].asin(), roll], -1).rad2deg()


def _light(surfaces: Tensor, direction: Tensor) -> Tensor:
    """Images (B, 2, H, W) of surfaces, lit from (B, 2) degrees to the right and above."""
    across, up = direction.deg2rad().unbind(1)
    ray = torch.stack([across.sin() * up.cos(), up.sin(), across.cos() * up.cos()], 1)
    planes = surfaces / 127
    direct = torch.einsum("bepyx,bp->beyx", planes[:, :, :3], ray).clamp(min=0)
    return (_AMBIENT * planes[:, :, 3] + (1 - _AMBIENT) * direct).clamp(0, 1)


def _draw_lights(count: int, generator: torch.Generator) -> Tensor:
    unit = torch.rand(count, 2, generator=generator, device=generator.device)
    return torch.stack([60 * unit[:, 0] - 30, 15 + 30 * unit[:, 1]], 1)


class Cars(ImageSet):
    """Random cars; no car is in both splits. As an image, a car is its two views side by side."""

    def __init__(self, split: str) -> None:
        super().__init__()
        self.name, self._split = f"cars:{split}", split
        self.names = [f"{self.name}#{index}" for index in range(_CARS[split])]
        self.labels = [None] * len(self)

    def views(self, index: int, size: int, turns: Tensor) -> Tensor:
        """Surfaces of one car, from its own standpoint turned by each of (V, 3, 3), as int8."""
        try:
            from mechkit_plugins.cars.studio import Car
        except ImportError as error:
            raise MechkitError(
                f"Rendering cars needs {error.name}. Install mechkit-vision with its `cars` extra."
            ) from None
        rng = np.random.default_rng([list(_CARS).index(self._split), index])
        standpoint = rotation(torch.tensor([rng.uniform(-180, 180), rng.uniform(12, 28), 0]))
        surfaces = Car(rng).surfaces((turns @ standpoint).numpy(), size)
        return torch.from_numpy(127 * surfaces).round().to(torch.int8)

    def read(self, index: int) -> Tensor:
        eyes = _light(self.views(index, 96, torch.eye(3)[None]), torch.tensor([[0.0, 30.0]]))[0]
        return torch.cat(list(eyes), 1)[None]

    def thinned(self, most: int) -> ImageSet:
        return self

    def hold_out(self) -> tuple[ImageSet, ImageSet | None]:
        return self, Cars("test") if self._split == "train" else None


class _SceneChange(Transformation):
    """Ray casting is slow, so each car is cast from a few nearby viewpoints once, and lit anew."""

    def channels_of(self, images: ImageSource, size: int) -> int:
        return 2

    def pair_source(self, images: ImageSource, size: int) -> PairSource:
        if not isinstance(images, Cars):
            raise MechkitError(f"{self.name!r} needs 3-D shapes. Add --data cars.")

        @functools.cache
        def cast(device: torch.device) -> tuple[Tensor, Tensor]:
            turns = rotation(self._turns(len(images) * _VIEWS)).view(len(images), _VIEWS, 3, 3)
            surfaces = torch.stack([images.views(i, size, own) for i, own in enumerate(turns)])
            return surfaces.to(device), turns.to(device)

        def draw(count: int, generator: torch.Generator) -> Pairs:
            surfaces, turns = cast(generator.device)
            car, first, onward = (
                torch.randint(top, (count,), generator=generator, device=generator.device)
                for top in (len(images), _VIEWS, _VIEWS - 1)
            )
            second = (first + 1 + onward) % _VIEWS
            turn = turns[car, second] @ turns[car, first].mT
            return self._pair(surfaces[car, first], surfaces[car, second], turn, generator)

        return draw

    @abc.abstractmethod
    def _turns(self, count: int) -> Tensor:
        """Angles (count, 3) of the views about each car's standpoint."""

    @abc.abstractmethod
    def _pair(
        self, first: Tensor, second: Tensor, turn: Tensor, generator: torch.Generator
    ) -> Pairs:
        """Pairs from the surfaces of two views, which `turn` relates."""


class Viewpoint(_SceneChange):
    """The car turns in front of the cameras."""

    name = "viewpoint"
    parameters = (
        Parameter("yaw", -30, 30, unit="degrees"),
        Parameter("pitch", -20, 20, unit="degrees"),
        Parameter("roll", -20, 20, unit="degrees"),
    )

    def matrix(self, params: Tensor) -> Tensor:
        return rotation(params)

    def _turns(self, count: int) -> Tensor:
        return self.sample(count, torch.Generator().manual_seed(0)) / 2

    def _pair(
        self, first: Tensor, second: Tensor, turn: Tensor, generator: torch.Generator
    ) -> Pairs:
        light = _draw_lights(len(first), generator)
        return Pairs(_light(first, light), _light(second, light), _angles(turn))


class Lighting(_SceneChange):
    """The light moves, and the car stays."""

    name = "lighting"
    parameters = (
        Parameter("azimuth", -60, 60, unit="degrees"),
        Parameter("elevation", -30, 30, unit="degrees"),
    )

    def _turns(self, count: int) -> Tensor:
        return Viewpoint()._turns(count)

    def _pair(
        self, first: Tensor, second: Tensor, turn: Tensor, generator: torch.Generator
    ) -> Pairs:
        light, params = _draw_lights(len(first), generator), self.sample(len(first), generator)
        return Pairs(_light(first, light), _light(first, light + params), params)
