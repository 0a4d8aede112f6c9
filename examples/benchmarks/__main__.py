"""Measure mechkit beside its peers: `python -m examples.benchmarks`."""

import importlib

import click

from examples.store import Store

PARTS = [
    "recognition",
    "classes",
    "mechanisms",
    "scans",
    "estimation",
    "trust",
    "oxford",
    "finding",
    "stabilising",
    "scaling",
    "real",
    "speed",
    "pretrained",
]


@click.command(help=f"Run PARTS ({', '.join(PARTS)}), or all. Time things on a quiet machine.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--out", default="results", help="The folder for models, tables and figures.")
def main(parts, out):
    for part in parts or PARTS:
        importlib.import_module(f"examples.benchmarks.{part}").run(Store(f"{out}/benchmarks"))


main()
