"""Run a batched job over images of mixed sizes, in bounded memory and in order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from mechkit.errors import UnreadableImageError

T = TypeVar("T")
_Item: TypeAlias = tuple[Tensor, ...] | UnreadableImageError

_WINDOW_ITEMS = 512
_WINDOW_VALUES = 2**24


def map_batches(
    count: int,
    read: Callable[[int], tuple[Tensor, ...]],
    job: Callable[..., Sequence[T]],
    unreadable: Callable[[int, UnreadableImageError], T],
    device: torch.device,
) -> Iterator[T]:
    """Yield one result for each index below `count`.

    `read(index)` gives an item's images. `job(indices, *batches)` gets items of equal shapes.
    """
    for window in _windows(count, read):
        results: dict[int, T] = {}
        groups: dict[tuple[torch.Size, ...], dict[int, tuple[Tensor, ...]]] = defaultdict(dict)
        while window:
            index, item = window.popitem()
            if isinstance(item, UnreadableImageError):
                results[index] = unreadable(index, item)
            else:
                groups[tuple(image.shape for image in item)][index] = item
            del item  # a large image must not outlive its batch
        for group in groups.values():
            indices = sorted(group)
            columns = zip(*map(group.pop, indices), strict=True)
            answers = job(indices, *(_stack(column).to(device) for column in columns))
            results.update(zip(indices, answers, strict=True))
        yield from (results[index] for index in sorted(results))


def _stack(images: Sequence[Tensor]) -> Tensor:
    return images[0][None] if len(images) == 1 else torch.stack(list(images))


def _windows(count: int, read: Callable[[int], tuple[Tensor, ...]]) -> Iterator[dict[int, _Item]]:
    window: dict[int, _Item] = {}
    values = 0
    for index in range(count):
        try:
            window[index] = read(index)
            values += _size(window[index])
        except UnreadableImageError as error:
            window[index] = error
        if len(window) == _WINDOW_ITEMS or values >= _WINDOW_VALUES or index == count - 1:
            yield window
            window, values = {}, 0


def _size(item: _Item) -> int:
    return sum(image.numel() for image in item) if isinstance(item, tuple) else 0
