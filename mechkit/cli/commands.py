"""The commands. Each makes one public call and prints its result."""

import io
import shlex
import sys
from typing import TYPE_CHECKING, Any

import attrs
import click

import mechkit
from mechkit.cli import options, output
from mechkit.errors import MechkitError, printable

if TYPE_CHECKING:
    from mechkit.ranks import Ranks


class _UserError(click.ClickException):
    exit_code = 2


class _Main(click.Group):
    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(options.plugin(cmd), name)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside its encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has left
        except (MechkitError, OSError) as error:
            raise _UserError(printable(str(error))) from None


def _join_ranks() -> "Ranks":
    """Under `torchrun`, share the rest of this command among its processes."""
    return click.get_current_context().with_resource(mechkit.distributed())


@click.group(
    cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="mechkit-vision", prog_name="mechkit")
@click.option("--plugin", "files", metavar="FILE.py", multiple=True, help="Load one more plugin.")
def main(files: tuple[str, ...]) -> None:
    """Learn how images transform from noise alone, then align and recognise real ones.

    Images are a file, a stack, a folder, or a name such as noise, glyphs or mnist:test.
    """
    options.load_plugins(files)


@main.command()
@click.argument("mechanism")
@click.option("--data", metavar="DATA", default="noise", help="The images to make pairs of.")
@click.option("--learner", metavar="NAME", default="matcher", help="See `mechkit plugins`.")
@options.settings
@click.option("--size", default=28, help="The side of the training images, in pixels.")
@click.option("--steps", type=click.IntRange(1), help="Replace the learner's number of steps.")
@click.option("--out", metavar="FILE", show_default="MECHANISM.safetensors", help="The model file.")
@click.option(
    "--resume", is_flag=True, help="Go on with an interrupted run that had these options."
)
@options.ranges
@options.seed
@options.device
@options.as_json
def train(mechanism: str, out: str | None, as_json: bool, **rest: Any) -> None:
    """Learn MECHANISM, such as rotation or affine+brightness."""
    try:
        ranks = _join_ranks()
        result = mechkit.train(
            mechanism, out=out or f"{mechanism}.safetensors", progress=True, **rest
        )
    except KeyboardInterrupt:
        click.echo("\nStopped. To go on, run the same command with --resume.", err=True)
        raise SystemExit(130) from None
    if not ranks.leads:
        return
    if as_json:
        evaluations = [evaluation.to_dict() for evaluation in result.evaluations]
        output.print_json(
            {"model": str(result.path), "seconds": result.seconds, "evaluations": evaluations}
        )
    else:
        click.echo(printable(f"Wrote {result.path} in {result.seconds:.0f} s. On unseen images:"))
        output.print_evaluations(result.evaluations)


