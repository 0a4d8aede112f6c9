"""Collections of images, read one at a time."""

import abc
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from natsort import natsorted, ns
from torch import Tensor

from mechkit.data.picture import Picture
from mechkit.data.pixels import UNIT
from mechkit.imaging import fill_frame, with_channels
from mechkit.runtime import plain_torch


class ImageSet(abc.ABC):
    """Named images of any sizes, each with a label or None."""

    name: str
    names: Sequence[str]
    labels: Sequence[str | None]
    files: Sequence[Path] = ()
    """The files behind the set, which no output may overwrite."""
    is_texture: bool = False
    """Whether a larger sample shows more of the same pattern, and not the same thing larger."""
    reads_ahead: bool = False
    """Whether images are decoded on another thread, while the last ones are worked on."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[int, torch.device], Tensor] = {}

    @abc.abstractmethod
    def read(self, index: int) -> Tensor:
        """One image (C, H, W) in [0, 1]. Raises `UnreadableImageError`."""

    def picture(self, index: int) -> Picture:
        """One image, with its mask and its own type. Raises `UnreadableImageError`."""
        return Picture.of(self.read(index).detach(), UNIT, has_alpha=False)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def classes(self) -> list[str]:
        """The distinct labels in order, numbers sorting as numbers."""
        labels = sorted({label for label in self.labels if label is not None})
        try:
            return sorted(labels, key=float)
        except ValueError:
            return natsorted(labels, alg=ns.PRESORT)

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
        return torch.cat([with_channels(square.to(squares[0]), channels) for square in squares])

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


class PictureSet(ImageSet):
    """A set that knows more of its images than a tensor says."""

    @abc.abstractmethod
    def picture(self, index: int) -> Picture: ...

    def read(self, index: int) -> Tensor:
        return self.picture(index).tensor()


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
        with plain_torch():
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
    """Several sets, one after another. With `labels`, each set is a class."""

    def __init__(
        self, name: str, sets: Sequence[ImageSet], labels: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.name = name
        self._items = [(part, index) for part in sets for index in range(len(part))]
        self.names = [part.names[index] for part, index in self._items]
        if labels is None:
            self.labels = [part.labels[index] for part, index in self._items]
        else:
            self.labels = [own for own, part in zip(labels, sets, strict=True) for _ in part.names]
        self.files = [file for part in sets for file in part.files]
        self.reads_ahead = all(part.reads_ahead for part in sets)

    def read(self, index: int) -> Tensor:
        part, own = self._items[index]
        return part.read(own)

    def picture(self, index: int) -> Picture:
        part, own = self._items[index]
        return part.picture(own)


class _Selection(ImageSet):
    def __init__(self, whole: ImageSet, indices: Sequence[int]) -> None:
        super().__init__()
        self._whole, self._indices = whole, indices
        self.name, self.files, self.reads_ahead = whole.name, whole.files, whole.reads_ahead
        self.names = [whole.names[index] for index in indices]
        self.labels = [whole.labels[index] for index in indices]

    @property
    def classes(self) -> list[str]:
        present = set(self.labels)
        return [label for label in self._whole.classes if label in present]

    def read(self, index: int) -> Tensor:
        return self._whole.read(self._indices[index])

    def picture(self, index: int) -> Picture:
        return self._whole.picture(self._indices[index])
