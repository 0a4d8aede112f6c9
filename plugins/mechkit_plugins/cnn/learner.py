"""How the paper's networks are trained: the estimator, then the identifier."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import attrs
import torch
from attrs.validators import ge, in_, instance_of, optional
from torch import Tensor, nn
from torch.nn import functional

from mechkit import (
    FixedSizeEstimator,
    Frozen,
    ImageSet,
    Learner,
    MechkitError,
    ProceduralImages,
    Roles,
    Space,
    Stage,
    Task,
    Transformation,
    as_trained,
    get_mechanism,
    mixed_precision,
)
from mechkit_plugins.cnn.muon import Muon
from mechkit_plugins.cnn.network import (
    SMALLEST_SIZE,
    InterpretNetwork,
    Layout,
    PairNetwork,
    table_widths,
)
from mechkit_plugins.cnn.pairs import PaperPairs, denormalise, normalise

_PIECE = 64
_BRIEF_IDENTIFIER = 80
_LOGIT_LIMIT = 15.0


@attrs.frozen
class _PaperLearner(Learner[InterpretNetwork]):
    layout: ClassVar[Layout]

    schedule: str = attrs.field(default="short", validator=in_(("short", "long", "published")))
    steps: int | None = attrs.field(default=None, validator=optional([instance_of(int), ge(1)]))
    """By default, the schedule's own number."""
    identifier_steps: int | None = attrs.field(
        default=None, validator=optional([instance_of(int), ge(1)])
    )
    """Few, unless as published: trained for long, it knows only exact copies, not their kind."""
    identifier: bool = attrs.field(default=True, validator=instance_of(bool))
    colour: bool = attrs.field(default=False, validator=instance_of(bool))
    """See colour, with the widths that the paper has for CIFAR-10, at eight times the cost."""

    def _seen(self, task: Task) -> Task:
        return attrs.evolve(task, channels=3 if self.colour else 1)

    def build(self, task: Task) -> InterpretNetwork:
        task = self._seen(task)
        count = len(get_mechanism(task.transformation).space)
        if task.size < SMALLEST_SIZE:
            raise MechkitError(f"{self.name} needs a --size of at least {SMALLEST_SIZE}.")

        def network(layout: Layout, joint: bool, outputs: int) -> PairNetwork:
            widths = table_widths(self.colour, joint)
            return PairNetwork(layout, task.size, task.channels, widths, outputs)

        # One image cannot say whether two are the same, so that layout has no identifier.
        identifies = self.identifier and self.layout != "single"
        identifier = network(self.layout, False, 1) if identifies else None
        return InterpretNetwork(network(self.layout, count > 2, count), identifier)

    def stages(self, network: InterpretNetwork, task: Task, images: ImageSet) -> Sequence[Stage]:
        mechanism, space = get_mechanism(task.transformation), task.space
        pairs = PaperPairs(self._seen(task), images, stratified=self.schedule == "long")
        draw = functools.partial(pairs, 512 if self.schedule == "published" else 64)
        estimator, identifier = network.estimator, network.identifier
        if images.is_texture or self.colour:
            for part in filter(None, (estimator, identifier)):
                part.use_circular_mask()

        def regress(generator: torch.Generator) -> Tensor:
            """Equation 6."""
            source, target, params = draw(generator)
            with mixed_precision(generator.device):
                outputs = estimator(source, target)
            return functional.mse_loss(outputs, normalise(space, params))

        @functools.cache
        def trained_estimator() -> Callable[[Tensor, Tensor], Tensor]:
            return _predictor(estimator, space)

        def identify(generator: torch.Generator) -> Tensor:
            """Equations 5 and 7: half of the reconstructions start from another image."""
            assert identifier is not None
            source, target, _ = draw(generator)
            same = torch.arange(len(source), device=source.device) % 2 == 0
            shown = source.where(same.view(-1, 1, 1, 1), source.roll(1, 0))
            rebuilt = mechanism.apply(shown, trained_estimator()(source, target))
            with mixed_precision(generator.device):
                logits = identifier(rebuilt, target)[:, 0]
            return functional.binary_cross_entropy_with_logits(logits, same.float())

        first = _stage(self.schedule, self.steps, "estimator", estimator, regress, images)
        if identifier is None:
            return [first]
        steps = first.steps if self.schedule == "published" else min(first.steps, _BRIEF_IDENTIFIER)
        steps = self.identifier_steps or steps
        second = _stage(self.schedule, steps, "identifier", identifier, identify, images)
        if self.schedule == "long":
            # A strong decay wipes out the initial weights, which brief training would leave.
            adamw = functools.partial(torch.optim.AdamW, lr=0.04, weight_decay=1.0, fused=True)
            second = attrs.evolve(second, optimizer=adamw)
        return [first, second]

    def roles(self, network: InterpretNetwork, task: Task, in_use: Transformation) -> Roles:
        task = self._seen(task)
        estimator = FixedSizeEstimator(_predictor(network.estimator, task.space), task)
        if network.identifier is None:
            return Roles(estimator)
        compare = _fast(network.identifier)

        def identify(reconstructions: Tensor, targets: Tensor) -> Tensor:
            logits = compare(as_trained(reconstructions, task), as_trained(targets, task))[:, 0]
            # Squashed, so that sure answers keep their order and do not all round to 1.
            return (_LOGIT_LIMIT * logits / (logits.square() + _LOGIT_LIMIT**2).sqrt()).sigmoid()

        return Roles(estimator, identify)


def _stage(
    schedule: str,
    steps: int | None,
    name: str,
    module: nn.Module,
    loss: Callable[[torch.Generator], Tensor],
    images: ImageSet,
) -> Stage:
    if schedule == "short":
        adamw = functools.partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.05, fused=True)
        return Stage(name, module, loss, steps or 2000, adamw)
    if schedule == "long":
        muon = functools.partial(Muon, lr=0.02, adam_lr=5e-3, weight_decay=0.05)
        return Stage(name, module, loss, steps or 12_000, muon)
    # Ten phases: of 10,000 steps on noise, or of 50 epochs on a data set.
    endless = isinstance(images, ProceduralImages)
    whole, decay = (100_000, 0.5) if endless else (500 * math.ceil(len(images) / 512), 0.6)
    adam = functools.partial(torch.optim.Adam, lr=0.03, weight_decay=5e-4, fused=True)
    return Stage(name, module, loss, steps or whole, adam, lambda done: decay ** int(10 * done))


def _fast(network: PairNetwork) -> Callable[[Tensor, Tensor], Tensor]:
    backbone = Frozen(network.backbone, _PIECE)
    return torch.no_grad()(functools.partial(network, backbone=backbone))


def _predictor(network: PairNetwork, space: Space) -> Callable[[Tensor, Tensor], Tensor]:
    run = _fast(network)
    return lambda sources, targets: denormalise(space, run(sources, targets))


@attrs.frozen
class CnnPair(_PaperLearner):
    """The two images enter as channels of one."""

    name = "cnn-pair"
    layout = "pair"


@attrs.frozen
class Siamese(_PaperLearner):
    """Each image is encoded alone, and the codes are joined."""

    name = "siamese"
    layout = "siamese"


@attrs.frozen
class CnnSingle(_PaperLearner):
    """Only the target is seen."""

    name = "cnn-single"
    layout = "single"
