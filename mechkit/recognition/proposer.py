"""The classifier's part in the engine: it proposes classes, then judges the undone views."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn.functional import softplus

from mechkit.data.batches import map_groups
from mechkit.errors import MechkitError
from mechkit.imaging import Shape, fill_frame
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import affine_matrix, invert, warp_reduced
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.recognition.classifier import Classifier
from mechkit.recognition.framing import Reading
from mechkit.recognition.library import Library
from mechkit.search.grid import Grid

# Weights in log-odds, from a logistic fit on held-out training digits, rotated and upright.
_UNDONE_WEIGHT = 0.385
_UPRIGHT_WEIGHT = 0.54
_COST_OF_A_STEP = 0.45
_USUAL_CONVICTION = 15  # of the classifier of that fit, for an upright image
_SPECIMENS = 24
_WITNESSES = 200


class Opinion(NamedTuple):
    """The classifier on the references' classes: each is (B, K)."""

    log_probabilities: Tensor
    conviction: Tensor
    """Logits about their mean. Unlike probabilities, they stay low for a view like no class."""


class Proposer:
    def __init__(self, classifier: Classifier, library: Library) -> None:
        self._library = library
        self._shape = classifier.size or library.frames[0]
        channels = classifier.channels or library.framer.channels
        self._classifier = attrs.evolve(
            classifier,
            size=self._shape,
            channels=channels,
            classes=classifier.classes or library.classes,
        )
        self._outputs = list(range(len(library.classes)))
        named = classifier.classes or self._order_in_use()
        if missing := [label for label in library.classes if label not in named]:
            raise MechkitError(
                f"The classifier has no class {missing[0]!r}. Name the references' classes as "
                "it does."
            )
        self._outputs = [named.index(label) for label in library.classes]

    def _order_in_use(self) -> list[str]:
        """Whether the classifier has class 10 before 2, as text, or after it, as a number."""
        as_numbers, as_text = self._library.classes, sorted(self._library.classes)
        if as_numbers == as_text:
            return as_numbers
        classes = self._library.references.classes
        truth = [as_numbers[k] for k in classes[:: -(-len(classes) // _WITNESSES)].tolist()]
        answers = self.propose(self._library.specimens(_WITNESSES)).conviction.argmax(1).tolist()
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

    @functools.cached_property
    def _temper(self) -> float:
        """What its convictions are scaled by: larger logits make it no likelier to be right."""
        usual = self.propose(self._library.specimens(_SPECIMENS)).conviction.amax(1).median()
        return _USUAL_CONVICTION / max(float(usual), _USUAL_CONVICTION)

    def propose(self, readings: Sequence[Reading]) -> Opinion:
        """Its opinion of the queries as they are."""
        return self._ask(readings, lambda content, *_: fill_frame(content, self._shape))

    def support(
        self,
        readings: Sequence[Reading],
        classes: Tensor,
        reference: Tensor,
        params: Tensor,
        proposed: Tensor,
    ) -> Tensor:
        """Log-odds (M,) for claims that `params`, between canvases, took a reference to a query.

        Either the classifier agrees once that pose is undone, or it `proposed` the class, with
        this conviction, for the query as it is and the pose is near the identity.
        """
        library, mechanism = self._library, self._library.framer.mechanism
        queries = torch.stack([reading.matrix for reading in readings])
        params = library.framer.unframed(params, library.matrices[reference], queries)
        frames = params.new_tensor([library.frames[n] for n in reference.tolist()])
        sides = params.new_tensor([min(reading.frame) for reading in readings])
        declared = mechanism.space.rescale(params, DECLARED_SIDE / sides, frames.amin(1) / sides)
        steps = Grid.of(mechanism).distance(declared, mechanism.space.identity(params.device))
        upright = _UPRIGHT_WEIGHT * self._temper * proposed - _COST_OF_A_STEP * steps
        geometry = geometry_of(mechanism)
        if not (geometry or mechanism.invertible):
            return softplus(upright)

        def undo(content: Tensor, frame: Shape, rows: list[int]) -> Tensor:
            if geometry is None:
                own = mechanism.space.rescale(params[rows], min(self._shape) / min(frame))
                return mechanism.unapply(fill_frame(content, self._shape), own)
            zoom = (params.new_tensor(self._shape) / frames[rows]).amax(1)
            matrices = affine_matrix(xx=zoom, yy=zoom) @ invert(geometry.matrix(params[rows]))
            return warp_reduced(content, frame, matrices, self._shape)

        undone = self._ask(readings, undo).conviction.gather(1, classes[:, None])[:, 0]
        return upright.logaddexp(_UNDONE_WEIGHT * self._temper * undone)

    def _ask(
        self, readings: Sequence[Reading], view: Callable[[Tensor, Shape, list[int]], Tensor]
    ) -> Opinion:
        def logits(shapes: tuple[Shape, torch.Size], rows: list[int]) -> Iterator[Tensor]:
            piece = self._classifier.piece(readings[0].content)
            for start in range(0, len(rows), piece):
                part = rows[start : start + piece]
                views = view(torch.stack([readings[row].content for row in part]), shapes[0], part)
                yield from self._classifier(self._library.framer.like_references(views))

        kinds = ((reading.frame, reading.content.shape) for reading in readings)
        believed = torch.stack(map_groups(kinds, logits)).log_softmax(1)
        bounded = believed.clamp(min=-60)  # a masked output would swamp the mean
        conviction = bounded - bounded.mean(1, keepdim=True)
        return Opinion(believed[:, self._outputs], conviction[:, self._outputs])
