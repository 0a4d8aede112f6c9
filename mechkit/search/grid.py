"""How finely a mechanism's poses must be searched, measured from what it does to images."""

import functools
import itertools
import math
from collections.abc import Collection

import attrs
import torch
from torch import Tensor

from mechkit.imaging import Shape, pixel_centres, smooth, standardised
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE, Space

_PROBES = 64
_NUDGE = 0.01
# Radians between a probe and its neighbour on the grid. A rotation then gets steps of about 14°.
_STEP = 0.46


def sobol(count: int, dimensions: int) -> Tensor:
    """Evenly spread points in the unit cube, the same on every call."""
    return torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count)


def probe_images() -> Tensor:
    """Smooth colour blobs on black, the same on every call."""
    shape = DECLARED_SIDE, DECLARED_SIDE
    white = torch.randn(_PROBES, 3, *shape, generator=torch.Generator().manual_seed(0))
    radius = pixel_centres(shape, shape, white.device)[:2].norm(dim=0).view(shape)
    return torch.sigmoid(8 * smooth(white, 2.0)) * torch.sigmoid((11 - radius) / 3)


@attrs.frozen
class Grid:
    """A space, and how many steps a search needs along each of its ranges."""

    space: Space
    steps: tuple[float, ...]
    still: frozenset[str]
    """The parameters that move no pixel."""

    @staticmethod
    @functools.lru_cache(maxsize=64)
    @torch.no_grad()
    def of(mechanism: Mechanism) -> "Grid":
        space, probes = mechanism.space, probe_images()
        unit = sobol(_PROBES, len(space)) * (1 - _NUDGE)

        def look(unit: Tensor) -> Tensor:
            return standardised(mechanism.apply(probes, space.from_unit(unit)).flatten(1))

        start = look(unit)
        turns = [
            (look(unit + nudge) - start).norm(dim=1) for nudge in _NUDGE * torch.eye(len(space))
        ]
        in_place = [part.in_place for part in mechanism.parts for _ in part.parameters]
        # Smooth probes hardly feel a change of focus or tone, but fine features do.
        steps = tuple(
            float(turn.mean()) / _NUDGE / _STEP * (4 if still else 1)
            for turn, still in zip(turns, in_place, strict=True)
        )
        return Grid(space, steps, frozenset(itertools.compress(space.names, in_place)))

    def fitted(self, source: Shape, target: Shape) -> "Grid":
        """The same grid, in the pixels of a pair of images."""
        return attrs.evolve(self, space=self.space.fitted(source, target))

    @property
    def moving(self) -> list[str]:
        return [name for name in self.space.names if name not in self.still]

    def free(self, names: Collection[str], device: torch.device) -> Tensor:
        """Which parameters (P,) are among `names` and not fixed."""
        return torch.tensor([p.name in names and p.low < p.high for p in self.space], device=device)

    def step_sizes(self, device: torch.device) -> Tensor:
        """One step along each parameter (P,), as a share of its range. At most a third."""
        return torch.tensor([1 / max(steps, 3) for steps in self.steps], device=device)

    def counts(self, over: Collection[str], density: float = 1.0) -> list[int]:
        return [
            max(1, math.ceil(steps * density)) if name in over else 1
            for name, steps in zip(self.space.names, self.steps, strict=True)
        ]

    def poses(self, over: Collection[str], limit: int, density: float = 1.0) -> Tensor:
        """At most `limit` poses (A, P) that cover the named parameters, the rest at mid-range."""
        counts = self.counts(over, density)
        if math.prod(counts) > limit:
            unit = sobol(limit, len(counts)).where(torch.tensor(counts) > 1, 0.5)
        else:
            axes = [(torch.arange(count) + 0.5) / count for count in counts]
            unit = torch.cartesian_prod(*axes).view(-1, len(counts))
        return self.space.from_unit(unit)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """How many steps apart two poses are, along the parameter where they differ most."""
        nearest = second + self.space.difference(first, second)
        gap = self.space.to_unit(nearest) - self.space.to_unit(second)
        return (gap.abs() / self.step_sizes(gap.device)).amax(-1)

    def distinct_best(self, params: Tensor, scores: Tensor, count: int, apart: float) -> Tensor:
        """Indices (B, count) of the best of poses (B, K, P), each `apart` steps from the better.

        Where there are too few such poses, the best one is repeated.
        """
        rows = torch.arange(len(params), device=params.device)
        chosen = [scores.argmax(1)]
        for _ in range(min(count, scores.shape[1]) - 1):
            near = self.distance(params, params[rows, chosen[-1], None]) <= apart
            scores = scores.masked_fill(near, -math.inf)
            best = scores.max(1)
            chosen.append(best.indices.where(best.values > -math.inf, chosen[0]))
        return torch.stack(chosen, 1)
