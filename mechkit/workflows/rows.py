"""What `estimate` and `classify` share: one result for each input, in order."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch import Tensor

from mechkit.alignment.grid import Grid
from mechkit.errors import MechkitError
from mechkit.imaging import shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE, Ranges
from mechkit.mechanisms.probes import has_point_map
from mechkit.ranks import ranks
from mechkit.reports.table import flattened, write_csv
from mechkit.results import Result
from mechkit.runtime import PathLike, light_collections, with_progress

T = TypeVar("T")
R = TypeVar("R", bound=Result)
log = logging.getLogger("mechkit")


def for_each_size(
    mechanism: Mechanism, ranges: Ranges | None, prepare: Callable[[Mechanism], T]
) -> Callable[[Tensor], T]:
    """From a batch of targets to `prepare` of the mechanism, with `ranges` in their pixels.

    A zoom among them is in true pixels. Unless a range is in pixels, every size shares one call.
    """
    ranges = ranges or {}
    in_pixels = mechanism.space.declared(ranges, 1) != mechanism.space.declared(ranges, 2)

    @functools.lru_cache(maxsize=8)
    def at(side: int) -> T:
        changed = mechanism.with_ranges(ranges, side)
        if ranges:  # so this is a copy
            changed.parameters = changed.space.with_true_zoom(ranges).parameters
        return prepare(changed)

    return lambda targets: at(min(shape_of(targets)) if in_pixels else DECLARED_SIDE)


@light_collections()
def collect(
    rows: Iterable[R],
    count: int,
    parameters: Sequence[str],
    csv: PathLike | None,
    progress: bool,
    on_result: Callable[[R], object] | None,
) -> list[R]:
    """Gather all `count` results, given `rows` for this process's share of them."""
    rows = with_progress(ranks().merge(rows, count), "Working", count, progress)
    return deliver(rows, parameters, csv, on_result)


def deliver(
    rows: Iterable[R],
    parameters: Sequence[str],
    csv: PathLike | None,
    on_result: Callable[[R], object] | None,
) -> list[R]:
    """Only the leading process reports and writes them."""
    if not ranks().leads:
        return list(rows)
    results = []
    for result in rows:
        if result.error:
            log.warning("%s", result.error)
        if on_result:
            on_result(result)
        results.append(result)
    if csv is not None:
        write_csv((flattened(result, parameters) for result in results), csv)
    return results


def check_only_moves(mechanism: Mechanism) -> None:
    if Grid.of(mechanism).still or not has_point_map(mechanism):
        raise MechkitError(f"{mechanism.name!r} does more than move points. Use another model.")
