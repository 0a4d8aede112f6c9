"""Regenerate the tables and figures of both papers: `python -m examples.paper`."""

import click

from examples.paper import capsules, learning, part_whole, poses, recognition, transfer
from examples.store import Store

PARTS = {
    "learning": learning.run,
    "transfer": transfer.run,
    "recognition": recognition.run,
    "capsules": capsules.run,
    "poses": poses.run,
    "part-whole": part_whole.run,
}


@click.command(help=f"Run PARTS ({', '.join(PARTS)}), or all. A stopped run goes on where it was.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--schedule", type=click.Choice(["short", "long", "published"]), default="short")
@click.option("--out", default="results", help="The folder for models, tables and figures.")
def main(parts, schedule, out):
    for part in parts or PARTS:
        PARTS[part](Store(f"{out}/paper-{schedule}"), schedule)


main()
