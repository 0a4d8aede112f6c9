"""From what the pipeline found to one row for each pair."""

import math
from collections.abc import Sequence

import torch

from mechkit.alignment.beam import RANGE_SLACK
from mechkit.alignment.pipeline import Alignment
from mechkit.alignment.problem import Problem
from mechkit.batching import on_host
from mechkit.mechanisms.parameters import Space
from mechkit.results import Estimate, Status


def estimates(
    problem: Problem, found: Alignment, names: Sequence[tuple[str, str]]
) -> list[Estimate]:
    motion, space = problem.motion, problem.grid.space
    figures = torch.stack([*found.odds.sigmoid().T, found.misfit, found.spread, found.overlap], 1)
    params, figures = on_host(found.params[:, 0].double(), figures)
    shapes = motion.source, motion.target
    matrices = problem.geometry.pixel_matrix(params, *shapes).numpy() if problem.geometry else None
    is_outside = (space.to_unit(space.wrap(params)) - 0.5).abs() > 0.5 + RANGE_SLACK
    rows = []
    for row, (own, outside, (related, right, misfit, spread, overlap)) in enumerate(
        zip(params.tolist(), is_outside.tolist(), figures.tolist(), strict=True)
    ):
        status, reason = _status(problem, related, right, misfit, spread)
        if status == "ok" and any(outside):
            status, reason = "out_of_range", _range_of(space, outside.index(True))
        rows.append(
            Estimate(
                source=names[row][0],
                target=names[row][1],
                status=status,
                reason=reason,
                score=related * right,
                params=dict(zip(space.names, own, strict=True)),
                matrix=None if matrices is None else matrices[row],
                error_px=None if status == "no_match" else math.hypot(misfit, spread),
                overlap=overlap,
                motion=motion,
            )
        )
    return rows


def _status(
    problem: Problem, related: float, right: float, misfit: float, spread: float
) -> tuple[Status, str | None]:
    if related < 0.5:
        return "no_match", "no pose in range makes the images agree"
    is_too_far = math.hypot(misfit, spread) > problem.tolerance
    if is_too_far and misfit > spread:
        return "approximate", (
            f"the images are related, but {problem.mechanism.name} leaves about {misfit:.1f} px "
            "unexplained"
        )
    if is_too_far:
        return "ambiguous", f"the images fix the pose only to about {spread:.1f} px"
    return (
        ("ambiguous", "another pose may explain the images as well")
        if right < 0.5
        else ("ok", None)
    )


def _range_of(space: Space, index: int) -> str:
    p = space.parameters[index]
    return f"the pose fits, but its {p.name} is outside the range {p.low:g}:{p.high:g}"
