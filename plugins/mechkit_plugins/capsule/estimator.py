"""Parameters from the poses that the capsules give two images."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from mechkit import Grid, Mechanism, Space
from mechkit_plugins.capsule.network import CapsuleNetwork, act

_NUDGE = 0.02
_LONGEST_STEP = 0.15


@attrs.frozen
class PoseEstimator:
    """Finds the action that best takes the source's poses to the target's.

    A capsule follows a large change only in part. So given the `mechanism`, the estimate is then
    corrected until the transformed source itself has the target's poses. That is a search, which
    works in part on any weights: without it, the estimate shows what the poses have learned.
    """

    network: CapsuleNetwork
    space: Space
    mechanism: Mechanism | None = None

    def __call__(self, sources: Tensor, targets: Tensor) -> Tensor:
        start, end = self.network.recognise(sources), self.network.recognise(targets)
        weight = (start.presence * end.presence).sqrt()[..., None, None]
        before, goal = weight * start.pose, weight * end.pose

        def acted(params: Tensor) -> Tensor:
            return act(self.network.action.matrix(params), before)

        unit = self._fit(acted, goal, self._best_of_bank(before, goal), 2)
        if mechanism := self.mechanism:

            def seen(params: Tensor) -> Tensor:
                return weight * self.network.recognise(mechanism.apply(sources, params)).pose

            unit = self._fit(seen, goal, unit, 3)
        return self.space.from_unit(unit)

    def _best_of_bank(self, before: Tensor, goal: Tensor) -> Tensor:
        """Summed over capsules, |T·A - G|² is tr(T'T·AA') - 2 tr(T·AG') and a constant."""
        grid = Grid(self.space, (8,) * len(self.space), frozenset())
        bank = grid.poses(self.space.names, 256).to(before.device)
        matrices = self.network.action.matrix(bank)
        spread, pull = (
            torch.einsum("bkim,bkjm->bij", x, before).flatten(1) for x in (before, goal)
        )
        costs = spread @ (matrices.mT @ matrices).flatten(1).T - 2 * pull @ matrices.flatten(1).T
        return self.space.to_unit(bank[costs.argmin(1)])

    def _fit(
        self, poses: Callable[[Tensor], Tensor], goal: Tensor, unit: Tensor, steps: int
    ) -> Tensor:
        """Gauss-Newton steps that bring `poses(params)` to the goal."""
        identity = torch.eye(len(self.space), device=unit.device)
        for _ in range(steps):
            nudge = torch.where(unit > 0.5, -_NUDGE, _NUDGE)
            tried = [unit, *(unit + nudge * axis for axis in identity)]
            found = torch.stack([poses(self.space.from_unit(u)).flatten(1) for u in tried], 1)
            slopes = (found[:, 1:] - found[:, :1]) / nudge[..., None]
            right = slopes @ (goal.flatten(1) - found[:, 0])[..., None]
            step = torch.linalg.solve_ex(slopes @ slopes.mT + 1e-6 * identity, right).result[..., 0]
            unit = (unit + step.nan_to_num().clamp(-_LONGEST_STEP, _LONGEST_STEP)).clamp(0, 1)
        return unit
