"""The images at a path: a file, an `.npz` or a folder."""

import logging
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mechkit.data.files import IMAGE_SUFFIXES
from mechkit.data.sets import ArrayImages, FileImages, ImageSet
from mechkit.errors import MechkitError

log = logging.getLogger("mechkit")


def open_path(path: Path) -> ImageSet:
    if path.is_dir():
        return _open_folder(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path, str(path))
    return FileImages(str(path), [path], [path.stem])


def read_npz(path: Path, name: str) -> ImageSet:
    """The `images` and optional `labels` of an `.npz` file."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            keys = list(archive)
            arrays = {key: archive[key] for key in ("images", "labels") if key in keys}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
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
    images = ArrayImages(arrays["images"], arrays.get("labels"), name)
    if not len(images):
        raise MechkitError(f"{path} holds no images. Add some to its `images`.")
    images.files = [path]
    return images


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _image_files(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(f for f in folders if not _is_hidden(f))
        if real not in seen:  # links can form a loop
            seen.add(real)
            names = (n for n in files if n.lower().endswith(IMAGE_SUFFIXES) and not _is_hidden(n))
            yield from (Path(parent, name) for name in names)


def _open_folder(folder: Path) -> ImageSet:
    """Each subfolder is a class. In a folder with none, each file is a class of its own."""
    files = sorted(_image_files(folder))
    if not files:
        raise MechkitError(f"{folder} holds no images. Add PNG, JPEG, TIFF, WebP or BMP files.")
    labels = [None if f.parent == folder else f.relative_to(folder).parts[0] for f in files]
    if not any(labels):
        return FileImages(str(folder), files, [file.stem for file in files])
    found = set(labels)
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not _is_hidden(child.name) and child.name not in found:
            log.warning("The folder %s holds no images, so it is not a class.", child)
    return FileImages(str(folder), files, labels)
