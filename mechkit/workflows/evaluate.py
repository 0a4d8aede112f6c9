"""Measure a model on pairs whose parameters are known."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError
from mechkit.interfaces import Task
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.parameters import Parameter, Ranges
from mechkit.reports.plots import check_plot_name, write_plots
from mechkit.reports.table import write_csv
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch, with_progress
from mechkit.workflows.accuracy import classify_transformed, halves
from mechkit.workflows.inputs import Images, open_images

MAX_PAIRS = 1_000_000
_BATCH = 250


@attrs.frozen
class ParameterError:
    """Absolute errors of one parameter, in its unit, and the median as a share of its range."""

    parameter: str
    unit: str
    median: float
    third_quartile: float
    share_of_range: float

    @classmethod
    def of(cls, parameter: Parameter, errors: Tensor) -> "ParameterError":
        median, quartile = errors.abs().quantile(torch.tensor([0.5, 0.75])).tolist()
        span = parameter.high - parameter.low
        return cls(parameter.name, parameter.unit, median, quartile, median / span if span else 0.0)


@attrs.frozen(eq=False)
class Evaluation:
    """Errors on one data set. A figure is None or empty where the model lacks that role."""

    data: str
    pairs: int
    errors: list[ParameterError]
    identifier_f1: float | None
    """Telling each target's own reconstruction from that of another image."""
    reconstruction_error: float | None
    """The mean squared error of a learned renderer, given the true parameters."""
    truth: Tensor = attrs.field(repr=False)
    estimates: Tensor | None = attrs.field(repr=False)
    accuracy: dict[str, float] = attrs.Factory(dict)
    """The share of transformed images labelled rightly, with and without the engine."""

    def to_dict(self) -> dict[str, Any]:
        """The row that `--json` prints."""
        return attrs.asdict(self, filter=lambda field, _: bool(field.repr))


@plain_torch()
@torch.no_grad()
def evaluate(
    model: Model | PathLike,
    data: Images,
    *,
    pairs: int = 1000,
    references: Images | None = None,
    per_class: int = 200,
    classifier: str | Callable[[Tensor], Any] | None = None,
    ranges: Ranges | None = None,
    plot: PathLike | None = None,
    csv: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = False,
) -> Evaluation:
    """Transform images of `data`, at the model's size, by random parameters and recover them.

    With `references` or a `classifier`, labelled data is also classified, with and without the
    engine. For a `plot` of labelled data, half of it serves as references if none are given.
    """
    model, images = load_model(model, device), open_images(data)
    labelled = None if references is None else open_images(references, "references")
    if pairs < 2 or not len(images):
        raise MechkitError("An evaluation needs at least one image and two pairs.")
    if pairs > MAX_PAIRS:
        raise MechkitError(f"{pairs:,} pairs are over the limit of {MAX_PAIRS:,}. Ask for fewer.")
    check_plot_name(plot)
    check_outputs([plot, csv], [*images.files, *model.files, *(labelled.files if labelled else ())])
    size = model.task.size
    task = attrs.evolve(
        model.task, transformation=model.task.transformation.with_ranges(ranges or {}, size)
    )
    generator = torch.Generator(model.device).manual_seed(seed)
    evaluation = _on_pairs(model, task, images, pairs, generator, progress)

    outcomes = {}
    if labelled is None and classifier is None and plot is not None:
        images, labelled = halves(images)
    if labelled is not None or classifier is not None:
        outcomes = classify_transformed(
            model, ranges or {}, images.thinned(pairs), labelled, per_class, classifier, generator
        )
    if plot is not None:
        write_plots(task.space, evaluation.truth, evaluation.estimates, outcomes, plot)
    if csv is not None:
        write_csv(map(attrs.asdict, evaluation.errors), csv)
    accuracy = {way: float(right.float().mean()) for way, (_, right) in outcomes.items()}
    return attrs.evolve(evaluation, accuracy=accuracy)


def _on_pairs(
    model: Model,
    task: Task,
    images: ImageSet,
    pairs: int,
    generator: torch.Generator,
    progress: bool,
) -> Evaluation:
    roles = model.learner.roles(model.network, model.task, task.transformation)
    draw = task.pairs(images.thinned(10 * pairs))
    truths, estimates, same, other, squared = [], [], [], [], []
    counts = [len(part) for part in torch.arange(pairs).tensor_split(-(-pairs // _BATCH))]
    for count in with_progress(counts, f"Evaluating on {images.name}", len(counts), progress):
        source, target, truth = draw(count, generator)
        truths.append(truth)
        params = truth
        if roles.estimator:
            params = roles.estimator(source, target).params[:, 0]
            estimates.append(params)
        if roles.identifier:
            render, stranger = roles.renderer or model.mechanism.apply, source.roll(1, 0)
            differs = (source != stranger).flatten(1).any(1)
            same.append(roles.identifier(render(source, params), target) > 0.5)
            other.append((roles.identifier(render(stranger, params), target) > 0.5) & differs)
        if roles.renderer:
            squared.append((roles.renderer(source, truth) - target).square().mean((1, 2, 3)))

    truth, estimate = torch.cat(truths).cpu(), torch.cat(estimates).cpu() if estimates else None
    gaps = [] if estimate is None else task.space.difference(estimate, truth).unbind(1)
    return Evaluation(
        data=images.name,
        pairs=pairs,
        errors=list(map(ParameterError.of, task.space, gaps)),
        identifier_f1=_f1(torch.cat(same), torch.cat(other)) if same else None,
        reconstruction_error=float(torch.cat(squared).mean()) if squared else None,
        truth=truth,
        estimates=estimate,
    )


def _f1(accepted_same: Tensor, accepted_other: Tensor) -> float:
    hits = int(accepted_same.sum())
    return 2 * hits / (hits + len(accepted_same) + int(accepted_other.sum()))
