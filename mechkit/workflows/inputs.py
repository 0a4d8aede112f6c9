"""Everything that stands for images, as an `ImageSet`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from mechkit.data.files import FileImages, items_in
from mechkit.data.memory import (
    ArrayImages,
    DatasetImages,
    OneImage,
    content_of,
    is_encoded,
    open_pillow,
)
from mechkit.data.paths import open_path
from mechkit.data.picture import Picture
from mechkit.data.sets import ImageSet, JoinedImages
from mechkit.errors import MechkitError, unknown_name
from mechkit.host import registry
from mechkit.runtime import plain_torch

_Single: TypeAlias = ImageSet | OneImage | Dataset[Any]
Images: TypeAlias = _Single | Sequence[_Single] | Mapping[Any, _Single | Sequence[_Single]]
"""A file or folder; a name such as `mnist:test`; images in memory; a list of any of these; or a
dictionary from labels to any of these."""


def open_images(
    images: Images, name: str = "array", skip: Callable[[Path], bool] | None = None
) -> ImageSet:
    """`images` as a set. Those in memory are called `name`. Folders leave out what `skip` marks."""
    match images:
        case ImageSet():
            return images
        case np.ndarray() | Tensor():
            return ArrayImages(images, name=name)
        case Image.Image():
            return open_pillow(images, name)
        case Picture():
            return ArrayImages([images], name=name)
        case str() | os.PathLike():
            return _open_named(os.fspath(images), skip)
        case Dataset():
            return DatasetImages(images, name)
        case _ if is_encoded(images):
            return FileImages(name, items_in(content_of(images, name), name, None))
        case Mapping():
            sets = [open_images(x, f"{name}[{label}]", skip) for label, x in images.items()]
            return JoinedImages(name, sets, list(map(str, images)))
        case Sequence():
            parts: Sequence[Any] = images
            return JoinedImages(
                name, [open_images(x, f"{name}[{i}]", skip) for i, x in enumerate(parts)]
            )
    raise MechkitError(
        f"Cannot read images from a {type(images).__name__}. Give a path or an array."
    )


@plain_torch()
def _open_named(text: str, skip: Callable[[Path], bool] | None) -> ImageSet:
    # Path.exists raises on an overlong name.
    if text and os.path.exists(text):  # noqa: PTH110
        return open_path(Path(text), skip)
    file, _, page = text.rpartition("#")
    if page.isdecimal() and os.path.isfile(file):  # noqa: PTH113
        pages = open_path(Path(file))
        if int(page) >= len(pages):
            raise MechkitError(f"There is no {text}. The last is {file}#{len(pages) - 1}.")
        return pages.select([int(page)])
    source, _, option = text.partition(":")
    known = registry().names("data source")
    if source in known:
        opened: ImageSet = registry().find("data source", source).open(option)
        return opened
    if Path(text).suffix or "/" in text or os.sep in text:
        raise MechkitError(f"There is no file or folder {text}. Check the path.")
    raise unknown_name("data set", source, known, "Or give the path of a file or folder.")
