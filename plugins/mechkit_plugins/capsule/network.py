"""Capsules: recognition units, a pose and a presence, a known action, generation units."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from mechkit_plugins.capsule.actions import Action

_FIELD, _PATCH, _STRIDE = 11, 22, 3


@attrs.frozen
class Sizes:
    """With no count of `capsules`, they lie on a grid and each sees and draws only a patch."""

    capsules: int | None
    recognition: Sequence[int]
    generation: int
    spare: int = 0
    """Numbers that a capsule passes on untouched, where its pose alone could describe nothing."""


class Capsules(NamedTuple):
    """What K capsules make of B images."""

    pose: Tensor
    """(B, K, n, m)"""
    presence: Tensor
    """(B, K)"""
    spare: Tensor


class _Layer(nn.Module):
    """A linear layer of its own for every capsule: (K, B, before) to (K, B, after)."""

    def __init__(self, capsules: int, before: int, after: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(capsules, before, after) * gain / before**0.5)
        self.bias = nn.Parameter(torch.zeros(capsules, 1, after))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


class _WholeImage(nn.Module):
    """Every capsule sees, and adds to, all of the image. Its units are logistic."""

    def __init__(self, capsules: int, seen: int, drawn: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.capsules, self._shape, pixels = capsules, shape, torch.Size(shape).numel()
        self.inward, self.outward = (
            nn.Linear(pixels, capsules * seen),
            nn.Linear(capsules * drawn, pixels),
        )
        self.activation = nn.Sigmoid()

    def look(self, images: Tensor) -> Tensor:
        sums: Tensor = self.inward(images.flatten(1))
        return sums.view(len(images), self.capsules, -1).transpose(0, 1)

    def draw(self, units: Tensor) -> Tensor:
        sums: Tensor = self.outward(units.transpose(0, 1).flatten(1))
        return sums.view(-1, *self._shape)


class _Patches(nn.Module):
    """Each capsule sees 11x11 pixels and adds to the 22x22 around them. Its units are rectified."""

    def __init__(self, seen: int, drawn: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, self._size, _ = shape
        self._side = (self._size + 2 - _FIELD) // _STRIDE + 1
        self.capsules = self._side**2
        self.inward = _Layer(self.capsules, channels * _FIELD**2, seen, gain=2)
        self.outward = nn.Parameter(0.002 * torch.randn(self.capsules, drawn, channels * _PATCH**2))
        self.activation = nn.ReLU()

    def look(self, images: Tensor) -> Tensor:
        fields = (
            functional.pad(images, 4 * (1,)).unfold(2, _FIELD, _STRIDE).unfold(3, _FIELD, _STRIDE)
        )
        sums: Tensor = self.inward(fields.permute(2, 3, 0, 1, 4, 5).flatten(3).flatten(0, 1))
        return sums

    def draw(self, units: Tensor) -> Tensor:
        patches = torch.bmm(units, self.outward).permute(1, 2, 0)
        canvas = functional.fold(
            patches, (self._side - 1) * _STRIDE + _PATCH, _PATCH, stride=_STRIDE
        )
        crop = slice(start := (_PATCH - _FIELD) // 2 + 1, start + self._size)
        return canvas[..., crop, crop]


class CapsuleNetwork(nn.Module):
    """All capsules run at once, in batched matrix products."""

    draws_from_pose = True
    """Whether the generation units see the pose, beside the spare numbers."""

    def __init__(self, action: Action, sizes: Sizes, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.action, self._sizes = action, sizes
        ends = sizes.recognition[0], sizes.generation, shape
        self.fields = _WholeImage(sizes.capsules, *ends) if sizes.capsules else _Patches(*ends)
        count = self.fields.capsules
        widths = [*sizes.recognition, action.outputs + 1 + sizes.spare]
        self.recognition = nn.ModuleList(
            _Layer(count, *pair) for pair in itertools.pairwise(widths)
        )
        inputs = sizes.spare + self.draws_from_pose * action.outputs
        self.generation = _Layer(count, inputs, sizes.generation)
        # Logistic outputs suit ink, but a brightness must scale the output itself.
        self.is_logistic = bool(sizes.capsules) and self.draws_from_pose

    def recognise(self, images: Tensor) -> Capsules:
        """Poses and presences of images (B, C, size, size)."""
        sums = self.fields.look(images)
        for layer in self.recognition:
            sums = layer(self.fields.activation(sums))
        numbers, logits, spare = (
            sums.float().transpose(0, 1).split([self.action.outputs, 1, self._sizes.spare], 2)
        )
        return Capsules(self.action.pose(numbers), logits[..., 0].sigmoid(), spare)

    def generate(self, capsules: Capsules, matrices: Tensor) -> Tensor:
        """The image's sums, before any squashing, once each pose A has become T·A."""
        numbers = self.action.numbers(act(matrices, capsules.pose))
        return self._draw(torch.cat([numbers, capsules.spare], 2), capsules.presence[..., None])

    def disagreement(self, before: Capsules, after: Capsules, matrices: Tensor) -> Tensor:
        """How far the poses miss, among capsules present in both, beside how far they move."""
        weight = (before.presence * after.presence).detach()[..., None, None]
        moved = act(matrices, before.pose)
        miss, travel = ((weight * (moved - c.pose).square()).sum() for c in (after, before))
        return miss / (travel + 1e-6)

    def _draw(self, inputs: Tensor, strength: Tensor) -> Tensor:
        units = self.fields.activation(self.generation(inputs.transpose(0, 1)))
        return self.fields.draw(units * strength.transpose(0, 1))

    def squash(self, sums: Tensor) -> Tensor:
        return sums.sigmoid() if self.is_logistic else sums.clamp(0, 1)

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        """The images, transformed."""
        return self.squash(self.generate(self.recognise(images), self.action.matrix(params)))


def act(matrices: Tensor, poses: Tensor) -> Tensor:
    """T (B, n, n) times each of A (B, K, n, m)."""
    return torch.einsum("bij,bkjm->bkim", matrices, poses)
