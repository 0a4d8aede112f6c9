"""Plots of an evaluation."""

from pathlib import Path

import numpy as np
from torch import Tensor

from mechkit.errors import MechkitError
from mechkit.mechanisms.parameters import Space
from mechkit.runtime import PathLike, replacing

_BINS = 9


def check_plot_name(path: PathLike | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MechkitError(f"Cannot draw into {path}. End the name with .png, .svg or .pdf.")


def write_plots(
    space: Space,
    truth: Tensor,
    estimates: Tensor | None,
    outcomes: dict[str, tuple[Tensor, Tensor]],
    path: PathLike,
) -> None:
    """For each parameter, estimates against the truth and, below, accuracy against it.

    `outcomes` gives, for each way to classify, the true params (N, P) and which answers were right.
    """
    from matplotlib.figure import Figure  # slow to import

    rows = 1 + bool(outcomes)
    figure = Figure((max(4.6, 3.4 * len(space)), 3.3 * rows), layout="constrained")
    columns = figure.subplots(rows, len(space), squeeze=False).T
    for index, (parameter, (scatter, *lower)) in enumerate(zip(space, columns, strict=True)):
        label = f"{parameter.name} ({parameter.unit})" if parameter.unit else parameter.name
        label = label.replace("$", r"\$")
        scatter.axline((parameter.low, parameter.low), slope=1, color="lightgrey", zorder=0)
        if estimates is not None:
            scatter.scatter(truth[:, index], estimates[:, index], s=4)
        scatter.set(xlabel=f"true {label}", ylabel="estimated")
        for name, (params, right) in outcomes.items():
            groups = np.array_split(params[:, index].argsort().numpy(), min(_BINS, len(params)))
            points = [(params[g, index].mean(), 100 * right[g].float().mean()) for g in groups]
            lower[0].plot(*zip(*points, strict=True), "o-", label=name)
            lower[0].set(xlabel=f"true {label}", ylabel="accuracy (%)", ylim=(0, 103))
    if outcomes:
        figure.legend(
            *columns[0][1].get_legend_handles_labels(), loc="outside lower center", ncols=2
        )
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
