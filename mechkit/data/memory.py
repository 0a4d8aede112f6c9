"""Images that a program holds: arrays, tensors, Pillow images, bytes and torch data sets."""

import functools
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import Image, ImageFile
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from mechkit.data.files import FileImages, Item, explained, items_in, read_picture
from mechkit.data.limits import check_size
from mechkit.data.photos import from_pillow
from mechkit.data.picture import Picture
from mechkit.data.pixels import Array, as_batch, as_tensor, check_numbers, shared_levels
from mechkit.data.sets import ImageSet, PictureSet
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.runtime import PathLike

Encoded: TypeAlias = bytes | bytearray | memoryview | IO[bytes]
OneImage: TypeAlias = Picture | PathLike | Array | Tensor | Image.Image | Encoded


def is_encoded(image: object) -> bool:
    return isinstance(image, bytes | bytearray | memoryview) or hasattr(image, "read")


def content_of(encoded: Any, name: str) -> bytes:
    """All of a file object, from its start as in Pillow, or the bytes themselves."""
    if isinstance(encoded, io.TextIOBase):
        raise MechkitError(f"{name} is open as text. Open it with the mode 'rb'.")
    if hasattr(encoded, "seekable") and encoded.seekable():
        encoded.seek(0)
    return bytes(encoded.read() if hasattr(encoded, "read") else encoded)


def as_picture(image: OneImage, name: str = "image") -> Picture:
    """One image, however it is held."""
    match image:
        case Picture():
            return image
        case np.ndarray() | Tensor():
            with explained(name):
                return Picture.from_array(image, name)
        case Image.Image():
            with explained(name):
                item = _unloaded_file(image, name)
                return (
                    read_picture(item.source, name, item.page) if item else from_pillow(image, name)
                )
        case str() | os.PathLike():
            return read_picture(Path(image), os.fspath(image))
    if is_encoded(image):
        return read_picture(content_of(image, name), name)
    raise UnreadableImageError(f"{name} is a {type(image).__name__}. Give a path or an array.")


def _unloaded_file(image: Image.Image, name: str) -> Item | None:
    """Pillow misreads turned TIFFs and deep colour, so a file that it has yet to load is ours."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp) or image.tell():
        return None
    is_still = image.format in ("PNG", "PPM") and not getattr(image, "is_animated", False)
    if is_still or image.format == "TIFF":
        return items_in(content_of(image.fp, name), name, None)[0]._replace(name=name)
    return None


def open_pillow(image: Image.Image, name: str) -> ImageSet:
    """A set of one, which stays as it is when the image is closed or changed."""
    if item := _unloaded_file(image, f"{name}#0"):
        return FileImages(name, [item])
    with explained(name):
        return ArrayImages([image.copy()], name=name)


class ArrayImages(PictureSet):
    """Images in one array or tensor, or in a list, with optional labels. Item 17 is `name#17`."""

    def __init__(
        self,
        images: Array | Tensor | Sequence[OneImage],
        labels: Array | Tensor | Sequence[str | int] | None = None,
        name: str = "array",
    ) -> None:
        super().__init__()
        self.name = name
        self._batch: Array | Tensor | None = None
        if isinstance(images, Tensor):
            self._batch = as_batch(as_tensor(images, name), name)
        elif isinstance(images, np.ndarray) and images.dtype != object:
            check_numbers(images.dtype, name)
            self._batch = as_batch(images, name)
        else:
            self._list = list(images)
            self.files = [Path(x) for x in self._list if isinstance(x, str | os.PathLike)]
        self._levels = None if self._batch is None else shared_levels(self._batch)
        count = len(images if self._batch is None else self._batch)
        self.names = [f"{name}#{index}" for index in range(count)]
        self.labels = [None] * count if labels is None else self._as_text(labels)

    def _as_text(self, given: Array | Tensor | Sequence[str | int]) -> list[str | None]:
        labels = np.asarray(given.tolist() if isinstance(given, Tensor) else given)
        if labels.size != len(self):
            raise MechkitError(
                f"{self.name} has {len(self)} images but labels of shape {labels.shape}. "
                "Give one label for each image."
            )
        if labels.dtype.kind == "f" and (labels == labels.round()).all():
            labels = labels.astype(int)
        return list(labels.ravel().astype(str).tolist())

    def picture(self, index: int) -> Picture:
        name = self.names[index]
        if self._batch is None:
            return as_picture(self._list[index], name)
        image = self._batch[index]
        check_size((image.shape[1], image.shape[2]), name, len(image))
        return Picture.of(as_tensor(image, name), self._levels, is_finite=bool(self._levels))


class DatasetImages(PictureSet):
    """A torch `Dataset` of images, of (image, label) pairs or of dictionaries with those keys."""

    def __init__(self, dataset: Dataset[Any], name: str) -> None:
        super().__init__()
        items: Any = dataset
        self._items = list(items) if isinstance(dataset, IterableDataset) else items
        self._class_names = getattr(dataset, "classes", None)
        self.name, self.names = name, [f"{name}#{index}" for index in range(len(self._items))]

    @functools.cached_property
    def labels(self) -> list[str | None]:  # type: ignore[override]
        """Found only when needed, since that loads every item."""
        return [self._label(index) for index in range(len(self))]

    def _item(self, index: int) -> tuple[Any, Any]:
        with explained(self.names[index]):
            item = self._items[index]
            if isinstance(item, Mapping):
                return item["image"], item.get("label")
            image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
            return image, label

    def _label(self, index: int) -> str | None:
        try:
            label = self._item(index)[1]
        except UnreadableImageError:
            return None
        label = label.tolist() if hasattr(label, "tolist") else label
        if self._class_names and isinstance(label, int):
            label = self._class_names[label]
        return None if label is None else str(label)

    def picture(self, index: int) -> Picture:
        return as_picture(self._item(index)[0], self.names[index])
