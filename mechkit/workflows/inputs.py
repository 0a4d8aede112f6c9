"""Everything that stands for images, as an `ImageSet`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image
from torch import Tensor

from mechkit.data.files import from_pillow
from mechkit.data.paths import open_path
from mechkit.data.pixels import Array
from mechkit.data.sets import ArrayImages, ImageSet, JoinedImages
from mechkit.errors import MechkitError, unknown_name
from mechkit.host import registry
from mechkit.runtime import PathLike

_Single: TypeAlias = ImageSet | PathLike | Array | Tensor | Image.Image
Images: TypeAlias = _Single | Sequence[_Single]
"""A file, folder or `.npz`; a name such as `mnist:test`; an array or tensor; or a list of them."""


def open_images(images: Images, name: str = "array") -> ImageSet:
    """`images` as a set. Arrays are called `name`."""
    match images:
        case ImageSet():
            return images
        case np.ndarray() | Tensor():
            return ArrayImages(images, name=name)
        case Image.Image():
            return ArrayImages(from_pillow(images.copy(), name), name=name)
        case str() | os.PathLike():
            return _open_named(os.fspath(images))
        case Sequence():
            return JoinedImages(
                name, [open_images(x, f"{name}[{i}]") for i, x in enumerate(images)]
            )
    raise MechkitError(
        f"Cannot read images from a {type(images).__name__}. Give a path or an array."
    )


def _open_named(text: str) -> ImageSet:
    if text and os.path.exists(text):  # noqa: PTH110 - Path.exists raises on an overlong name
        return open_path(Path(text))
    source, _, option = text.partition(":")
    known = registry().names("data source")
    if source in known:
        opened: ImageSet = registry().find("data source", source).open(option)
        return opened
    if Path(text).suffix or "/" in text or os.sep in text:
        raise MechkitError(f"There is no file or folder {text}. Check the path.")
    raise unknown_name("data set", source, known, "Or give the path of a file or folder.")
