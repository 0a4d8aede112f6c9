"""How the matcher is trained, and the roles that it then fills."""

import functools
from collections.abc import Iterable, Sequence

import attrs
import torch
from attrs.validators import ge, instance_of, max_len, min_len, optional
from torch import Tensor, nn
from torch.nn import functional

from mechkit import (
    Embedding,
    Frozen,
    ImageSet,
    Learner,
    Pairs,
    Roles,
    SearchEstimator,
    Stage,
    Task,
    Transformation,
    get_mechanism,
    mixed_precision,
    resize,
    restyle,
)
from mechkit_plugins.matcher import things, verdicts
from mechkit_plugins.matcher.correspondences import Correspondences
from mechkit_plugins.matcher.network import MatcherNetwork
from mechkit_plugins.matcher.scenes import SCENES
from mechkit_plugins.matcher.views import Views

_TEMPERATURE = 0.06


def _integers(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, values))


def _at_side(layers: nn.Sequential, side: int) -> Embedding:
    frozen = Frozen(layers, piece=max(1, 2**17 // side**2))
    return lambda images: frozen(resize(images, (side, side)))


def _contrastive_loss(features: Tensor, count: int) -> Tensor:
    """InfoNCE, for `count` views, then their partners, then any further negatives."""
    logits = features[: 2 * count] @ features.T / _TEMPERATURE
    partners = torch.arange(2 * count, device=features.device).roll(count)
    return functional.cross_entropy(logits.fill_diagonal_(-1e4), partners)


@attrs.frozen
class Matcher(Learner[MatcherNetwork]):
    name = "matcher"

    steps: int = attrs.field(default=700, validator=[instance_of(int), ge(1)])
    batch: int = attrs.field(default=256, validator=[instance_of(int), ge(4)])
    learning_rate: float = attrs.field(default=8e-3, validator=ge(0.0))
    widths: tuple[int, ...] = attrs.field(
        default=(32, 32, 64, 16), converter=_integers, validator=[min_len(4), max_len(4)]
    )
    feature_steps: int | None = attrs.field(
        default=None, validator=optional([instance_of(int), ge(1)])
    )
    """By default, twice `steps`."""
    appearance_steps: int | None = attrs.field(
        default=None, validator=optional([instance_of(int), ge(1)])
    )
    """By default, half of `steps`."""
    search_rounds: int | None = attrs.field(
        default=None, validator=optional([instance_of(int), ge(1)])
    )
    """How many batches of pairs are searched for the identifier of poses to learn from."""
    prior: float = attrs.field(default=300.0, validator=ge(0.0))
    """How strongly that identifier is held to the default model's, which saw more pairs."""

    def build(self, task: Task) -> MatcherNetwork:
        get_mechanism(task.transformation)
        return MatcherNetwork(self.widths)

    def stages(self, network: MatcherNetwork, task: Task, images: ImageSet) -> Sequence[Stage]:
        pairs = task.pairs(images)
        device = network.calibration.slope.device
        views = Views.of(get_mechanism(task.transformation), task.size, device)

        def contrast(generator: torch.Generator) -> Tensor:
            """Each view must pick out its partner among other images and wrong poses."""
            batch = views.searched(pairs(self.batch, generator))
            some = Pairs(*(column[: self.batch // 4] for column in batch))
            shown = [batch.target, views.guesses(batch, 0, 0.6, generator)]
            if views.has_wrong_poses:
                shown.append(views.guesses(some, 2.5, 7, generator))
            restyled = restyle(torch.cat(shown), generator)
            with mixed_precision(device):
                features = network.encoder(restyled)
            return _contrastive_loss(features, self.batch)

        def calibrate(generator: torch.Generator) -> Tensor:
            """Tell a near-right guess from the most similar of a few other images."""
            batch = views.searched(pairs(self.batch, generator))
            with torch.no_grad():
                anchors = network.encoder(batch.target)
                right = network.encoder(views.guesses(batch, 0, 0.3, generator))
                wrong = right[(anchors @ right.T).fill_diagonal_(-1).argmax(1)]
            same, other = network.calibration(anchors, right), network.calibration(anchors, wrong)
            return (functional.softplus(-same) + functional.softplus(other)).mean()

        local, feature_steps = network.local, self.feature_steps or 2 * self.steps
        poses, appearance = network.poses, network.appearance
        assert local is not None
        assert poses is not None
        assert appearance is not None
        scenes = min(SCENES, 2 + feature_steps // 16)
        points = Correspondences.of(get_mechanism(task.transformation), scenes, device)

        def tell_apart(generator: torch.Generator) -> Tensor:
            """Each photograph must pick out the other of its thing, among look-alikes."""
            count = things.FAMILY * (1 + min(self.batch - 1, 255) // 32)
            shots = things.photographed(things.draw_things(count, generator), generator)
            with mixed_precision(device):
                features = appearance(shots)
            return _contrastive_loss(features, count)

        @functools.cache
        def marked() -> verdicts.Verdicts:
            """Searching is slow and weighing is quick, so every step sees the same findings."""
            rounds = self.search_rounds or 1 + self.steps // 50
            return verdicts.collect(points.mechanism, local.folded(), rounds, scenes, device)

        adamw = functools.partial(torch.optim.AdamW, fused=True)
        return [
            Stage(
                "embedding",
                network.encoder,
                contrast,
                self.steps,
                functools.partial(adamw, lr=self.learning_rate, weight_decay=0.05),
            ),
            Stage(
                "identifier",
                network.calibration,
                calibrate,
                min(self.steps, 60),
                functools.partial(adamw, lr=0.2, weight_decay=0),
            ),
            Stage(
                "local features",
                local,
                functools.partial(points.loss, local, min(scenes, 12)),
                feature_steps,
                functools.partial(adamw, lr=1.25 * self.learning_rate, weight_decay=0.03),
            ),
            Stage(
                "appearance",
                appearance,
                tell_apart,
                self.appearance_steps or (1 + self.steps) // 2,
                functools.partial(adamw, lr=self.learning_rate, weight_decay=0.05),
            ),
            Stage(
                "identifier of poses",
                poses,
                lambda _: verdicts.loss(poses, marked(), self.prior),
                min(self.steps, 600),
                functools.partial(adamw, lr=0.02, weight_decay=0),
            ),
        ]

    def roles(self, network: MatcherNetwork, task: Task, in_use: Transformation) -> Roles:
        embed = _at_side(network.encoder, task.size)

        @torch.no_grad()
        def identify(reconstructions: Tensor, targets: Tensor) -> Tensor:
            logits: Tensor = network.calibration(embed(reconstructions), embed(targets))
            return logits.sigmoid()

        features = network.local and network.local.folded()
        estimator = SearchEstimator(get_mechanism(in_use), features, network.poses)
        appearance = network.appearance and _at_side(network.appearance, things.SIDE)
        return Roles(estimator, identify, embed, features=features, appearance=appearance)
