"""Devices, progress bars and safe writes."""

import contextlib
import gc
import logging
import os
import random
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

import torch

from mechkit.errors import MechkitError, printable
from mechkit.ranks import ranks

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
Device: TypeAlias = str | torch.device


def _keep_as_text(record: logging.LogRecord) -> bool:
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    return True


logging.getLogger("mechkit").addFilter(_keep_as_text)


def pick_device(device: Device = "auto") -> torch.device:
    """The named device; `auto` is a CUDA GPU where there is one, else the CPU."""
    if device == "auto":
        return pick_device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        # Some devices, such as Apple's, lack the double precision and solvers that fits need.
        probe = torch.eye(2, dtype=torch.float64, device=device)
        torch.linalg.eigh(probe).eigenvalues.tolist()
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise MechkitError(f"Cannot use device {device!r}: {cause}. Try `cpu` or `auto`.") from None


def fast_type(device: torch.device) -> torch.dtype:
    """bfloat16 on hardware that is faster at it, and else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    """Compute in the `fast_type`. Keep sampling grids outside."""
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_type(device) == torch.bfloat16)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Compute in float32 and outside autocast, whatever the caller has set for its own work."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with contextlib.ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        torch.set_default_dtype(default)


@contextlib.contextmanager
def within_memory(subject: str, remedy: str) -> Iterator[None]:
    """Report a failed allocation as a mistake that the user can mend."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only on a GPU does torch have a class for this.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not re.search(
            "can't allocate memory|not enough memory|size calculation overflowed", str(error)
        ):
            raise
        raise MechkitError(f"{subject} does not fit in memory. {remedy}") from None


@contextlib.contextmanager
def light_collections() -> Iterator[None]:
    """Keep the garbage collector from walking torch's own objects again and again."""
    if gc.get_freeze_count():  # the caller froze them, and thawing would undo that
        yield
        return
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
    state = random.getstate()
    from rich import console, markup, progress  # importing it draws from `random`

    random.setstate(state)
    # Left to itself, rich would send piped results to the bar's terminal.
    with progress.Progress(
        console=console.Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield from bar.track(items, total, done, description=markup.escape(description))


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[Path]) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would replace an input."""
    paths = [Path(path) for path in outputs if path is not None]
    taken = {_identity(file) for file in inputs if file.exists()} if paths else set()
    if len({path.resolve() for path in paths}) < len(paths):
        raise MechkitError("Two outputs have the same name. Give each its own.")
    for path in paths:
        _check_writable(path)
        if path.exists() and _identity(path) in taken:
            raise MechkitError(f"Writing {path} would overwrite an input. Choose another output.")


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _check_writable(path: Path) -> None:
    # Replacing asks only the folder, and root may write anything, so the mode is read too.
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise MechkitError(f"Cannot write {path}: it is read-only. Choose another output.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    can_create = folder.is_dir() and os.access(folder, os.W_OK)
    if path.is_dir() or not (can_create or _is_stream(path)):
        raise MechkitError(f"Cannot write {path}. Name a file in a folder that you may write to.")


def _identity(file: Path) -> tuple[int, int]:
    """The same for every name of one file, links included."""
    status = file.stat()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds.

    A file that is replaced keeps its mode. A pipe or a device is written through.
    """
    _check_writable(path := Path(path))
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder, path.name))
            with scratch.open("rb") as written, path.open("wb") as stream:
                shutil.copyfileobj(written, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        if path.exists():
            scratch.touch(0o600)
            shutil.copymode(path, scratch)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
