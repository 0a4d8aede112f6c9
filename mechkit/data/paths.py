"""The images at a path: a file, an `.npz` or a folder."""

import logging
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from natsort import natsorted, ns

from mechkit.data.files import PAGED_SUFFIXES, PHOTO_SUFFIXES, FileImages, items_in, source_at
from mechkit.data.limits import check_bytes, check_pages
from mechkit.data.memory import ArrayImages
from mechkit.data.npy import Header
from mechkit.data.pixels import Array, as_batch
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError

log = logging.getLogger("mechkit")


def open_path(path: Path, skip: Callable[[Path], bool] | None = None) -> ImageSet:
    """`skip` marks files that a folder leaves out."""
    if path.is_dir():
        return _open_folder(path, skip)
    if path.suffix.lower() == ".npz":
        return read_npz(path, str(path))
    return FileImages(str(path), items_in(source_at(path), str(path), path.stem))


def read_npz(path: Path, name: str) -> ImageSet:
    """The `images` and optional `labels` of an `.npz` file."""
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [member.removesuffix(".npy") for member in archive.namelist()]
            arrays = {key: _unpack(archive, key) for key in ("images", "labels") if key in keys}
    except MechkitError:
        raise
    except MemoryError:
        raise MechkitError(
            f"{path} does not fit in memory. Save it as an .npy or a TIFF, which are streamed."
        ) from None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MechkitError(
            f"Cannot read {path}: {error}. Save it again with numpy.savez, as plain arrays."
        ) from None
    if "images" not in arrays:
        raise MechkitError(f"{path} has no array named 'images', only {keys}. Rename one.")
    if arrays["images"].ndim == 2:
        raise MechkitError(
            f"The `images` of {path} have two axes, so they may be flattened. Reshape them to "
            "NxHxW, with N = 1 for one image."
        )
    check_pages(len(as_batch(arrays["images"], name)), name)
    images = ArrayImages(arrays["images"], arrays.get("labels"), name)
    if not len(images):
        raise MechkitError(f"{path} holds no images. Add some to its `images`.")
    images.files = [path]
    return images


def _unpack(archive: zipfile.ZipFile, key: str) -> Array:
    with archive.open(f"{key}.npy") as member:
        header = Header.read(member)
        check_bytes(math.prod(header.shape) * header.dtype.itemsize, str(archive.filename))
        member.seek(0)
        return np.lib.format.read_array(member)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _image_files(folder: Path) -> Iterator[Path]:
    def warn(error: OSError) -> None:
        log.warning("Cannot list %s: %s. Its images are left out.", error.filename, error.strerror)

    seen, suffixes = set(), PHOTO_SUFFIXES + PAGED_SUFFIXES
    for parent, folders, files in os.walk(folder, onerror=warn, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(f for f in folders if not _is_hidden(f))
        if real not in seen:  # links can form a loop
            seen.add(real)
            names = (n for n in files if n.lower().endswith(suffixes) and not _is_hidden(n))
            yield from (Path(parent, name) for name in names)


def _open_folder(folder: Path, skip: Callable[[Path], bool] | None) -> ImageSet:
    """Each subfolder is a class. In a folder with none, each file is a class of its own."""
    found = natsorted(_image_files(folder), alg=ns.PATH | ns.PRESORT)
    if not found:
        raise MechkitError(f"{folder} holds no images. Add PNG, JPEG, TIFF or PDF files.")
    files = [file for file in found if not (skip and skip(file))] or found
    labels = [None if f.parent == folder else f.relative_to(folder).parts[0] for f in files]
    if any(labels):
        filled = {file.relative_to(folder).parts[0] for file in found}
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not _is_hidden(child.name) and child.name not in filled:
                log.warning("The folder %s holds no images, so it is not a class.", child)
    else:
        labels = [file.stem for file in files]
    items = (items_in(file, str(file), label) for file, label in zip(files, labels, strict=True))
    return FileImages(str(folder), [item for own in items for item in own])
