"""What estimators, identifiers, verifiers and learners must do for the engine to rely on them."""

import json
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from mechkit.data.sets import ProceduralImages
from mechkit.host import get_mechanism
from mechkit.imaging import smooth
from mechkit.interfaces import Estimator, Evidence, Identifier, Learner, References, Task, Verifier
from mechkit.learning.loop import run_stages
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.probes import probe_images
from mechkit.testing.checks import Checks, for_all, require, require_close
from mechkit.testing.strategies import Case, Picture, cases, pictures

_FEW = 6  # these parts are slower than a mechanism


@attrs.frozen
class AsEstimator:
    """Marks a callable as an estimator of a mechanism."""

    estimator: Estimator
    mechanism: Mechanism = attrs.field(converter=get_mechanism)


@attrs.frozen
class AsIdentifier:
    """Marks a callable as an identifier."""

    identifier: Identifier


ESTIMATOR: Checks[AsEstimator] = Checks()
IDENTIFIER: Checks[AsIdentifier] = Checks()
VERIFIER: Checks[Verifier] = Checks()
LEARNER: Checks[Learner[Any]] = Checks()


def _pairs() -> tuple[Tensor, Tensor]:
    """Three pairs that match, then three that do not."""
    images = probe_images()[:9, :1]
    return images[:6].clone(), torch.cat([images[:3], images[6:]])


@ESTIMATOR.add()
def gives_ranked_candidates(subject: AsEstimator) -> None:
    """Any pairs, blank or of unequal size too, get finite candidates, best first."""

    def holds(case: Case) -> None:
        targets = subject.mechanism.apply(case.images, case.params)
        for sources in (case.images, Picture(channels=case.picture.channels).render(2)):
            params, scores = subject.estimator(sources, targets)
            wanted = 2, max(1, scores.shape[-1]), len(subject.mechanism.space)
            require(params.shape == wanted, f"The params are {tuple(params.shape)}, not {wanted}.")
            require(scores.shape == wanted[:2], f"The scores are {tuple(scores.shape)}.")
            require(params.isfinite().all() and scores.isfinite().all(), "Some are not finite.")
            require((scores.diff(dim=1) <= 0).all(), "They are not in order.")

    for_all(cases(subject.mechanism, count=2, min_side=16), holds, _FEW)


@ESTIMATOR.add()
def estimates_each_pair_alone(subject: AsEstimator) -> None:
    """A pair's estimate does not depend on the rest of its batch, and the images are untouched."""
    sources, targets = _pairs()
    space = subject.mechanism.space
    together = subject.estimator(sources, targets).params[:2, 0]
    require(all(map(torch.equal, (sources, targets), _pairs())), "The images changed.")
    alone = subject.estimator(sources[:2], targets[:2]).params[:, 0]
    require_close(space.to_unit(together), space.to_unit(alone), "Alone and in a batch", 0.02)


@IDENTIFIER.add()
def gives_probabilities(subject: AsIdentifier) -> None:
    """Any pairs, blank ones too, get one number each in [0, 1]."""

    def holds(picture: Picture) -> None:
        images = picture.render(3)
        found = subject.identifier(images, torch.cat([images[:1], images[1:].flip(0)]))
        require(found.shape == (3,), f"The shape is {tuple(found.shape)}.")
        require(((found >= 0) & (found <= 1)).all(), f"They are {found.tolist()}.")

    for_all(pictures(min_side=16), holds, _FEW)


@IDENTIFIER.add()
def identifies_each_pair_alone(subject: AsIdentifier) -> None:
    """A pair's answer does not depend on the rest of its batch, and the images are untouched."""
    first, second = _pairs()
    together = subject.identifier(first, second)[:2]
    require(all(map(torch.equal, (first, second), _pairs())), "The images changed.")
    require_close(together, subject.identifier(first[:2], second[:2]), "Alone and in a batch", 0.02)


@IDENTIFIER.add()
def prefers_the_same_image(subject: AsIdentifier) -> None:
    """An image is more like itself than like another."""
    same, other = subject.identifier(*_pairs()).chunk(2)
    require(same.min() > other.max(), f"It gave {same.tolist()} and {other.tolist()}.")


def _verified(verifier: Verifier, hypotheses: Tensor, kept: Tensor | None = None) -> Evidence:
    """The first reference of each of three classes, turned by 40 degrees, against all six."""
    tools, images = load_model("pixels:rotation", "cpu").tools(), probe_images()[:6, :1]
    gallery = verifier.prepare(References(images, torch.arange(6) % 3, 3), tools)
    queries = tools.mechanism(images[:3], torch.tensor([[40.0]]))
    return (gallery if kept is None else gallery.keeping(kept)).verify(queries, hypotheses)


