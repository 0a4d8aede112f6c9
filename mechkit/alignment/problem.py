"""What every stage knows of a batch of pairs, whatever features it compares."""

import functools

import attrs
import torch
from torch import Tensor

from mechkit.alignment.direct import Level
from mechkit.alignment.grid import Grid
from mechkit.alignment.levels import RenderedLevel, WarpedLevel
from mechkit.alignment.prepare import MapPairs, Prepared, in_colour
from mechkit.imaging import mean_side
from mechkit.interfaces import LocalFeatures
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import Geometry, geometry_of
from mechkit.mechanisms.motion import Motion
from mechkit.mechanisms.probes import follows_resolution, has_point_map

DIRECT_SIDE = 120
"""Whole images are compared pixel by pixel at up to this mean side."""
LARGE = 90
"""From this mean side, an image has enough cells for its local features to decide."""


@attrs.frozen(slots=False)
class Problem:
    motion: Motion
    grid: Grid
    features: LocalFeatures
    grey: MapPairs
    colour: MapPairs

    @classmethod
    def of(
        cls, mechanism: Mechanism, features: LocalFeatures, sources: Prepared, targets: Prepared
    ) -> "Problem":
        frames = sources.grey.frame, targets.grey.frame
        grey, colour = MapPairs(sources.grey, targets.grey), in_colour(sources, targets)
        return cls(
            Motion(mechanism, *frames), Grid.of(mechanism).fitted(*frames), features, grey, colour
        )

    def select(self, rows: Tensor) -> "Problem":
        return attrs.evolve(self, grey=self.grey.select(rows), colour=self.colour.select(rows))

    @property
    def mechanism(self) -> Mechanism:
        return self.motion.mechanism

    @functools.cached_property
    def geometry(self) -> Geometry | None:
        return geometry_of(self.mechanism)

    @functools.cached_property
    def moving(self) -> Tensor:
        """(P,): the free parameters that move points."""
        return self.grid.free(self.grid.moving, self.grey.device)

    @property
    def can_match(self) -> bool:
        """Cells are too coarse for a change whose lengths are fixed in pixels."""
        mechanism = self.mechanism
        is_smooth = all(
            p.in_place or geometry_of(p) or follows_resolution(p) for p in mechanism.parts
        )
        return bool(self.grid.moving) and is_smooth and has_point_map(mechanism)

    @property
    def is_large(self) -> bool:
        frames = self.motion.source, self.motion.target
        return self.can_match and all(mean_side(f) >= LARGE and min(f) >= LARGE / 2 for f in frames)

    @property
    def tolerance(self) -> float:
        """The mean error, in the target's pixels, that `ok` allows."""
        return max(2.0, 0.003 * max(self.motion.target))

    def resting_pose(self, device: torch.device) -> Tensor:
        """The pose (P,) in range that is nearest to laying one frame on the other."""
        return self.grid.still_pose(device, min(self.motion.target) / min(self.motion.source))

    def level(self, pairs: MapPairs, side: float = DIRECT_SIDE) -> Level:
        """Maps compared through the matrix or, without one, the images through the mechanism."""
        if self.geometry:
            return WarpedLevel(self.geometry, self.grid.space, pairs, side)
        return self.rendered(side)

    def rendered(self, side: float = DIRECT_SIDE, detail: float = 0.6) -> Level:
        return RenderedLevel(self.mechanism, self.grid.space, self.colour, side, detail)
