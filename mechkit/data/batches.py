"""Run batched jobs over images of mixed sizes, in bounded memory and in order."""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import attrs
import torch
from torch import Tensor

from mechkit.batching import chunk_size
from mechkit.data.picture import Picture
from mechkit.data.sets import ImageSet
from mechkit.errors import UnreadableImageError
from mechkit.imaging import Shape, shape_of

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
_Read: TypeAlias = Picture | UnreadableImageError
_Item: TypeAlias = tuple[int, tuple[_Read, ...]]

log = logging.getLogger("mechkit")

_MOST_WINDOWS = 8  # in one: the host holds them too
_WINDOW_ITEMS = 1024
_WINDOW_VALUES = 2**21  # on a CPU, larger batches are slower


@attrs.frozen(eq=False, slots=False)
class Batch:
    """Pictures of one shape, for one device. One that is paired with many is in each row."""

    pictures: Sequence[Picture]
    device: torch.device

    @functools.cached_property
    def pixels(self) -> Tensor:
        """(B, C, H, W)"""
        return _stack([picture.pixels for picture in self.pictures], self.device)

    @functools.cached_property
    def mask(self) -> Tensor | None:
        """Which pixels (B, 1, H, W) are valid, or None if all are."""
        if all(picture.mask is None for picture in self.pictures):
            return None
        whole = torch.ones(1, *self.shape, dtype=torch.bool, device=self.device)
        return _stack([whole if p.mask is None else p.mask for p in self.pictures], self.device)

    def __len__(self) -> int:
        return len(self.pictures)

    @property
    def shape(self) -> Shape:
        return shape_of(self.pictures[0].pixels)

    def flattened(self) -> Tensor:
        """The pixels, with what is transparent laid on a plain ground."""
        if self.mask is None:
            return self.pixels
        return _stack([picture.flattened() for picture in self.pictures], self.device)


def _stack(images: Sequence[Tensor], device: torch.device) -> Tensor:
    if len(images) == 1:
        return images[0][None].to(device)
    if device.type != "cpu" or not all(image.is_cpu for image in images):
        is_mixed = len({image.device for image in images}) > 1
        images = [image.to(device) for image in images] if is_mixed else images
    return torch.stack(list(images)).to(device)


def map_groups(keys: Iterable[Key], job: Callable[[Key, list[int]], Iterable[T]]) -> list[T]:
    """Call `job` once for the positions of each distinct key, and put its results in order."""
    groups: dict[Key, list[int]] = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    results: dict[int, T] = {}
    for key, positions in groups.items():
        results.update(zip(positions, job(key, positions), strict=True))
    return [results[position] for position in range(len(results))]


def windows(
    items: Iterable[T], size: Callable[[T], int], device: torch.device
) -> Iterator[list[T]]:
    """Runs of items that are few enough to hold at once, given how many values each has."""
    window: list[T] = []
    values, room = 0, min(chunk_size(1, 1, device), _MOST_WINDOWS)
    for item in items:
        window.append(item)
        values += size(item)
        if len(window) == room * _WINDOW_ITEMS or values >= room * _WINDOW_VALUES:
            yield window
            window, values = [], 0
    if window:
        yield window


def read_all(images: ImageSet, indices: Sequence[int], device: torch.device) -> Iterator[_Read]:
    """Each picture or its error. Files are decoded a window ahead, and a lone image only once."""

    def read(index: int) -> _Read:
        try:
            return images.picture(index)
        except UnreadableImageError as error:
            return error.with_traceback(None)

    if len(images) == 1:
        yield from itertools.repeat(read(0), len(indices))
    elif not images.reads_ahead:
        yield from map(read, indices)
    else:
        runs = windows(map(read, indices), _values, device)
        with ThreadPoolExecutor(1, "mechkit-reader") as reader:
            coming: Future[list[_Read]] = reader.submit(next, runs, [])
            while run := coming.result():
                coming = reader.submit(next, runs, [])
                yield from run


def map_batches(
    sets: Sequence[ImageSet],
    job: Callable[..., Iterable[T]],
    unreadable: Callable[[int, UnreadableImageError], T],
    device: torch.device,
    indices: range | None = None,
) -> Iterator[T]:
    """Yield a result for each of `indices`, by default all of the last set.

    `job(indices, *batches)` gets a `Batch` from each set, for indices whose shapes agree. A set of
    one image is repeated. A batch on which torch fails is halved, until the image at fault is
    alone and counts as unreadable.
    """

    def attempt(items: list[_Item]) -> list[T]:
        numbers, rows = zip(*items, strict=True)
        try:
            batches = (Batch(column, device) for column in zip(*rows, strict=True))
            return list(job(list(numbers), *batches))
        except (RuntimeError, MemoryError) as error:
            log.debug("A batch of %d failed.", len(items), exc_info=True)
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if half := len(items) // 2:
            return attempt(items[:half]) + attempt(items[half:])
        name = sets[-1].names[numbers[0]]
        return [unreadable(numbers[0], UnreadableImageError(f"Cannot work on {name}: {cause}"))]

    def run(window: list[_Item], shapes: object, positions: list[int]) -> Iterable[T]:
        items = [window[position] for position in positions]
        if shapes is not None:
            return attempt(items)
        return [
            unreadable(index, next(x for x in row if isinstance(x, UnreadableImageError)))
            for index, row in items
        ]

    indices = range(len(sets[-1])) if indices is None else indices
    rows = zip(*(read_all(images, indices, device) for images in sets), strict=True)
    items = zip(indices, rows, strict=True)
    for window in windows(items, lambda item: sum(map(_values, item[1])), device):
        yield from map_groups(map(_shapes, window), functools.partial(run, window))
        window.clear()  # or it would be held while the next is read


def _shapes(item: _Item) -> tuple[torch.Size, ...] | None:
    shapes = tuple(read.pixels.shape for read in item[1] if isinstance(read, Picture))
    return shapes if len(shapes) == len(item[1]) else None


def _values(read: _Read) -> int:
    return read.pixels.numel() if isinstance(read, Picture) else 0
