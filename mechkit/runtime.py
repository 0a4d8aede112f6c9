"""Devices, progress bars and safe writes."""

import contextlib
import gc
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from mechkit.errors import MechkitError
from mechkit.ranks import ranks

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
Device: TypeAlias = str | torch.device


def pick_device(device: Device = "auto") -> torch.device:
    """The named device; `auto` is a CUDA GPU where there is one, else the CPU."""
    if device == "auto":
        return pick_device("cuda" if torch.cuda.is_available() else "cpu")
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


@contextlib.contextmanager
def light_collections() -> Iterator[None]:
    """Keep the garbage collector from walking torch's own objects again and again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def with_progress(
    items: Iterable[T], description: str, total: int, shown: bool, done: int = 0
) -> Iterator[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    if not (shown and ranks().leads and sys.stderr.isatty()):
        yield from items
        return
    # Left to itself, rich would send piped results to the bar's terminal.
    with Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield from bar.track(items, total, done, description=escape(description))


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[Path]) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would replace an input."""
    paths = [Path(path) for path in outputs if path is not None]
    taken = {_identity(file) for file in inputs if file.exists()} if paths else set()
    if len({path.resolve() for path in paths}) < len(paths):
        raise MechkitError("Two outputs have the same name. Give each its own.")
    for path in paths:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise MechkitError(
                f"Cannot write {path}. Name a file in a folder that you may write to."
            )
        if path.exists() and _identity(path) in taken:
            raise MechkitError(f"Writing {path} would overwrite an input. Choose another output.")


def _identity(file: Path) -> tuple[int, int]:
    """The same for every name of one file, links included."""
    status = file.stat()
    return status.st_dev, status.st_ino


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
