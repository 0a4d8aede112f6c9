"""Capsules whose one number learns how bright their entity is, apart from whether it is there."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mechkit_plugins.capsule.network import CapsuleNetwork, Capsules, act

_PRESENCE_WEIGHT = 0.2
_PRESENCE_DEVIATION = 0.2


class BrightnessNetwork(CapsuleNetwork):
    """The number is multiplied by the gain, and then scales what the capsule draws."""

    draws_from_pose = False
    levelled = False
    """True for the weights of mechkit 0.1, which rely on a measured level and never learned it."""

    def recognise(self, images: Tensor) -> Capsules:
        if self.levelled:
            level = images.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-4)
            found = super().recognise(0.3 * images / level)
            return found._replace(pose=(3 + 2 * found.pose.sigmoid()) * level)
        found = super().recognise(images)
        return found._replace(pose=functional.softplus(found.pose))

    def generate(self, capsules: Capsules, matrices: Tensor) -> Tensor:
        numbers = self.action.numbers(act(matrices, capsules.pose))
        return self._draw(capsules.spare, capsules.presence[..., None] * numbers)

    def disagreement(self, before: Capsules, after: Capsules, matrices: Tensor) -> Tensor:
        """The image needs only the product of number and presence, so this tells them apart.

        Misses are absolute, not squared, because a clipped target hides most of its gain.
        """
        moved = act(matrices, before.pose)
        miss = ((moved - after.pose).abs() / (moved + after.pose + 1e-6)).mean()
        drift = (before.presence - after.presence).abs().mean()
        # A constant presence would never drift, so it must vary between images, as in VICReg.
        deviation = (before.presence.var(0, correction=0) + 1e-6).sqrt()
        sameness = (_PRESENCE_DEVIATION - deviation).relu().mean()
        return miss + _PRESENCE_WEIGHT * (drift + sameness)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.levelled)

    def set_extra_state(self, state: Tensor) -> None:
        self.levelled = bool(state)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # The migration: only a file from mechkit 0.1 does not say which kind it is.
        state_dict.setdefault(f"{prefix}_extra_state", torch.tensor(True))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
