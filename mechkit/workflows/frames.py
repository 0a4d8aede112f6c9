"""The frames of a stack, read a few at a time and on one scale of values."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from mechkit.alignment.stacks import Frames
from mechkit.data.batches import read_all
from mechkit.data.picture import Picture
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import is_blank, reduced, resize, shape_of
from mechkit.results import Status

_SIDE = 512  # larger frames are measured at this mean side


class Fault(NamedTuple):
    """Why a frame cannot be measured."""

    status: Status
    reason: str


class Stack:
    """A frame is one page, or all the channels and slices of a hyperstack's time point."""

    def __init__(self, images: ImageSet, device: torch.device) -> None:
        if len(images) < 2:
            raise MechkitError(
                f"{images.name} holds one image. Give a multi-page TIFF or a folder of frames."
            )
        self.images, self._device = images, device
        pages = enumerate(read_all(images, range(len(images)), device))
        usable = ((n, p) for n, p in pages if isinstance(p, Picture) and not _is_blank(p))
        if (found := next(usable, None)) is None:
            raise MechkitError(f"Every frame of {images.name} is blank or unreadable. Check them.")
        page, self.model = found
        self.depth = _pages_a_frame(self.model.calibration.imagej, len(images))
        self.start = page // self.depth
        """The first frame that shows anything, of which `model` is a page."""
        self._spread, self._mean = torch.std_mean(self.model.pixels.to(device))

    def __len__(self) -> int:
        return len(self.images) // self.depth

    def pages(self, frame: int) -> range:
        return range(frame * self.depth, (frame + 1) * self.depth)

    def read(self, frames: Sequence[int]) -> Iterator[Frames | Fault]:
        indices = [page for frame in frames for page in self.pages(frame)]
        pages = read_all(self.images, indices, self._device)
        while group := list(itertools.islice(pages, self.depth)):
            yield self._frame(group)

    def _frame(self, group: list[Picture | UnreadableImageError]) -> Frames | Fault:
        pictures = [page for page in group if isinstance(page, Picture)]
        if not pictures:
            return Fault("unreadable", str(group[0]))
        if any(picture.shape != self.model.shape for picture in pictures):
            return Fault("no_match", "the frame differs in size from the first")
        if all(map(_is_blank, pictures)):
            return Fault("blank", "the frame is one flat colour")
        greys = [p.at_levels(self.model.levels).pixels.mean(0).to(self._device) for p in pictures]
        grey = reduced((torch.stack(greys).mean(0) - self._mean)[None, None] / self._spread, _SIDE)
        valid = torch.ones_like(grey, dtype=torch.bool)
        for mask in (picture.mask for picture in pictures if picture.mask is not None):
            valid &= resize(mask[None].to(grey), shape_of(grey)) > 0.99
        return Frames(grey, valid)


def _is_blank(picture: Picture) -> bool:
    return bool(is_blank(picture.pixels[None]))


def _pages_a_frame(imagej: str, count: int) -> int:
    stated = {key: int(n) for key, n in re.findall(r"^(\w+)=([1-9]\d*)$", imagej, re.MULTILINE)}
    frames = stated.get("frames", 1)
    depth = count // frames if frames > 1 else stated.get("channels", 1)
    return depth if stated.get("images") == count and 0 < depth < count and not count % depth else 1
