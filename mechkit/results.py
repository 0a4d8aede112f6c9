"""What `estimate` and `classify` say about one item."""

from typing import Any, ClassVar, Literal, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from mechkit.errors import MechkitError

Status: TypeAlias = Literal["ok", "no_match", "ambiguous", "out_of_range", "blank", "unreadable"]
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

    COLUMNS = ("source", "target", "params", "matrix", "score", "status")

    source: str
    target: str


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

    COLUMNS = ("query", "label", "score", "status", "decided_by", "reference", "params")

    query: str
    label: str | None = None
    decided_by: Literal["classifier", "verifier"] | None = None
    reference: str | None = None
    matches: tuple[Match, ...] = attrs.field(default=(), repr=False)
    """The winner, then the runners-up."""
