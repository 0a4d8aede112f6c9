"""Answer any number of queries of any sizes, in order and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from mechkit.data.batches import Batch, map_batches, map_groups, windows
from mechkit.data.sets import ImageSet
from mechkit.errors import UnreadableImageError
from mechkit.imaging import is_blank, reduced, shape_of
from mechkit.recognition.answers import pooled_answers, verified_answers
from mechkit.recognition.attempts import Attempts
from mechkit.recognition.backgrounds import is_plain
from mechkit.recognition.engine import Engine
from mechkit.recognition.framing import WORKING_SIDE, Reading
from mechkit.recognition.robust import Robust
from mechkit.results import Classification

T = TypeVar("T")


class _Framed(NamedTuple):
    """A query that waits for others: once framed, images of any size share a batch."""

    name: str
    engine: Engine
    readings: list[Reading]
    scene: Tensor | None
    """The image (1, C, H, W), if it may get another attempt."""


_Item: TypeAlias = _Framed | Classification


def _read(
    queries: ImageSet,
    job: Callable[[list[str], Tensor], Iterable[T]],
    device: torch.device,
    share: range | None,
) -> Iterator[T | Classification]:
    """What `job(names, images)` makes of each query that is neither blank nor unreadable."""

    def read(indices: list[int], batch: Batch) -> list[T | Classification]:
        images, names = batch.flattened(), [queries.names[index] for index in indices]
        rows = zip(names, job(names, images), is_blank(images).tolist(), strict=True)
        return [
            Classification(query=name, status="blank", reason="It is one flat colour.")
            if blank
            else item
            for name, item, blank in rows
        ]

    def unreadable(index: int, error: UnreadableImageError) -> T | Classification:
        name, cause = queries.names[index], str(error)
        return Classification(query=name, status="unreadable", reason=cause, error=cause)

    return map_batches([queries], read, unreadable, device, share)


def robust_answers(
    queries: ImageSet, robust: Callable[[Tensor], Robust], device: torch.device, share: range
) -> Iterator[Classification]:
    """With no references. `robust` gives the classifier for a batch of images."""

    def answer(names: list[str], images: Tensor) -> list[Classification]:
        own = robust(images)
        return pooled_answers(own(images), own.classifier.classes, names)

    return _read(queries, answer, device, share)


def answers(
    queries: ImageSet, attempts: Attempts, share: range | None = None
) -> Iterator[Classification]:
    """A query that is not `ok` goes on to the next attempt, unless its background was plain."""
    first, *later = attempts.names

    def frame(names: list[str], images: Tensor) -> list[_Framed]:
        engine = attempts.engine(first, min(shape_of(images)))
        scenes: list[Tensor | None] = [None] * len(images)
        if later:
            small = reduced(images, WORKING_SIDE)
            plain = is_plain(small).tolist() if engine.framer.background else [False] * len(small)
            scenes = [None if own else small[row, None] for row, own in enumerate(plain)]
        framed = zip(names, engine.framer.read(images), scenes, strict=True)
        return [_Framed(name, engine, readings, scene) for name, readings, scene in framed]

    def again(attempt: str, item: _Item, answer: Classification) -> _Item:
        if isinstance(item, Classification) or item.scene is None or answer.status == "ok":
            return answer
        shape = item.readings[0].frame
        engine = attempts.engine(attempt, min(shape))
        return _Framed(item.name, engine, engine.framer.read(item.scene, shape)[0], None)

    device = attempts.setup.device
    for batch in windows(_read(queries, frame, device, share), _size, device):
        best = _decide(batch)
        for attempt in later:
            found = _decide([again(attempt, *pair) for pair in zip(batch, best, strict=True)])
            best = [max(pair, key=_merit) for pair in zip(best, found, strict=True)]
        yield from best


def _merit(answer: Classification) -> tuple[bool, float]:
    return answer.status == "ok", answer.score or 0


def _size(item: _Item) -> int:
    readings = item.readings if isinstance(item, _Framed) else []
    return sum(reading.close_up.numel() + reading.content.numel() for reading in readings)


def _decide(batch: list[_Item]) -> list[Classification]:
    def decide(engine: Engine | None, rows: list[int]) -> list[Classification]:
        items = [batch[row] for row in rows]
        if engine is None:
            return [item for item in items if isinstance(item, Classification)]
        framed = [item for item in items if isinstance(item, _Framed)]
        verdicts = engine([item.readings for item in framed])
        return verified_answers(verdicts, engine, [item.name for item in framed])

    engines = (item.engine if isinstance(item, _Framed) else None for item in batch)
    return map_groups(engines, decide)
