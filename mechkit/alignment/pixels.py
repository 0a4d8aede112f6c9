"""The baseline that learning must beat: the same search, on the pixels themselves."""

from collections.abc import Sequence

import attrs
from torch import Tensor, nn

from mechkit.alignment.pipeline import SearchEstimator
from mechkit.data.sets import ImageSet
from mechkit.host import get_mechanism
from mechkit.imaging import smooth, standardised
from mechkit.interfaces import Learner, Roles, Stage, Task
from mechkit.mechanisms.base import Transformation


def pixel_embedding(images: Tensor) -> Tensor:
    return standardised(smooth(images, 0.8).flatten(1))


def pixel_identifier(reconstructions: Tensor, targets: Tensor) -> Tensor:
    """The share of each target's variance that its reconstruction explains."""
    correlation = (pixel_embedding(reconstructions) * pixel_embedding(targets)).sum(1)
    return correlation.clamp(0, 1).square()


@attrs.frozen
class Pixels(Learner[nn.Module]):
    name = "pixels"

    def build(self, task: Task) -> nn.Module:
        return nn.Module()

    def stages(self, network: nn.Module, task: Task, images: ImageSet) -> Sequence[Stage]:
        return ()

    def roles(self, network: nn.Module, task: Task, in_use: Transformation) -> Roles:
        return Roles(SearchEstimator(get_mechanism(in_use)), pixel_identifier, pixel_embedding)
