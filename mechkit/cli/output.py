"""Results as text on standard output."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from mechkit.errors import printable

if TYPE_CHECKING:
    from mechkit import Evaluation, PluginInfo, Recognizer
    from mechkit.results import Result
    from mechkit.testing import Outcome


def print_json(row: Mapping[str, Any]) -> None:
    click.echo(json.dumps(row, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


class RowPrinter:
    """Prints results as they come, and their count at the end. Columns widen as they must."""

    def __init__(self, as_json: bool, subject: Callable[[Any], str]) -> None:
        self._as_json, self._subject = as_json, subject
        self._widths: defaultdict[int, int] = defaultdict(int)
        self._statuses: Counter[str] = Counter()
        click.get_current_context().call_on_close(self._print_count)

    def __call__(self, result: "Result") -> None:
        if self._as_json:
            print_json(result.to_dict())
            return
        self._statuses[result.status] += 1
        cells = [self._subject(result), result.status]
        if result.score is not None:
            cells.append(f"score={result.score:.2f}")
            cells += [f"{name}={_short(value)}" for name, value in (result.params or {}).items()]
        if reference := getattr(result, "reference", None):
            cells.append(f"reference={reference}")
        cells = list(map(printable, cells))
        for column, cell in enumerate(cells):
            self._widths[column] = max(self._widths[column], len(cell))
        line = "  ".join(cell.ljust(self._widths[column]) for column, cell in enumerate(cells))
        # Why a file was unreadable is on standard error already.
        reason = f"  ({printable(result.reason)})" if result.reason and not result.error else ""
        click.echo((line + reason).rstrip())

    def _print_count(self) -> None:
        if (total := self._statuses.total()) > 1:
            counts = ", ".join(f"{n:,} {status}" for status, n in self._statuses.most_common())
            click.echo(f"{total:,} rows: {counts}", err=True)


def _short(value: float) -> str:
    """Three decimals, or three figures of a value as small as a tilt."""
    return f"{value + 0:.3g}" if abs(value) < 0.1 else f"{round(value, 3):g}"


def estimate_printer(as_json: bool) -> RowPrinter:
    return RowPrinter(as_json, lambda result: f"{result.source} -> {result.target}")


def detection_printer(as_json: bool) -> RowPrinter:
    def subject(result: Any) -> str:
        place = result.label and f"{result.label} at {result.x:.1f}, {result.y:.1f}"
        return f"{result.scene}: {place or '-'}"

    return RowPrinter(as_json, subject)


def classification_printer(as_json: bool) -> RowPrinter:
    return RowPrinter(as_json, lambda result: f"{result.query}: {result.label or '-'}")


def print_index(recognizer: "Recognizer", out: str, as_json: bool) -> None:
    count, classes = len(recognizer), recognizer.classes
    if as_json:
        print_json({"index": out, "references": count, "classes": classes})
    else:
        click.echo(printable(f"Wrote {out}. References: {count:,}. Classes: {len(classes):,}."))


def print_evaluations(evaluations: Sequence["Evaluation"]) -> None:
    rows = [
        (
            evaluation.data,
            f"{error.parameter} ({error.unit})" if error.unit else error.parameter,
            f"{error.median:.3g}",
            f"{error.third_quartile:.3g}",
            f"{error.share_of_range:.3%}",
        )
        for evaluation in evaluations
        for error in evaluation.errors
    ]
    if rows:
        print_table(
            ("Images", "Parameter", "Median error", "Third quartile", "Median / range"), rows
        )
    for evaluation in evaluations:
        for title, value in (
            ("Identifier F1", evaluation.identifier_f1),
            ("Mean squared error of generated images", evaluation.reconstruction_error),
        ):
            if value is not None:
                click.echo(printable(f"{title} on {evaluation.data}: {value:.4f}"))
        for way, share in evaluation.accuracy.items():
            click.echo(f"Accuracy, {way}: {share:.1%}")


def print_outcomes(outcomes: Sequence["Outcome"]) -> None:
    print_table(("Check", "Result"), ((outcome.check, outcome.status) for outcome in outcomes))
    for outcome in outcomes:
        if outcome.message:
            click.echo(f"\nFAILED {outcome.check}\n  {printable(outcome.message)}")


def print_plugins(plugins: Sequence["PluginInfo"]) -> None:
    def summary(plugin: "PluginInfo") -> str:
        provides = (f"{kind} {', '.join(names)}" for kind, names in plugin.provides.items())
        return f"FAILED: {plugin.error}" if plugin.error else "; ".join(provides)

    print_table(("Plugin", "From", "Provides"), ((p.name, p.origin, summary(p)) for p in plugins))
