"""Answer any number of queries of any sizes, in order and in bounded memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mechkit.data.batches import Batch, map_batches, map_groups, windows
from mechkit.data.sets import ImageSet
from mechkit.errors import UnreadableImageError
from mechkit.imaging import is_blank
from mechkit.ranks import ranks
from mechkit.recognition.answers import pooled_answers, verified_answers
from mechkit.recognition.engine import Engine
from mechkit.recognition.framing import Reading
from mechkit.recognition.robust import Robust
from mechkit.results import Classification


class _Framed(NamedTuple):
    """A query that waits for others: once framed, images of any size share a batch."""

    name: str
    engine: Engine
    readings: list[Reading]


def answers(
    queries: ImageSet, recogniser: Callable[[Tensor], Engine | Robust], device: torch.device
) -> Iterator[Classification]:
    """Answers to this process's share. `recogniser` gives what answers a batch of images."""

    def read(indices: list[int], batch: Batch) -> list[_Framed | Classification]:
        images = batch.flattened()
        names, own = [queries.names[index] for index in indices], recogniser(images)
        found: Sequence[_Framed | Classification]
        if isinstance(own, Robust):
            found = pooled_answers(own(images), own.classifier.classes, names)
        else:
            found = list(
                map(_Framed, names, itertools.repeat(own), own.library.framer.read(images))
            )
        return [
            Classification(query=name, status="blank") if blank else item
            for name, item, blank in zip(names, found, is_blank(images).tolist(), strict=True)
        ]

    def unreadable(index: int, error: UnreadableImageError) -> _Framed | Classification:
        return Classification(query=queries.names[index], status="unreadable", error=str(error))

    items = map_batches([queries], read, unreadable, device, ranks().share(len(queries)))
    for batch in windows(items, _size, device):
        yield from _decide(batch)


def _size(item: _Framed | Classification) -> int:
    readings = item.readings if isinstance(item, _Framed) else []
    return sum(reading.canvas.numel() + reading.content.numel() for reading in readings)


def _decide(batch: list[_Framed | Classification]) -> list[Classification]:
    def decide(engine: Engine | None, rows: list[int]) -> list[Classification]:
        items = [batch[row] for row in rows]
        if engine is None:
            return [item for item in items if isinstance(item, Classification)]
        names, _, readings = zip(
            *(item for item in items if isinstance(item, _Framed)), strict=True
        )
        return verified_answers(engine(readings), engine.library, names)

    return map_groups(
        (item.engine if isinstance(item, _Framed) else None for item in batch), decide
    )
