"""Run batched jobs over images of mixed sizes, in bounded memory and in order."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from mechkit.data.sets import ImageSet
from mechkit.errors import UnreadableImageError

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
_Item: TypeAlias = tuple[int, tuple[Tensor, ...] | UnreadableImageError]

_WINDOW_ITEMS = 1024
_WINDOW_VALUES = 2**21  # on a CPU, larger batches are slower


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
    values, room = 0, 1 if device.type == "cpu" else 8
    for item in items:
        window.append(item)
        values += size(item)
        if len(window) == room * _WINDOW_ITEMS or values >= room * _WINDOW_VALUES:
            yield window
            window, values = [], 0
    if window:
        yield window


def map_batches(
    sets: Sequence[ImageSet],
    job: Callable[..., Iterable[T]],
    unreadable: Callable[[int, UnreadableImageError], T],
    device: torch.device,
    indices: range | None = None,
) -> Iterator[T]:
    """Yield a result for each of `indices`, by default all of the last set.

    `job(indices, *batches)` gets a batch from each set, for indices whose shapes agree. A set of
    one image is repeated.
    """
    readers = [functools.lru_cache(maxsize=len(images) == 1)(images.read) for images in sets]

    def read(index: int) -> _Item:
        try:
            return index, tuple(own(index % len(s)) for own, s in zip(readers, sets, strict=True))
        except UnreadableImageError as error:
            return index, error.with_traceback(None)

    def run(window: list[_Item], shapes: object, positions: list[int]) -> Iterable[T]:
        items = dict(window[position] for position in positions)
        if shapes is None:
            return [
                unreadable(i, e) for i, e in items.items() if isinstance(e, UnreadableImageError)
            ]
        columns = zip(*(item for item in items.values() if isinstance(item, tuple)), strict=True)
        return job(list(items), *(_stack(column).to(device) for column in columns))

    items = map(read, range(len(sets[-1])) if indices is None else indices)
    for window in windows(items, _values, device):
        yield from map_groups(map(_shapes, window), functools.partial(run, window))
        window.clear()  # or it would be held while the next is read


def _shapes(item: _Item) -> tuple[torch.Size, ...] | None:
    _, images = item
    return tuple(image.shape for image in images) if isinstance(images, tuple) else None


def _values(item: _Item) -> int:
    return sum(shape.numel() for shape in _shapes(item) or ())


def _stack(images: Sequence[Tensor]) -> Tensor:
    return images[0][None] if len(images) == 1 else torch.stack(list(images))
