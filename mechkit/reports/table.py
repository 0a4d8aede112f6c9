"""Results as CSV."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence

from mechkit.results import Result
from mechkit.runtime import PathLike, replacing


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula; an apostrophe stops that."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"-\d+(\.\d+)?", str(value)) else value


def flattened(result: Result, parameters: Sequence[str]) -> dict[str, object]:
    """A result with a column for each parameter and each entry of the matrix."""
    row: dict[str, object] = {}
    for column, value in result.to_dict().items():
        if column == "params":
            for name in parameters:
                row[f"params.{name}" if name in result.COLUMNS else name] = value and value[name]
        elif column == "matrix":
            row |= {f"m{i}{j}": value and value[i][j] for i in range(3) for j in range(3)}
        else:
            row[column] = value
    return row


def write_csv(rows: Iterable[Mapping[str, object]], path: PathLike) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        for index, row in enumerate(rows):
            if index == 0:
                writer.writerow(map(_cell, row))
            writer.writerow(map(_cell, row.values()))
