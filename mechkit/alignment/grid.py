"""How finely a mechanism's poses must be searched, measured from what it does to images."""

import functools
import itertools
import math
from collections.abc import Collection

import attrs
import torch
from torch import Tensor

from mechkit.batching import constant
from mechkit.imaging import Shape, standardised
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE, Space
from mechkit.mechanisms.points import lattice
from mechkit.mechanisms.probes import probe_images, sobol

NEAR = 5.3
"""Within this many steps of the identity, most of an image stays in view."""

_NUDGE = 0.01
# Radians between a probe and its neighbour on the grid. A rotation then gets steps of about 14°.
_STEP = 0.46


@attrs.frozen
class Grid:
    """A space, and how many steps a search needs along each of its ranges."""

    space: Space
    steps: tuple[float, ...]
    still: frozenset[str]
    """The parameters that move no pixel."""
    distorting: frozenset[str] = frozenset()
    """Those that change shapes, as a shear does and a turn does not."""
    shifts: frozenset[str] = frozenset()
    """Those that only translate."""

    @staticmethod
    @functools.lru_cache(maxsize=64)
    @torch.no_grad()
    def of(mechanism: Mechanism) -> "Grid":
        space, probes = mechanism.space, probe_images()
        spread = sobol(len(probes), len(space)) * (1 - _NUDGE)
        still = space.to_unit(space.identity(spread.device)).clamp(0, 1)

        def measure(share: float) -> list[float]:
            """Steps for each whole range, judged in this share of it about the identity."""
            unit = still.lerp(spread, share)

            def look(unit: Tensor) -> Tensor:
                return standardised(mechanism.apply(probes, space.from_unit(unit)).flatten(1))

            start, nudge = look(unit), _NUDGE * share
            turns = [
                (look(unit + way) - start).norm(dim=1) for way in nudge * torch.eye(len(space))
            ]
            return [float(turn.mean()) / nudge / _STEP for turn in turns]

        # Far out in a wide range, a probe would have left the frame and show nothing.
        widest = max(n * (not p.period) for n, p in zip(measure(0.05), space, strict=True))
        found = measure(1.0 if widest <= 3 * NEAR else NEAR / widest)
        in_place = [part.in_place for part in mechanism.parts for _ in part.parameters]
        # Smooth probes hardly feel a change of focus or tone, but fine features do.
        steps = tuple(n * (4 if stays else 1) for n, stays in zip(found, in_place, strict=True))
        kinds = in_place, *_kinds(mechanism)
        return Grid(space, steps, *(frozenset(itertools.compress(space.names, k)) for k in kinds))

    def fitted(self, source: Shape, target: Shape) -> "Grid":
        """The same grid, in the pixels of a pair of images."""
        return attrs.evolve(self, space=self.space.fitted(source, target))

    @property
    def moving(self) -> list[str]:
        return [name for name in self.space.names if name not in self.still]

    def free(self, names: Collection[str], device: torch.device) -> Tensor:
        """Which parameters (P,) are among `names` and not fixed."""
        return constant([p.name in names and p.low < p.high for p in self.space], device)

    def step_sizes(self, device: torch.device) -> Tensor:
        """One step along each parameter (P,), as a share of its range. At most a third."""
        return constant([1 / max(steps, 3) for steps in self.steps], device)

    def still_pose(self, device: torch.device, zoom: float = 1.0) -> Tensor:
        """The pose (P,) in range that is nearest to changing nothing, but for this `zoom`."""
        space = self.space
        values = [p.identity * f for p, f in zip(space, space.multipliers(1.0, zoom), strict=True)]
        return space.to_unit(constant(values, device)).clamp(0, 1)

    def stiffness(self, device: torch.device) -> Tensor:
        """Squared steps for each squared range (P,) of the distorting parameters; else 0."""
        return self.free(self.distorting, device) / self.step_sizes(device).square()

    def near(self, centre: Tensor, steps: float, names: Collection[str] | None = None) -> "Grid":
        """With the named ranges cut to within `steps` of the pose `centre` (P,).

        By default, those are all that have no period.
        """
        names = [p.name for p in self.space if not p.period] if names is None else names
        reach = (steps / torch.tensor(self.steps).clamp(min=1e-3)).where(
            self.free(names, centre.device), 1
        )
        ends = torch.stack([centre - reach, centre + reach]).clamp(0, 1)
        ranges = dict(zip(self.space.names, self.space.from_unit(ends).T.tolist(), strict=True))
        counts = torch.tensor(self.steps) * (ends[1] - ends[0])
        space = self.space.with_ranges({name: (low, high) for name, (low, high) in ranges.items()})
        return attrs.evolve(self, space=space, steps=tuple(counts.tolist()))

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

    def starts(self, limit: int) -> Tensor:
        """Poses (A, P) from which a fit to matches converges: no shift, and a distortion only if
        there is nothing else."""
        turning = set(self.moving) - self.shifts
        over = turning - self.distorting or turning
        unit = self.space.to_unit(self.poses(over, limit, 0.5))
        return unit.where(self.free(over, unit.device), self.still_pose(unit.device))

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


def _kinds(mechanism: Mechanism) -> tuple[list[bool], list[bool]]:
    """Which parameters distort and which only shift, from what each alone does to some points."""
    space, shape = mechanism.space, (DECLARED_SIDE, DECLARED_SIDE)
    still = space.identity(torch.device("cpu"))
    nudge = 0.02 * (space.from_unit(torch.ones_like(still)) - space.from_unit(0 * still))
    points = lattice((3, 3), shape, still)
    moves = (mechanism.point_map(still + nudge.diag(), shape)(points) - points).nan_to_num()
    before, change = (torch.complex(x[:, 0], x[:, 1]) for x in (points, moves))
    size, change = change.norm(dim=1), change - change.mean(1, keepdim=True)
    similar = before * (change * before.conj()).sum(1, keepdim=True) / before.norm().square()
    return ((change - similar).norm(dim=1) > 0.01 * size).tolist(), (
        change.norm(dim=1) < 0.01 * size
    ).tolist()
