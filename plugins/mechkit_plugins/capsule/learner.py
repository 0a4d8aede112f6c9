"""How capsules are trained, and the roles that they then fill."""

import functools
from collections.abc import Sequence

import attrs
import torch
from attrs.validators import ge, instance_of, optional
from torch import Tensor
from torch.nn import functional

from mechkit import (
    FixedSizeEstimator,
    ImageSet,
    Learner,
    Mechanism,
    Roles,
    Stage,
    Task,
    Transformation,
    as_trained,
    resize,
    shape_of,
)
from mechkit_plugins.capsule.actions import Action, Add, Gain, action_for
from mechkit_plugins.capsule.brightness import BrightnessNetwork
from mechkit_plugins.capsule.estimator import PoseEstimator
from mechkit_plugins.capsule.network import CapsuleNetwork, Sizes

_COUNT = [instance_of(int), ge(1)]


def _paper_sizes(action: Action, task: Task) -> Sizes:
    if not isinstance(task.transformation, Mechanism):
        return Sizes(None, (32, 64), 128, spare=max(0, 9 - action.outputs))
    if isinstance(action, Gain):
        return Sizes(30, (10,), 20, spare=2)
    return Sizes(30, (10,), 20) if isinstance(action, Add) else Sizes(25, (40,), 40)


def _usual_training(network: CapsuleNetwork) -> tuple[float, float]:
    """The peak learning rate, and the weight of the agreement loss."""
    if isinstance(network, BrightnessNetwork):
        return 5e-3, 0.05
    return 1e-2 if network.is_logistic else 2e-3, 5e-4


@attrs.frozen
class Capsule(Learner[CapsuleNetwork]):
    name = "capsule"

    steps: int = attrs.field(default=20_000, validator=_COUNT)
    batch: int = attrs.field(default=128, validator=_COUNT)
    learning_rate: float | None = attrs.field(default=None, validator=optional(ge(0.0)))
    capsules: int | None = attrs.field(default=None, validator=optional(_COUNT))
    """By default, as many as the paper has for this kind of action."""
    move_source: bool = attrs.field(default=True, validator=instance_of(bool))
    """Whether a mechanism moves the source too, as far as the target and independently."""
    agreement: float | None = attrs.field(default=None, validator=optional(ge(0.0)))
    """The weight of a loss that the paper lacks: the target's poses should be the moved ones."""

    def build(self, task: Task) -> CapsuleNetwork:
        action = action_for(task)
        sizes = _paper_sizes(action, task)
        sizes = attrs.evolve(sizes, capsules=self.capsules or sizes.capsules)
        network = BrightnessNetwork if isinstance(action, Gain) else CapsuleNetwork
        return network(action, sizes, (task.channels, task.size, task.size))

    def stages(self, network: CapsuleNetwork, task: Task, images: ImageSet) -> Sequence[Stage]:
        pairs, mechanism, action = task.pairs(images), task.transformation, network.action
        rate, agreement = _usual_training(network)
        rate = self.learning_rate or rate
        agreement = agreement if self.agreement is None else self.agreement

        def draw(generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
            """Sources, targets, and the actions between them."""
            source, target, params = pairs(self.batch, generator)
            matrices = action.matrix(params)
            if not (isinstance(mechanism, Mechanism) and self.move_source):
                return source, target, matrices
            first = mechanism.sample(self.batch, generator, task.size)
            if isinstance(action, Gain):
                # Only dimmed: once clipped, a source would not determine its target.
                source = mechanism.apply(source, first.clamp(max=1))
                return source, mechanism.apply(source, params), matrices
            back = torch.linalg.inv_ex(action.matrix(first)).inverse
            return mechanism.apply(source, first), target, matrices @ back

        def loss(generator: torch.Generator) -> Tensor:
            source, target, matrices = draw(generator)
            capsules = network.recognise(source)
            sums = network.generate(capsules, matrices)
            if network.is_logistic:
                error = functional.mse_loss(sums.sigmoid(), target)
            else:  # past black or white, a sum that clips to the right value is right
                error = functional.mse_loss(sums.where(sums.clamp(0, 1) != target, target), target)
            if not agreement:
                return error
            seen = network.recognise(target)
            return error + agreement * network.disagreement(capsules, seen, matrices)

        optimizer = functools.partial(torch.optim.Adam, lr=rate, betas=(0.9, 0.99), fused=True)
        return [Stage("capsules", network, loss, self.steps, optimizer)]

    def roles(self, network: CapsuleNetwork, task: Task, in_use: Transformation) -> Roles:
        space = attrs.evolve(task, transformation=in_use).space
        mechanism = in_use if isinstance(in_use, Mechanism) else None

        @torch.no_grad()
        def render(images: Tensor, params: Tensor) -> Tensor:
            # An image file holds a stereo pair side by side.
            views = 2 if task.channels == 2 and images.shape[1] != 2 else 1
            if views == 2:
                images = torch.cat(images.mean(1, keepdim=True).chunk(2, 3), 1)
            side = min(shape_of(images))
            generated = network(as_trained(images, task), space.rescale(params, task.size / side))
            return torch.cat(resize(generated, (side, side)).chunk(views, 1), 3)

        estimator = FixedSizeEstimator(PoseEstimator(network, space, mechanism), task)
        return Roles(estimator=estimator, renderer=render)
