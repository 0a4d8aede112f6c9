"""The references themselves, small enough to keep: all that a recognizer is rebuilt from."""

import functools
import hashlib
import logging
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mechkit.data.batches import Batch, map_batches, map_groups, windows
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError
from mechkit.imaging import Shape, is_blank, mean_side, reduced, shape_of
from mechkit.interfaces import Embedding
from mechkit.recognition.framing import LARGEST_SIDE, WORKING_SIDE, Framer, Reading, whole_view

T = TypeVar("T")
log = logging.getLogger("mechkit")


class Reference(NamedTuple):
    name: str
    label: str
    frame: Shape
    """The shape that it came in."""
    pixels: Tensor
    """Bytes (C, H, W) on the CPU, perhaps reduced."""
    levels: tuple[float, float]
    """The values that 0 and 255 stand for."""
    vector: Tensor | None = None
    """Its pretrained embedding."""

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.pixels.numpy().tobytes()).digest()


class Library(ImageSet):
    """References in an order that their content decides, so that no answer depends on theirs."""

    def __init__(self, references: Iterable[Reference]) -> None:
        super().__init__()
        self.name = "references"
        self.references = sorted(references, key=lambda r: (r.digest, r.label, r.name))
        self.names = [reference.name for reference in self.references]
        self.labels = [reference.label for reference in self.references]
        self.frames = [reference.frame for reference in self.references]
        self.shorter_side = statistics.median_low(map(min, self.frames))
        self.mean_side = statistics.median_low(map(mean_side, self.frames))

    @functools.cached_property
    def classes(self) -> list[str]:
        return super().classes

    def read(self, index: int) -> Tensor:
        return _decoded([self.references[index]], torch.device("cpu"))[0]

    def map(
        self, job: Callable[[Tensor, Shape], Iterable[T]], rows: Iterable[int], device: torch.device
    ) -> Iterator[T]:
        """A result for each row. `job` gets batches of images and the shape that they came in."""
        chosen = (self.references[row] for row in rows)
        for window in windows(chosen, lambda reference: reference.pixels.numel(), device):

            def run(_: object, places: list[int], window: list[Reference] = window) -> Iterable[T]:
                alike = [window[place] for place in places]
                return job(_decoded(alike, device), alike[0].frame)

            yield from map_groups(((r.frame, r.pixels.shape) for r in window), run)

    def readings(
        self, framer: Framer, rows: Iterable[int], device: torch.device
    ) -> Iterator[Reading]:
        def read(images: Tensor, frame: Shape) -> Iterator[Reading]:
            return (own for [own] in framer.read(images, frame, alternatives=False))

        return self.map(read, rows, device)

    def vectors(self) -> Tensor:
        return torch.stack([own.vector for own in self.references if own.vector is not None])

    def embedded(self, embedding: Embedding | None, device: torch.device) -> "Library":
        """With any vectors that are missing computed."""
        if embedding is None:
            return self
        rows = [row for row, own in enumerate(self.references) if own.vector is None]
        views = self.map(lambda images, _: whole_view(images), rows, device)
        vectors = (
            vector
            for window in windows(views, Tensor.numel, device)
            for vector in embedding(torch.stack(window)).cpu()
        )
        return Library(
            own._replace(vector=next(vectors)) if own.vector is None else own
            for own in self.references
        )


def _decoded(references: list[Reference], device: torch.device) -> Tensor:
    pixels = torch.stack([reference.pixels for reference in references]).to(device)
    low, high = torch.tensor([r.levels for r in references], device=device).T[..., None, None, None]
    return torch.addcmul(low, high - low, pixels / 255)


def _kept_side(images: Tensor) -> float:
    """A small mark on a large page keeps the pixels that it needs."""
    if mean_side(shape_of(images)) <= WORKING_SIDE:
        return WORKING_SIDE
    small = reduced(images, 64).mean(1).flatten(1)
    marks = (small - small.median(1, keepdim=True).values).abs()
    share = (marks > 0.2 * marks.amax(1, keepdim=True)).float().mean(1).min()
    return WORKING_SIDE if share > 0.01 else LARGEST_SIDE


def read_references(images: ImageSet, device: torch.device) -> list[Reference]:
    """Blank and unreadable ones are left out with a warning. No class may be left empty."""

    def keep(indices: list[int], batch: Batch) -> Iterator[Reference | str]:
        whole = batch.flattened()
        for part in [whole] if mean_side(batch.shape) <= WORKING_SIDE else whole.split(1):
            pixels = reduced(part, _kept_side(part))
            low, high = pixels.flatten(1).aminmax(dim=1)
            span = (high - low).view(-1, 1, 1, 1)
            data = ((pixels - low.view_as(span)) * (255 / span)).nan_to_num().round().byte().cpu()
            columns = is_blank(part).tolist(), data, zip(low.tolist(), high.tolist(), strict=True)
            for blank, own, levels in zip(*columns, strict=True):
                name, label = images.names[index := indices.pop(0)], str(images.labels[index])
                yield (
                    f"{name} is blank."
                    if blank
                    else Reference(name, label, batch.shape, own, levels)
                )

    references = []
    for entry in map_batches([images], keep, lambda _, error: str(error), device):
        if isinstance(entry, str):
            log.warning("%s This reference is left out.", entry)
        else:
            references.append(entry)
    if not references:
        raise MechkitError(
            f"The references in {images.name} are blank or unreadable. Replace them."
        )
    if empty := set(images.classes) - {reference.label for reference in references}:
        raise MechkitError(f"The class {min(empty)!r} has no usable reference. Add one.")
    return references
