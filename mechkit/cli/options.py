"""Options that several commands share."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import click

import mechkit


def _assignments(
    convert: Callable[[str], object], example: str
) -> Callable[[click.Context, click.Parameter, Sequence[str]], dict[str, Any]]:
    """A callback that reads repeated NAME=VALUE options into a dictionary."""

    def read(
        context: click.Context, option: click.Parameter, texts: Sequence[str]
    ) -> dict[str, Any]:
        found = {}
        for text in texts:
            try:
                name, value = text.split("=", 1)
                found[name.strip()] = convert(value)
            except ValueError:
                raise click.BadParameter(
                    f"cannot read {text!r}. Write it as in {example}."
                ) from None
        return found

    return read


def one_or_all(paths: Sequence[str]) -> str | Sequence[str]:
    """A shell turns `shots/*.png` into several arguments. One alone keeps its name as a set."""
    return paths[0] if len(paths) == 1 else paths


def load_plugins(files: Sequence[str]) -> None:
    for file in files:
        mechkit.register(file)


def _range(text: str) -> tuple[float, float]:
    low, high = text.split(":")
    return float(low), float(high)


def _setting(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


plugin = click.option(
    "--plugin",
    metavar="FILE.py",
    multiple=True,
    expose_value=False,
    callback=lambda _, __, files: load_plugins(files),
    help="Load one more plugin.",
)
ranges = click.option(
    "--range",
    "ranges",
    metavar="NAME=LOW:HIGH",
    multiple=True,
    callback=_assignments(_range, "angle=-180:180"),
    help="Replace a parameter's range. Repeatable.",
)
values = click.option(
    "--set",
    "params",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_assignments(float, "angle=30"),
    help="A parameter's value. Repeatable; the rest stay at their identity.",
)
settings = click.option(
    "--setting",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_assignments(_setting, "batch=64"),
    help="One of the learner's settings. Repeatable.",
)


def model(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--model",
        metavar="MODEL",
        default=default,
        help="A file from `train`, a bundled model such as planar or wide, or pixels:MECHANISM.",
    )


seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="The random seed.")
unused_seed = click.option("--seed", type=int, hidden=True, expose_value=False)
device = click.option("--device", default="auto", help="cpu, cuda, cuda:1, or auto for the best.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
csv = click.option("--csv", metavar="FILE", help="Also write the results as CSV.")
references = click.option(
    "--references", metavar="DATA", help="Labelled images, such as a folder of classes."
)
per_class = click.option(
    "--per-class", default=200, help="Use at most this many references of each class."
)
classifier = click.option(
    "--classifier", metavar="MODULE:ATTRIBUTE", help="Your own model, from images to logits."
)
recognition_model = click.option(
    "--model",
    metavar="MODEL",
    help="A file from `train`, a bundled model or pixels:MECHANISM. Else the index's, or wide.",
)
embedding = click.option(
    "--embedding",
    metavar="NAME",
    help="Also compare by a pretrained model: a hub name or a folder.",
)
