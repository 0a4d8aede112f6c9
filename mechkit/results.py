"""What `estimate` and `classify` say about one item."""

from typing import Any, ClassVar, Literal, TypeAlias

import attrs
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from mechkit.data.memory import OneImage, as_picture
from mechkit.data.picture import Picture
from mechkit.data.pixels import Array
from mechkit.data.warping import resample
from mechkit.errors import MechkitError
from mechkit.mechanisms.motion import Motion
from mechkit.mechanisms.probes import has_point_map
from mechkit.runtime import plain_torch

Status: TypeAlias = Literal[
    "ok", "no_match", "ambiguous", "approximate", "out_of_range", "blank", "unreadable"
]
Matrix: TypeAlias = NDArray[np.floating[Any]]


@attrs.frozen(kw_only=True)
class Result:
    """Unknown values are None."""

    COLUMNS: ClassVar[tuple[str, ...]]

    status: Status
    score: float | None = None
    params: dict[str, float] | None = None
    """Applied to the source (or reference), these give the target (or query)."""
    matrix: Matrix | None = attrs.field(
        default=None, eq=attrs.cmp_using(np.array_equal), repr=False
    )
    """The same, from pixels (x, y, 1) to pixels, where the mechanism has a matrix."""
    reason: str | None = None
    """Why the status is not `ok`."""
    error: str | None = None
    """Why the item was unreadable."""

    @property
    def inverse(self) -> Matrix | None:
        """From the target's pixels to the source's."""
        return None if self.matrix is None else np.linalg.inv(self.matrix)

    def map_points(self, points: ArrayLike, inverse: bool = False) -> Matrix:
        """Where points (..., 2) of the source, given as x, y, lie in the target; or the reverse."""
        matrix = self.inverse if inverse else self.matrix
        if matrix is None:
            raise MechkitError("This result has no matrix, so it cannot map points.")
        mapped: Matrix = np.asarray(points, float) @ matrix[:, :2].T + matrix[:, 2]
        return mapped[..., :2] / mapped[..., 2:]

    def to_dict(self) -> dict[str, Any]:
        """The row that `--json` prints."""
        row = {name: getattr(self, name) for name in self.COLUMNS}
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in row.items()}


@attrs.frozen(kw_only=True)
class Estimate(Result):
    """How a source became a target."""

    COLUMNS = (
        "source",
        "target",
        "params",
        "matrix",
        "score",
        "status",
        "error_px",
        "overlap",
        "reason",
    )

    source: str
    target: str
    error_px: float | None = None
    """The mean error over the overlap that is to be expected, in the target's pixels."""
    overlap: float | None = None
    """The share of the target that the source covers."""
    motion: Motion | None = attrs.field(default=None, eq=False, repr=False)
    """The mechanism, and the shapes of the two images."""

    def map_points(self, points: ArrayLike, inverse: bool = False) -> Matrix:
        if self.matrix is not None or self.params is None:
            return super().map_points(points, inverse)
        return self._locate(torch.tensor(np.asarray(points, float)), inverse).numpy()

    def _locate(self, pixels: Tensor, inverse: bool = False) -> Tensor:
        assert self.motion
        assert self.params
        if not has_point_map(self.motion.mechanism):
            raise MechkitError(f"{self.motion.mechanism.name!r} does more than move points.")
        return self.motion.map_pixels(
            pixels.new_tensor(list(self.params.values())), pixels, inverse
        )

    @plain_torch()
    def warp(self, image: OneImage) -> tuple[Any, Array | Tensor]:
        """The target, or an image of its size, on the source's frame, and where (H, W) it is valid.

        Its type and channels are kept. An array, a tensor or a Pillow image comes back as one,
        and a file as an array.
        """
        picture = as_picture(image)
        if self.params is None or self.motion is None:
            raise MechkitError(f"This result is {self.status}, so it has no pose to warp by.")
        if picture.shape != self.motion.target:
            raise MechkitError(
                f"The image has the shape {picture.shape}, and the target {self.motion.target}."
                " Give an image of the target's size."
            )
        warped, valid = resample(picture, self._locate, self.motion.source)
        is_torch = isinstance(image, Tensor | Picture)
        return _like(image, warped), valid if is_torch else valid.numpy()


def _like(image: OneImage, picture: Picture) -> object:
    """The picture, held as `image` is and with its axes."""
    if isinstance(image, Picture):
        return picture
    if isinstance(image, Image.Image):
        return Image.fromarray(picture.array())
    if not isinstance(image, np.ndarray | Tensor):
        return picture.array()
    samples = picture.samples.permute(1, 2, 0) if image.shape[-1] <= 4 else picture.samples
    samples = samples[None][(0,) * (4 - image.ndim)].contiguous()
    return samples if isinstance(image, Tensor) else samples.numpy()


@attrs.frozen(kw_only=True)
class Detection(Result):
    """A copy of a template in a scene. `matrix` takes the template's pixels to the scene's."""

    COLUMNS = ("scene", "label", "x", "y", "params", "matrix", "score", "status", "reason")

    scene: str
    label: str | None = None
    x: float | None = None
    y: float | None = None
    """Where the template's centre lands."""
    corners: Matrix | None = attrs.field(default=None, eq=False, repr=False)
    """(4, 2): where its corners land, clockwise from the top left."""


@attrs.frozen
class Match:
    """The best case for one class: how probable it is, and its evidence if it was verified."""

    label: str
    probability: float
    reference: str | None = None
    params: dict[str, float] | None = None
    similarity: float | None = None


@attrs.frozen(kw_only=True)
class Classification(Result):
    """What a query shows. `label` is the best guess, whatever the status."""

    COLUMNS = ("query", "label", "score", "status", "decided_by", "reference", "params", "reason")

    query: str
    label: str | None = None
    decided_by: Literal["classifier", "verifier"] | None = None
    reference: str | None = None
    matches: tuple[Match, ...] = attrs.field(default=(), repr=False)
    """The winner, then the runners-up."""
