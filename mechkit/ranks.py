"""Share work among the processes that `torchrun` starts. Alone, a process is rank 0 of 1."""

import contextlib
import contextvars
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

import attrs
import torch
import torch.distributed as dist

T = TypeVar("T")

_ROUND = 512


@attrs.frozen
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process prints and writes for all."""
        return self.rank == 0

    def share(self, total: int) -> range:
        """This process's indices."""
        return range(self.rank, total, self.count)

    def wait(self) -> None:
        """Return once every rank has come this far."""
        list(self.merge([None], self.count))

    def merge(self, own: Iterable[T], total: int) -> Iterator[T]:
        """Every rank's results for its `share`, in the order of the indices, on every rank."""
        own = iter(own)
        if self.count == 1:
            yield from own
            return
        for _ in range(0, total, _ROUND * self.count):
            parts: list[list[T]] = [[] for _ in range(self.count)]
            dist.all_gather_object(parts, list(itertools.islice(own, _ROUND)))
            yield from (parts[n % self.count][n // self.count] for n in range(sum(map(len, parts))))


_current = contextvars.ContextVar("ranks", default=Ranks())  # noqa: B039 - it is frozen


def ranks() -> Ranks:
    return _current.get()


def _backend() -> str:
    """NCCL is missing on Windows, and refuses two ranks on one GPU."""
    has_own_gpu = int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
    return "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"


@contextlib.contextmanager
def distributed() -> Iterator[Ranks]:
    """Under `torchrun`, share the calls in this block among its processes. All must make them."""
    if not dist.is_torchelastic_launched():
        yield ranks()
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    joins = not dist.is_initialized()
    if joins:
        dist.init_process_group(_backend())
    token = _current.set(Ranks(dist.get_rank(), dist.get_world_size()))
    try:
        yield ranks()
    finally:
        _current.reset(token)
        if joins:
            dist.destroy_process_group()
