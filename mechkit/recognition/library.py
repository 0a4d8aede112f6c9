"""The references, read once and framed."""

import logging
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.data.batches import Batch, map_batches
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError
from mechkit.imaging import Shape, is_blank, reduced
from mechkit.interfaces import References
from mechkit.mechanisms.base import Mechanism
from mechkit.recognition.framing import Framer, Reading

log = logging.getLogger("mechkit")

_JUDGED = 48


class _Entry(NamedTuple):
    position: int
    canvas: Tensor
    matrix: Tensor
    frame: Shape


@attrs.frozen
class Library:
    """Row n of each list and tensor is the nth usable reference."""

    classes: list[str]
    framer: Framer
    references: References
    names: list[str]
    matrices: Tensor
    frames: list[Shape]
    _images: ImageSet

    def original(self, name: str) -> Tensor:
        """A reference as it was given."""
        return self._images.read(self._images.names.index(name))

    def specimens(self, most: int) -> list[Reading]:
        """Some of the references, read as queries are."""
        names = self.names[:: -(-len(self.names) // most)]
        images = (self.original(name)[None].to(self.matrices.device) for name in names)
        return [self.framer.read(image)[0][0] for image in images]

    @classmethod
    def read(
        cls, images: ImageSet, mechanism: Mechanism, size: int, device: torch.device
    ) -> "Library":
        framer = Framer.suited_to(_sample(images, device), mechanism, size)

        def frame(indices: list[int], batch: Batch) -> list[_Entry | str]:
            pixels = batch.flattened()
            rows = zip(indices, is_blank(pixels).tolist(), framer.read(pixels), strict=True)
            return [
                f"{images.names[index]} is blank."
                if blank
                else _Entry(index, reading.canvas, reading.matrix, reading.frame)
                for index, blank, (reading, *_) in rows
            ]

        entries = []
        for entry in map_batches([images], frame, lambda _, error: str(error), device):
            if isinstance(entry, str):
                log.warning("%s This reference is left out.", entry)
            else:
                entries.append(entry)
        indices, canvases, matrices, frames = zip(*entries, strict=True)
        classes, labels = images.classes, [str(images.labels[index]) for index in indices]
        if empty := set(classes) - set(labels):
            raise MechkitError(f"The class {min(empty)!r} has no usable reference. Add one.")
        number = {label: k for k, label in enumerate(classes)}
        numbers = torch.tensor([number[label] for label in labels], device=device)
        references = References(torch.stack(canvases), numbers, len(classes))
        names = [images.names[index] for index in indices]
        return cls(classes, framer, references, names, torch.stack(matrices), list(frames), images)


def _sample(images: ImageSet, device: torch.device) -> list[Tensor]:
    def shrink(_: list[int], batch: Batch) -> list[Tensor | None]:
        small = reduced(batch.flattened(), 64)
        return [None if is_blank(image) else image for image in small.split(1)]

    found = map_batches([images.thinned(_JUDGED)], shrink, lambda *_: None, device)
    if usable := [image for image in found if image is not None]:
        return usable
    raise MechkitError(f"The references in {images.name} are blank or unreadable. Replace them.")
