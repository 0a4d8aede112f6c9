"""Devices, progress bars and safe writes."""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from mechkit.errors import MechkitError

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
Device: TypeAlias = str | torch.device


def pick_device(device: Device = "auto") -> torch.device:
    """The named device; `auto` is a CUDA GPU where there is one, else the CPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise MechkitError(f"Cannot use device {device!r}: {cause}. Try `cpu` or `auto`.") from None


def mixed_precision(device: torch.device) -> torch.autocast:
    """Compute in bfloat16 on hardware that is faster at it. Keep sampling grids outside."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def with_progress(
    items: Iterable[T], description: str, total: int, shown: bool, done: int = 0
) -> Iterable[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    if not (shown and sys.stderr.isatty()):
        return items
    console = Console(stderr=True)
    return track(items, description, total=total, completed=done, console=console, transient=True)


def check_output(path: PathLike, inputs: Iterable[Path] = ()) -> Path:
    """Refuse, before any work is done, an output that cannot be written or is one of `inputs`."""
    path = Path(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise MechkitError(f"Cannot write {path}. Name a file in a folder that you may write to.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise MechkitError(f"Writing {path} would overwrite an input. Choose another output.")
    return path


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