@main.command()
@click.argument("sources")
@click.argument("targets", nargs=-1, required=True)
@options.model("planar")
@click.option("--mask", metavar="FILE", help="Compare the sources only where this is white.")
@click.option("--target-mask", metavar="FILE", help="The same for the targets.")
@click.option("--aligned", metavar="DIR", help="Write each target there, brought onto its source.")
@click.option("--report", metavar="FILE.html", help="Write a page that shows each alignment.")
@options.ranges
@options.unused_seed
@options.device
@options.as_json
@options.csv
def estimate(targets: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Measure how SOURCES became TARGETS: pair by pair, or one source to many."""
    _join_ranks()
    mechkit.estimate(
        targets=options.one_or_all(targets),
        progress=True,
        on_result=output.estimate_printer(as_json),
        **rest,
    )


@main.command()
@click.argument("templates")
@click.argument("scenes", nargs=-1, required=True)
@click.option("--overlay", metavar="DIR", help="Write each scene there, with its copies outlined.")
@options.model("planar")
@options.ranges
@options.device
@options.as_json
@options.csv
def find(scenes: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Find every copy of TEMPLATES in SCENES, at any angle and at half to twice the size."""
    _join_ranks()
    printer = output.detection_printer(as_json)
    mechkit.find(scenes=options.one_or_all(scenes), progress=True, on_result=printer, **rest)


@main.command()
@click.argument("stack", nargs=-1, required=True)
@click.option("--out", metavar="FILE.tif", required=True, help="The steadied stack to write.")
@click.option(
    "--to",
    type=click.Choice(["mean", "first", "previous"]),
    default="mean",
    help="What each frame is measured against.",
)
@click.option("--plot", metavar="FILE.png", help="Draw the drift.")
@options.model("planar")
@options.ranges
@options.device
@options.as_json
@options.csv
def stabilize(stack: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Hold the scene of STACK still: a multi-page TIFF, or a folder of frames."""
    _join_ranks()
    mechkit.stabilize(
        options.one_or_all(stack), progress=True, on_result=output.estimate_printer(as_json), **rest
    )


@main.command()
@click.argument("references")
@click.option("--out", metavar="FILE", required=True, help="Where to write the index.")
@options.recognition_model
@options.embedding
@options.per_class
@options.ranges
@options.seed
@options.device
@options.as_json
def index(as_json: bool, **rest: Any) -> None:
    """Prepare labelled REFERENCES once, as a file for `classify --references`."""
    _join_ranks()
    output.print_index(mechkit.index(**rest), rest["out"], as_json)


@main.command()
@click.argument("queries", nargs=-1, required=True)
@options.references
@options.per_class
@options.classifier
@options.recognition_model
@options.embedding
@click.option(
    "--verifier", metavar="NAME", help="search, correlation or pairwise; by default, what suits."
)
@click.option("--identifier", metavar="MODEL", help="Match with this model's identifier.")
@click.option("--top-k", type=int, help="Verify only the classifier's best N classes.")
@click.option(
    "--threshold", type=float, help="At this confidence, accept the classifier unverified."
)
@click.option("--recheck/--no-recheck", default=True, help="Let the classifier judge undone views.")
@click.option("--report", metavar="FILE.html", help="Write a page that shows the evidence.")
@options.ranges
@options.seed
@options.device
@options.as_json
@options.csv
def classify(queries: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Recognise transformed QUERIES from references, a classifier or both."""
    _join_ranks()
    mechkit.classify(
        options.one_or_all(queries),
        progress=True,
        on_result=output.classification_printer(as_json),
        **rest,
    )


@main.command()
@options.model("wide")
@click.option("--data", metavar="DATA", required=True, help="The images to transform and test on.")
@click.option("--pairs", default=1000, help="How many pairs to test.")
@options.references
@options.per_class
@options.classifier
@click.option("--plot", metavar="FILE.png", help="Draw estimates and accuracy against the truth.")
@options.ranges
@options.seed
@options.device
@options.as_json
@options.csv
def evaluate(as_json: bool, **rest: Any) -> None:
    """Measure a model's errors on DATA, transformed by known parameters."""
    result = mechkit.evaluate(progress=True, **rest)
    if as_json:
        output.print_json(result.to_dict())
    else:
        output.print_evaluations([result])


@main.command()
@click.argument("mechanism")
@click.argument("image")
@options.values
@click.option("--model", metavar="MODEL", help="Generate with this model, if it learned to.")
@click.option("--out", metavar="FILE", required=True, help="The image to write.")
@options.unused_seed
@options.device
@options.as_json
def apply(as_json: bool, **rest: Any) -> None:
    """Transform IMAGE by MECHANISM."""
    result = mechkit.apply(**rest)
    if as_json:
        output.print_json({"out": str(result.path), "params": result.params})


@main.command()
@click.option("--strict", is_flag=True, help="Exit 1 if any plugin failed.")
@options.as_json
def plugins(strict: bool, as_json: bool) -> None:
    """List the plugins that loaded and those that failed."""
    found = mechkit.plugins()
    if as_json:
        for plugin in found:
            output.print_json(attrs.asdict(plugin))
    else:
        output.print_plugins(found)
    if strict and any(plugin.error for plugin in found):
        raise SystemExit(1)


@main.command()
@click.argument("mechanism")
@options.unused_seed
@options.as_json
def check(mechanism: str, as_json: bool) -> None:
    """Test MECHANISM, or a learner or verifier, against every law. Exit 1 if any fails."""
    from mechkit.testing import run_checks

    outcomes = run_checks(mechanism)
    if as_json:
        for outcome in outcomes:
            output.print_json(attrs.asdict(outcome))
    else:
        output.print_outcomes(outcomes)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise SystemExit(1)


@main.command("new-plugin")
@click.argument("name")
@click.option("--out", metavar="DIR", show_default="NAME", help="The package's folder.")
def new_plugin(name: str, out: str | None) -> None:
    """Write an installable package with a working mechanism called NAME, and its tests."""
    folder = shlex.quote(str(mechkit.new_plugin(name, out).resolve()))
    click.echo(f"Wrote the package. Next:\n  pip install -e {folder}\n  mechkit check {name}")
