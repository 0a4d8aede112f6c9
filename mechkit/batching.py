"""How work is sized and skipped on each kind of device.

A CPU wants batches that fit its cache, and skips rows that need no work. A GPU wants large
batches, and does spare work sooner than it could tell the host which rows are left.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

_GPU_ROOM = 32
_SPARE_OCTAVES = 5


def chunk_size(budget: int, each: int, device: torch.device) -> int:
    """How many items of `each` values go at once, where a CPU takes `budget` values."""
    return max(1, budget * (1 if device.type == "cpu" else _GPU_ROOM) // max(1, each))


def rows_to_do(wanted: Tensor) -> Tensor:
    """Indices that hold at least the `wanted` (N,), for work that would do the others no harm."""
    if wanted.is_cpu:
        return wanted.nonzero()[:, 0]
    return torch.arange(len(wanted), device=wanted.device)


def chosen(wins: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`new` where `wins`, and else `old`. The mask matches their leading axes."""
    return new.where(wins.view(*wins.shape, *[1] * (new.ndim - wins.ndim)), old)


@functools.lru_cache(maxsize=1024, typed=True)
@torch.inference_mode(False)
def _constant(device: torch.device, *values: Hashable) -> Tensor:
    return torch.tensor(values, device=device)


def constant(values: Sequence[Hashable], device: torch.device) -> Tensor:
    """A few numbers, copied to the device only once. The tensor is shared: never change it."""
    return _constant(device, *values)


def on_host(*tensors: Tensor) -> list[Tensor]:
    """These tensors on the CPU, after one wait for them all."""
    if tensors[0].is_cpu:
        return list(tensors)
    whole = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu()
    parts = whole.split([tensor.numel() for tensor in tensors])
    return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def by_octave(
    factors: Tensor,
    least: float,
    most: float,
    job: Callable[[float, Tensor | slice], Sequence[Tensor]],
) -> Sequence[Tensor]:
    """For all rows, what `job(factor, rows)` gives at the power of two nearest to their own."""
    low, high = (round(math.log2(end)) for end in (min(least, most), most))
    octaves = factors.nan_to_num(most).clamp(2.0**low, 2.0**high).log2().round()
    if not factors.is_cpu and high - low < _SPARE_OCTAVES:
        found = job(2.0**high, slice(None))
        for octave in range(low, high):
            parts = zip(job(2.0**octave, slice(None)), found, strict=True)
            found = [chosen(octaves == octave, new, old) for new, old in parts]
        return found
    present = octaves.unique().tolist() or [high]
    if len(present) == 1:
        return job(2.0 ** present[0], slice(None))
    groups = [(octaves == octave).nonzero()[:, 0] for octave in present]
    results = (job(2.0**octave, rows) for octave, rows in zip(present, groups, strict=True))
    order = torch.cat(groups).argsort()
    return [torch.cat(column)[order] for column in zip(*results, strict=True)]
