"""Measure a model on pairs whose parameters are known."""

from typing import Any

import attrs
import torch
from torch import Tensor

from mechkit.errors import MechkitError
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.parameters import Parameter, Ranges
from mechkit.runtime import Device, PathLike, with_progress
from mechkit.workflows.inputs import Images, open_images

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

    def to_dict(self) -> dict[str, Any]:
        """The row that `--json` prints."""
        return attrs.asdict(self, filter=lambda field, _: bool(field.repr))


@torch.no_grad()
def evaluate(
    model: Model | PathLike,
    data: Images,
    *,
    pairs: int = 1000,
    ranges: Ranges | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = False,
) -> Evaluation:
    """Transform images of `data`, at the model's size, by random parameters and recover them."""
    model, images = load_model(model, device), open_images(data)
    if pairs < 2 or not len(images):
        raise MechkitError("An evaluation needs at least one image and two pairs.")
    size = model.task.size
    transformation = model.task.transformation.with_ranges(ranges or {}, size)
    roles = model.learner.roles(model.network, model.task, transformation)
    draw = transformation.pair_source(images.thinned(10 * pairs), size)
    generator = torch.Generator(model.device).manual_seed(seed)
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
            rebuilt = (roles.renderer or model.mechanism.apply)(source, params)
            differs = (source != source.roll(1, 0)).flatten(1).any(1)
            stranger = (roles.renderer or model.mechanism.apply)(source.roll(1, 0), params)
            same.append(roles.identifier(rebuilt, target) > 0.5)
            other.append((roles.identifier(stranger, target) > 0.5) & differs)
        if roles.renderer:
            squared.append((roles.renderer(source, truth) - target).square().mean((1, 2, 3)))

    space = transformation.space.fitted((size, size), (size, size))
    truth, estimate = torch.cat(truths).cpu(), torch.cat(estimates).cpu() if estimates else None
    gaps = [] if estimate is None else space.difference(estimate, truth).unbind(1)
    return Evaluation(
        data=images.name,
        pairs=pairs,
        errors=list(map(ParameterError.of, space, gaps)),
        identifier_f1=_f1(torch.cat(same), torch.cat(other)) if same else None,
        reconstruction_error=float(torch.cat(squared).mean()) if squared else None,
        truth=truth,
        estimates=estimate,
    )


def _f1(accepted_same: Tensor, accepted_other: Tensor) -> float:
    hits = int(accepted_same.sum())
    return 2 * hits / (hits + len(accepted_same) + int(accepted_other.sum()))