@VERIFIER.add()
def gives_evidence_for_each_class(verifier: Verifier) -> None:
    """Each hypothesis gets a reference of its class and a score in [0, 1]; the rest score 0."""
    hypotheses = ~torch.eye(3, dtype=torch.bool).roll(1, 0)
    reference, params, score = _verified(verifier, hypotheses)
    shapes = [tuple(tensor.shape) for tensor in (reference, params, score)]
    require(shapes == [(3, 3), (3, 3, 1), (3, 3)], f"The shapes are {shapes}.")
    require(
        (reference % 3 == torch.arange(3))[hypotheses].all(), "A reference is of another class."
    )
    require(((score >= 0) & (score <= 1)).all(), f"The scores are {score.tolist()}.")
    require(not score[~hypotheses].any(), "A class that was no hypothesis has a score.")


@VERIFIER.add()
def finds_a_transformed_reference(verifier: Verifier) -> None:
    """A turned reference is traced to itself, with the angle that takes it to the query."""
    reference, params, score = _verified(verifier, torch.ones(3, 3, dtype=torch.bool))
    require(score.argmax(1).equal(torch.arange(3)), "Another class won.")
    require(reference.diagonal().equal(torch.arange(3)), "Another reference was named.")
    require_close(params[..., 0].diagonal(), torch.full((3,), 40.0), "The angle is not 40", 10)


@VERIFIER.add()
def keeps_only_what_it_is_told(verifier: Verifier) -> None:
    """After `keeping`, no other reference is named."""
    found = _verified(verifier, torch.ones(3, 3, dtype=torch.bool), torch.arange(6) >= 3)
    require((found.reference >= 3).all(), "A reference that was left out is named.")


def _blobs(count: int, size: int, generator: torch.Generator) -> Tensor:
    return (8 * smooth(torch.randn(count, 1, size, size, generator=generator), 2.0)).sigmoid()


def _briefly_trained(learner: Learner[Any], steps: int = 2) -> Model:
    task = Task(get_mechanism("translation"), 28, 1)
    model = Model.untrained(task, learner, "cpu")
    stages = learner.stages(model.network, task, ProceduralImages("blobs", _blobs))
    run_stages([attrs.evolve(stage, steps=steps) for stage in stages], model.device)
    return model


def _same_weights(first: Model, second: Model) -> bool:
    return all(map(torch.equal, *(m.network.state_dict().values() for m in (first, second))))


@LEARNER.add()
def settings_survive_json(learner: Learner[Any]) -> None:
    """Its fields can be kept in a model file, and rebuild it."""
    rebuilt = type(learner)(**json.loads(json.dumps(attrs.asdict(learner))))
    require(rebuilt == learner, f"It came back as {rebuilt}.")


@LEARNER.add()
def trains_repeatably(learner: Learner[Any]) -> None:
    """Training changes the weights, and in the same way for the same seed."""
    model = _briefly_trained(learner)
    require(not _same_weights(model, _briefly_trained(learner, 0)), "No weight changed.")
    require(_same_weights(model, _briefly_trained(learner)), "Two runs gave different weights.")


@LEARNER.add()
def roles_keep_their_contracts(learner: Learner[Any]) -> None:
    """It fills at least one role, each as its interface says, from its saved weights alone."""
    trained = _briefly_trained(learner)
    rebuilt = Model.untrained(trained.task, learner, "cpu", seed=1)
    rebuilt.network.load_state_dict(trained.network.state_dict())
    roles, (sources, targets) = rebuilt.roles, _pairs()
    require(any(attrs.astuple(roles, recurse=False)), "It fills no role.")
    if roles.estimator:
        for check in ESTIMATOR:
            check(AsEstimator(roles.estimator, trained.mechanism))
    if roles.identifier:
        for other in IDENTIFIER[:2]:  # two steps teach it too little for the third
            other(AsIdentifier(roles.identifier))
    uses: dict[str, Callable[[Any], Tensor]] = {
        "estimator": lambda estimate: estimate(sources, targets).params,
        "identifier": lambda identify: identify(sources, targets),
        "embedding": lambda embed: embed(sources),
        "renderer": lambda render: render(sources, torch.ones(len(sources), 2)),
    }
    for name, use in uses.items():
        if role := getattr(roles, name):
            require_close(use(role), use(getattr(trained.roles, name)), f"The reloaded {name}")
    if roles.embedding:
        lengths = roles.embedding(sources).norm(dim=1)
        require_close(lengths, torch.ones(len(sources)), "Embeddings are not unit vectors", 1e-3)
    if roles.renderer:
        shape = uses["renderer"](roles.renderer).shape
        require(shape == sources.shape, f"The renderer gave {tuple(shape)}.")
