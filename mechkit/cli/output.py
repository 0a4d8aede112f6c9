"""Results as text on standard output."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from mechkit.errors import printable

if TYPE_CHECKING:
    from mechkit import Classification, Estimate, Evaluation, PluginInfo, Recognizer
    from mechkit.testing import Outcome


def print_json(row: Mapping[str, Any]) -> None:
    click.echo(json.dumps(row, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_line(subject: str, result: "Estimate | Classification", *more: str | None) -> None:
    score = None if result.score is None else f"score={result.score:.2f}"
    params = [f"{name}={round(value, 3) + 0:g}" for name, value in (result.params or {}).items()]
    click.echo(printable("  ".join(filter(None, [subject, result.status, score, *params, *more]))))


def estimate_printer(as_json: bool) -> Callable[["Estimate"], None]:
    if as_json:
        return lambda result: print_json(result.to_dict())
    return lambda result: _print_line(f"{result.source} -> {result.target}", result)


def classification_printer(as_json: bool) -> Callable[["Classification"], None]:
    if as_json:
        return lambda result: print_json(result.to_dict())
    return lambda r: _print_line(
        f"{r.query}: {r.label or '-'}", r, r.reference and f"reference={r.reference}"
    )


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
