"""The classifier's part in the engine: it proposes classes, then judges the undone views."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.grid import Grid
from mechkit.data.batches import map_groups
from mechkit.errors import MechkitError
from mechkit.imaging import TINY, Shape, fill_frame
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import invert, warp_reduced
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.recognition.classifier import Classifier
from mechkit.recognition.framing import Framer, Reading, zooming
from mechkit.recognition.library import Library

# Weights in log-odds, from a logistic fit on held-out training digits, rotated and upright.
_UNDONE_WEIGHT = 0.385
UPRIGHT_WEIGHT = 0.54
_COST_OF_A_STEP = 0.45
_USUAL_CONVICTION = 15  # of the classifier of that fit, for an upright image
_SPECIMENS = 200


class Opinion(NamedTuple):
    """The classifier on the references' classes: each is (B, K)."""

    log_probabilities: Tensor
    conviction: Tensor
    """Logits about their mean. Unlike probabilities, they stay low for a view like no class."""


class Proposer:
    def __init__(
        self, classifier: Classifier, library: Library, framer: Framer, device: torch.device
    ) -> None:
        self._framer, classes = framer, library.classes
        self._frames = torch.tensor(library.frames, device=device).float()
        self._shape = classifier.size or statistics.mode(sorted(library.frames))
        self._classifier = attrs.evolve(
            classifier,
            size=self._shape,
            channels=classifier.channels or framer.channels,
            classes=classifier.classes or classes,
        )
        if missing := [label for label in classes if label not in (classifier.classes or classes)]:
            raise MechkitError(
                f"The classifier has no class {missing[0]!r}. Name the references' classes as "
                "it does."
            )
        rows = range(min(len(library), _SPECIMENS))
        logits = self._logits(list(library.readings(framer, rows, device)), self._as_it_is)
        truth = [library.references[row].label for row in rows]
        named = classifier.classes or _order_in_use(classes, truth, logits.argmax(1).tolist())
        self._outputs = torch.tensor([named.index(label) for label in classes], device=device)
        right = torch.tensor([classes.index(label) for label in truth], device=device)
        self._temperature = 1.0
        self._temperature = _temperature(self._opinion(logits).conviction, right)

    def __call__(self, readings: Sequence[Reading]) -> Opinion:
        """Its opinion of the queries as they are."""
        return self._opinion(self._logits(readings, self._as_it_is))

    def upright_support(
        self, readings: Sequence[Reading], reference: Tensor, params: Tensor, opinion: Opinion
    ) -> Tensor:
        """Log-odds (B, K) from its opinion, which holds as far as a pose is near the identity."""
        mechanism = self._framer.mechanism
        sides = params.new_tensor([[min(reading.frame)] for reading in readings])
        zoom = self._frames[reference].amin(2) / sides
        declared = mechanism.space.rescale(params, DECLARED_SIDE / sides, zoom)
        steps = Grid.of(mechanism).distance(declared, mechanism.space.identity(params.device))
        return UPRIGHT_WEIGHT * opinion.conviction - _COST_OF_A_STEP * steps

    def undone_support(
        self, readings: Sequence[Reading], reference: Tensor, params: Tensor, classes: Tensor
    ) -> Tensor:
        """Log-odds (M,) for claims that `params` took a reference of a class to a query."""
        mechanism = self._framer.mechanism
        geometry = geometry_of(mechanism)
        if not (geometry or mechanism.invertible):
            return torch.zeros_like(params[:, 0])

        def undo(content: Tensor, frame: Shape, rows: list[int]) -> Tensor:
            if geometry is None:
                own = mechanism.space.rescale(params[rows], min(self._shape) / min(frame))
                return mechanism.unapply(fill_frame(content, self._shape), own)
            zoom = (params.new_tensor(self._shape) / self._frames[reference[rows]]).amax(1)
            matrices = zooming(zoom) @ invert(geometry.matrix(params[rows]))
            return warp_reduced(content, frame, matrices, self._shape)

        conviction = self._opinion(self._logits(readings, undo)).conviction
        return _UNDONE_WEIGHT * conviction.gather(1, classes[:, None])[:, 0]

    def _as_it_is(self, content: Tensor, *_: object) -> Tensor:
        return fill_frame(content, self._shape)

    def _logits(
        self, readings: Sequence[Reading], view: Callable[[Tensor, Shape, list[int]], Tensor]
    ) -> Tensor:
        def logits(shapes: tuple[Shape, torch.Size], rows: list[int]) -> Iterator[Tensor]:
            piece = self._classifier.piece(readings[0].content)
            for start in range(0, len(rows), piece):
                part = rows[start : start + piece]
                views = view(torch.stack([readings[row].content for row in part]), shapes[0], part)
                yield from self._classifier(self._framer.like_references(views))

        kinds = ((reading.frame, reading.content.shape) for reading in readings)
        return torch.stack(map_groups(kinds, logits))

    def _opinion(self, logits: Tensor) -> Opinion:
        believed = logits.log_softmax(1)
        bounded = believed.clamp(min=-60)  # a masked output would swamp the mean
        conviction = (bounded - bounded.mean(1, keepdim=True)) / self._temperature
        return Opinion(believed[:, self._outputs], conviction[:, self._outputs])


def _temperature(conviction: Tensor, truth: Tensor) -> float:
    """Temperature scaling (Guo and others, 2017) on the references, which it may have learned.

    So however right it is, it gets no more than the usual conviction.
    """
    usual = conviction.abs().amax(1).median() + TINY
    tried = usual / _USUAL_CONVICTION * 2 ** torch.arange(0, 8, 0.25, device=truth.device)
    logits = UPRIGHT_WEIGHT * conviction[..., None] / tried
    losses = functional.cross_entropy(
        logits, truth[:, None].expand(-1, len(tried)), reduction="none"
    )
    return float(tried[losses.sum(0).argmin()])


def _order_in_use(as_numbers: list[str], truth: list[str], answers: list[int]) -> list[str]:
    """Whether the classifier has class 10 before 2, as text, or after it, as a number."""
    if as_numbers == (as_text := sorted(as_numbers)):
        return as_numbers
    telling = [
        (label, k)
        for label, k in zip(truth, answers, strict=True)
        if as_numbers.index(label) != as_text.index(label)
    ]
    for order in (as_numbers, as_text):
        if sum(order[k] == label for label, k in telling) > len(telling) * 2 / 3:
            return order
    raise MechkitError(
        "The classes sort differently as text and as numbers, and the classifier's answers on "
        "the references fit neither order. Name its outputs with "
        "mechkit.Classifier(model, classes=[...])."
    )
