"""Direct alignment: a batch of pairs at one resolution, compared pixel by pixel.

Every method takes `rows` (M,), which pair each pose belongs to, and the poses `unit` (M, P).
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.solver import solve
from mechkit.batching import chunk_size
from mechkit.imaging import TINY, correlation

_VALUES_AT_ONCE = 2**17  # on a CPU, larger chunks fall out of the cache
_LEAST_GAIN = 0.25  # of the ratio of contrasts


class Prediction(NamedTuple):
    """`values`, `target` and `weight` are (M, N); `jacobian` is (M, P, N) if it was asked for."""

    values: Tensor
    target: Tensor
    weight: Tensor
    jacobian: Tensor | None = None
    nuisance: Tensor | None = None
    """(M, N): a change of the values that a fit may make for free."""


class Level(abc.ABC):
    """An `Objective` on pixels (Lucas and Kanade), given what a pose predicts."""

    shape: torch.Size
    """The channels, height and width that the N values of a prediction unfold to."""
    side: float
    """The mean side of the targets at this resolution."""
    cost: int
    """How many values one prediction handles."""
    free_tone: bool
    """Whether a gain and an offset between the images are to be ignored."""
    reach, leeway = 1.0, 0.25

    @abc.abstractmethod
    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction: ...

    def in_chunks(self, job: Callable[..., Tensor], rows: Tensor, unit: Tensor) -> Tensor:
        chunk = chunk_size(_VALUES_AT_ONCE, self.cost, rows.device)
        return torch.cat(list(map(job, rows.split(chunk), unit.split(chunk))))

    def agreement(self, rows: Tensor, unit: Tensor) -> Tensor:
        """How well each pose explains its target, and over what share of it: (M, 2)."""

        def measure(rows: Tensor, unit: Tensor) -> Tensor:
            values, target, weight, *_ = self.predict(rows, unit)
            if self.free_tone:
                return torch.stack([correlation(values, target, weight), weight.mean(1)], 1)
            error = (weight * (values - target).square()).sum(1)
            spread = (weight * (target - target.mean(1, keepdim=True)).square()).sum(1)
            return torch.stack([1 / (1 + error / (2 * spread + TINY)), weight.mean(1)], 1)

        return self.in_chunks(measure, rows, unit)

    def step(self, rows: Tensor, unit: Tensor, free: Tensor) -> Tensor:
        return self.in_chunks(lambda *chunk: self._step(self._gram(*chunk), free), rows, unit)

    def _gram(self, rows: Tensor, unit: Tensor) -> Tensor:
        """The products of the Jacobian's columns, any nuisance, the prediction and the target."""
        values, target, weight, jacobian, nuisance = self.predict(rows, unit, linearise=True)
        assert jacobian is not None
        rest = [column[:, None] for column in (nuisance, values, target) if column is not None]
        columns = torch.cat([jacobian, *rest], 1)
        weighted = columns * weight[:, None]
        gram = weighted @ columns.mT
        if not self.free_tone:
            return gram
        sums, total = weighted.sum(2, keepdim=True), weight.sum(1)[:, None, None]
        return gram - sums * sums.mT / total.clamp(min=TINY)

    def _step(self, gram: Tensor, free: Tensor) -> Tensor:
        count = free.shape[1]
        free = functional.pad(free, (0, gram.shape[1] - count), value=True)
        gram = gram * (free[:, :, None] & free[:, None])
        if not self.free_tone:
            change = solve(gram[:, :-2, :-2], gram[:, :-2, -1] - gram[:, :-2, -2])
            return change[:, :count].nan_to_num(0, 0, 0)
        # Solve for the gain too. Far from a fit it is next to nothing, and the step would run away.
        solution = solve(gram[:, :-1, :-1], gram[:, :-1, -1])
        contrast = ((gram[:, -1, -1:] + TINY) / (gram[:, -2, -2:-1] + TINY)).sqrt()
        gain = solution[:, -1:].maximum(_LEAST_GAIN * contrast)
        return (solution[:, :count] / gain).nan_to_num(0, 0, 0)

    def precision(self, rows: Tensor, unit: Tensor) -> Tensor:
        """The inverse covariance (M, P, P) of poses, if a block of 3x3 px counts as one sample."""
        gram, count = self.in_chunks(self._gram, rows, unit).nan_to_num(), unit.shape[1]
        alike = gram[:, -1, -2].square() / (gram[:, -1, -1] * gram[:, -2, -2] + TINY)
        unexplained = gram[:, -2, -2] * (1 - alike).clamp(min=1e-4) / alike.clamp(min=1e-2)
        samples = self.shape.numel() / 9
        return gram[:, :count, :count] * (samples / (unexplained + TINY))[:, None, None]
