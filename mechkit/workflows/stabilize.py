"""Hold the scene of a stack still."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np
import torch

from mechkit.alignment.outcomes import estimates
from mechkit.alignment.pipeline import Alignment
from mechkit.alignment.stacks import OPENING, Frames, Registrar, composed, rows_of
from mechkit.alignment.uncertainty import Overlap
from mechkit.data.batches import read_all, windows
from mechkit.data.picture import Picture
from mechkit.data.writing import write_stack
from mechkit.errors import MechkitError, unknown_name
from mechkit.learning.model import DEFAULT, Model, load_model
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.reports.drift import write_drift
from mechkit.reports.plots import check_plot_name
from mechkit.results import Estimate
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch, with_progress
from mechkit.workflows.frames import Fault, Stack
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.rows import check_only_moves, collect, for_each_size

Reference: TypeAlias = Literal["mean", "first", "previous"]

_SAMPLE = 16  # frames, besides the opening ones


@plain_torch()
@torch.no_grad()
def stabilize(
    stack: Images,
    out: PathLike | None = None,
    model: Model | PathLike = DEFAULT,
    *,
    to: Reference = "mean",
    plot: PathLike | None = None,
    ranges: Ranges | None = None,
    csv: PathLike | None = None,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Estimate], object] | None = None,
) -> list[Estimate]:
    """How the first frame became each frame. `out` is a TIFF of the frames with that undone.

    Frames are measured against `to`: their refined mean, the first, or the previous one. `plot`
    is a picture of the drift.
    """
    if to not in get_args(Reference):
        raise unknown_name("reference", to, get_args(Reference))
    if out is not None and Path(out).suffix.lower() not in (".tif", ".tiff"):
        raise MechkitError(f"Cannot write a stack into {out}. End the name with .tif.")
    check_plot_name(plot)
    model, images = load_model(model, device), open_images(stack, "stack")
    check_only_moves(model.mechanism)
    check_outputs([out, plot, csv], [*images.files, *model.files])
    frames = Stack(images, model.device)
    search = for_each_size(model.mechanism, ranges, model.search)(frames.model.pixels)
    rows = _Follower(frames, Registrar(search, frames.model.shape)).rows(to)
    results = collect(rows, len(images), model.mechanism.space.names, csv, progress, on_result)
    if out is not None and ranks().leads:
        pages = with_progress(_steadied(frames, results), "Writing", len(results), progress)
        write_stack(pages, len(results), out)
    if plot is not None and ranks().leads:
        write_drift(model.mechanism.space, results[:: frames.depth], plot)
    return results


class _Follower:
    """Surveys a sample of the frames, and then streams them all."""

    def __init__(self, stack: Stack, registrar: Registrar) -> None:
        self._stack, self._registrar = stack, registrar
        spread = np.linspace(stack.start, len(stack) - 1, _SAMPLE).round().astype(int).tolist()
        wanted = sorted({*range(len(stack))[stack.start :][: OPENING + 1], *spread})
        read = zip(wanted, stack.read(wanted), strict=True)
        sample = {index: frame for index, frame in read if isinstance(frame, Frames)}
        if not sample:
            raise MechkitError(f"The pages of {stack.images.name} differ in size. Crop them alike.")
        self._survey = survey = registrar.survey(Frames.joined(list(sample.values())))
        self._sampled = dict(zip(sample, rows_of(survey.found), strict=True))
        self._placed = [n for n, found in self._sampled.items() if found.odds[0, 0] > 0]
        self._placed = self._placed or list(sample)[:1]
        self._first = sample[self._placed[0]].without(survey.sensor)
        self._problem = registrar.problem(survey.scene, self._first)

    def rows(self, to: Reference) -> Iterator[Estimate]:
        """For this process's share of the pages."""
        stack, share = self._stack, ranks().share(len(self._stack.images))
        if to == "previous":  # a chain cannot be shared out
            indices: Sequence[int] = range(len(stack))
            findings = self._chained()
        else:
            indices = sorted({page // stack.depth for page in share})
            findings = self._against(to, indices)
        source = stack.images.names[stack.pages(self._placed[0])[0]]
        for index, found in zip(indices, findings, strict=True):
            if isinstance(found, Fault):
                error = found.reason if found.status == "unreadable" else None
                row = Estimate(source=source, target="", error=error, **found._asdict())
            else:
                [row] = estimates(self._problem, found, [(source, "")])
            for page in filter(share.__contains__, stack.pages(index)):
                yield attrs.evolve(row, target=stack.images.names[page])

    def _against(self, to: Reference, indices: Sequence[int]) -> Iterator[Alignment | Fault]:
        """Each frame starts from the nearest one of the sample."""
        survey, registrar, first = self._survey, self._registrar, self._placed[0]
        # The survey placed its own frames on the mean of the others.
        known = self._sampled if to == "mean" else {first: self._sampled[first]}
        reference, last = survey.scene if to == "mean" else self._first, None
        read = zip(indices, self._stack.read(indices), strict=True)
        for window in windows(read, lambda _: self._first.images.numel(), reference.images.device):
            new = {n: f for n, f in window if isinstance(f, Frames) and n not in known}
            found = dict(known)
            if new:
                frames = Frames.joined(list(new.values())).without(survey.sensor)
                nearest = (self._placed[np.abs(np.subtract(self._placed, n)).argmin()] for n in new)
                starts = torch.cat([self._sampled[n].params[:, :1] for n in nearest])
                problem = registrar.problem(reference, frames)
                placed, last = registrar.placed(problem, survey.kept, starts, last)
                found |= zip(new, rows_of(placed.found), strict=True)
            yield from (f if isinstance(f, Fault) else found[n] for n, f in window)

    def _chained(self) -> Iterator[Alignment | Fault]:
        """Each frame is placed on the last one that was, so errors add up."""
        survey, registrar, first = self._survey, self._registrar, self._placed[0]
        reference, total = self._first, self._sampled[first]
        still = total.params[:, :1]
        for index, frame in enumerate(self._stack.read(range(len(self._stack)))):
            if isinstance(frame, Fault) or index == first:
                yield frame if isinstance(frame, Fault) else self._sampled[first]
                continue
            problem = registrar.problem(reference, frame := frame.without(survey.sensor))
            step = registrar.placed(problem, survey.kept, still)[0].found
            params = composed(problem, survey.kept, total.params[:, 0], step.params[:, 0])
            step = step._replace(
                params=params[:, None],
                spread=step.spread.hypot(total.spread),
                overlap=Overlap.of(problem, problem.grid.space.to_unit(params)).share,
            )
            if index > first and step.log_score.exp() > 0.5:
                reference, total = frame, step
            yield step


def _steadied(stack: Stack, results: Sequence[Estimate]) -> Iterator[Picture]:
    """A page with no pose stays as it is, and an unreadable one is black, to keep the count."""
    model = stack.model
    black = Picture.of(torch.zeros_like(model.samples), None, model.has_alpha, model.calibration)
    pages = read_all(stack.images, range(len(results)), torch.device("cpu"))
    for page, result in zip(pages, results, strict=True):
        if not isinstance(page, Picture):
            yield black
        else:
            yield result.warp(page)[0] if result.params and result.status != "no_match" else page
