"""Collections of images, read one at a time."""

import abc
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mechkit.data.files import read_image
from mechkit.data.pixels import Array, as_batch, to_image, white_level
from mechkit.errors import MechkitError
from mechkit.imaging import fill_frame, with_channels


class ImageSet(abc.ABC):
    """Named images of any sizes, each with a label or None."""

    name: str
    names: Sequence[str]
    labels: Sequence[str | None]
    files: Sequence[Path] = ()
    """The files behind the set, which no output may overwrite."""
    is_texture: bool = False
    """Whether a larger sample shows more of the same pattern, and not the same thing larger."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[int, torch.device], Tensor] = {}

    @abc.abstractmethod
    def read(self, index: int) -> Tensor:
        """One image (C, H, W) in [0, 1]. Raises `UnreadableImageError`."""

    def __len__(self) -> int:
        return len(self.names)

    @property
    def classes(self) -> list[str]:
        """The distinct labels, in the order that a classifier's outputs follow."""
        return sorted({label for label in self.labels if label is not None})

    def select(self, indices: Sequence[int]) -> "ImageSet":
        return _Selection(self, indices)

    def thinned(self, most: int) -> "ImageSet":
        """At most this many of the images, evenly spread."""
        stride = -(-len(self) // most)
        return self if stride <= 1 else self.select(range(0, len(self), stride))

    def stack(self, size: int) -> Tensor:
        """Every image's central square at `size` px, as one batch."""
        squares = [fill_frame(self.read(i)[None], (size, size)) for i in range(len(self))]
        channels = max(square.shape[1] for square in squares)
        return torch.cat([with_channels(square, channels) for square in squares])

    def sample(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        """Random images (count, C, size, size), on the generator's device."""
        key = size, generator.device
        if key not in self._stacks:
            self._stacks[key] = self.stack(size).to(generator.device)
        rows = torch.randint(len(self), (count,), generator=generator, device=generator.device)
        return self._stacks[key][rows]

    def hold_out(self) -> "tuple[ImageSet, ImageSet | None]":
        """Images to train on, and others to test on if there are enough."""
        order = np.random.default_rng(0).permutation(len(self)).tolist()
        count = min(len(self) // 10, 1000)
        return self.select(order[count:]), self.select(order[:count]) if count else None


class ArrayImages(ImageSet):
    """Images in one array or tensor, with optional labels. Item 17 is named `name#17`."""

    def __init__(
        self,
        images: Array | Tensor,
        labels: Array | Tensor | Sequence[str | int] | None = None,
        name: str = "array",
    ) -> None:
        super().__init__()
        self.name = name
        if isinstance(images, Tensor) and images.shape[:-2] == (3,):
            images = images[None]  # as a tensor, this is one colour image
        self._array = as_batch(_to_numpy(images), name)
        self._white = white_level(self._array, name)
        self.names = [f"{name}#{index}" for index in range(len(self._array))]
        self.labels = [None] * len(self)
        self._classes: list[str] = []
        if labels is not None:
            self._set_labels(_to_numpy(labels))

    def _set_labels(self, labels: Array) -> None:
        if labels.size != len(self):
            raise MechkitError(
                f"{self.name} has {len(self)} images but labels of shape {labels.shape}. "
                "Give one label for each image."
            )
        if labels.dtype.kind == "f" and (labels == labels.round()).all():
            labels = labels.astype(int)
        self.labels = labels.ravel().astype(str).tolist()
        self._classes = np.unique(labels).astype(str).tolist()  # numbers sort as numbers

    @property
    def classes(self) -> list[str]:
        return self._classes

    def read(self, index: int) -> Tensor:
        return to_image(self._array[index], self._white, self.names[index])


def _to_numpy(values: Array | Tensor | Sequence[str | int]) -> Array:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


class FileImages(ImageSet):
    def __init__(self, name: str, files: Sequence[Path], labels: Sequence[str | None]) -> None:
        super().__init__()
        self.name, self.files, self.labels = name, files, labels
        self.names = [str(file) for file in files]

    def read(self, index: int) -> Tensor:
        return read_image(self.files[index])


class ProceduralImages(ImageSet):
    """An endless supply made by `draw(count, size, generator)`. As a set, it is 1,000 draws."""

    def __init__(
        self,
        name: str,
        draw: Callable[[int, int, torch.Generator], Tensor],
        is_texture: bool = False,
    ) -> None:
        super().__init__()
        self.name, self._draw, self.is_texture = name, draw, is_texture
        self.names = [f"{name}#{index}" for index in range(1000)]
        self.labels = [None] * len(self)

    @functools.cached_property
    def _fixed(self) -> Tensor:
        return self._draw(len(self), 28, torch.Generator().manual_seed(0))

    def read(self, index: int) -> Tensor:
        return self._fixed[index]

    def sample(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        return self._draw(count, size, generator)

    def hold_out(self) -> tuple[ImageSet, ImageSet]:
        return self, self  # no draw is ever repeated

    def thinned(self, most: int) -> ImageSet:
        return self


class JoinedImages(ImageSet):
    """Several sets, one after another."""

    def __init__(self, name: str, sets: Sequence[ImageSet]) -> None:
        super().__init__()
        self.name = name
        self._items = [(part, index) for part in sets for index in range(len(part))]
        self.names = [part.names[index] for part, index in self._items]
        self.labels = [part.labels[index] for part, index in self._items]
        self.files = [file for part in sets for file in part.files]

    def read(self, index: int) -> Tensor:
        part, own = self._items[index]
        return part.read(own)


class _Selection(ImageSet):
    def __init__(self, whole: ImageSet, indices: Sequence[int]) -> None:
        super().__init__()
        self._whole, self._indices = whole, indices
        self.name, self.files = whole.name, whole.files
        self.names = [whole.names[index] for index in indices]
        self.labels = [whole.labels[index] for index in indices]

    @property
    def classes(self) -> list[str]:
        present = set(self.labels)
        return [label for label in self._whole.classes if label in present]

    def read(self, index: int) -> Tensor:
        return self._whole.read(self._indices[index])
