"""One self-contained HTML page that shows how each pair was aligned."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from mechkit.alignment.canvas import Canvas
from mechkit.alignment.matching import SIDE
from mechkit.alignment.pipeline import SearchEstimator
from mechkit.alignment.prepare import Prepared
from mechkit.alignment.problem import Problem
from mechkit.alignment.tracking import track_cells
from mechkit.data.batches import Batch
from mechkit.data.sets import ImageSet
from mechkit.imaging import shape_of
from mechkit.mechanisms.points import lattice, sample, within
from mechkit.reports.templates import fill
from mechkit.reports.thumbnails import data_url
from mechkit.results import Estimate
from mechkit.runtime import PathLike, replacing

_MOST_CARDS = 100
_SIDE = 256


def _shown(grey: Tensor) -> Tensor:
    """Tones of unit variance, in [0, 1]."""
    return (1.5 * grey).sigmoid()


def _comparison(problem: Problem, params: Tensor) -> dict[str, str]:
    source, target = (
        p.at(_SIDE / max(p.frame)) for p in (problem.grey.sources, problem.grey.targets)
    )
    pictures = {"Source": _shown(source), "Target": _shown(target)}
    if len(params):
        motion = problem.motion
        spots = motion.to_source(params)(lattice(shape_of(target), motion.target, target))
        zoom = (
            within(spots, motion.source).float().mean() * target.numel() / source.numel()
        ).sqrt()
        finer = problem.grey.sources.at(max(0.1, float(zoom)) * _SIDE / max(motion.source))
        covered = within(spots, motion.source).view_as(target)
        ours, theirs = (
            _shown(sample(finer, spots, motion.source).view_as(target)),
            pictures["Target"],
        )
        pictures["Overlay"] = torch.cat([theirs, ours, theirs], 1).where(covered, theirs / 2)
        pictures["Difference"] = (1 - (ours - theirs).abs()).where(covered, 0.8)
    return {name: data_url(image[0], _SIDE) for name, image in pictures.items()}


def _matches(problem: Problem, params: Tensor) -> list[tuple[float, float, bool]]:
    """Where cells lie in the target, as percentages, and whether each agrees with the pose."""
    to_source = problem.motion.to_source(params)
    if not (canvas := Canvas.of(problem.grey, to_source, SIDE)):
        return []
    tracks = track_cells(canvas, problem.features, 3)
    matches = tracks.matches
    agrees = (
        matches.agreement(matches.misses(to_source(matches.points)))[0] * (matches.weight > 0)
        > 0.25
    )
    places = 100 * (matches.points[0].T / params.new_tensor(problem.motion.target[::-1]) + 0.5)
    shown = tracks.texture > 0.5
    return [
        (round(x, 1), round(y, 1), good)
        for (x, y), good in zip(places[shown].tolist(), agrees[shown].tolist(), strict=True)
    ]


def write_pair_report(
    results: Sequence[Estimate],
    sources: ImageSet,
    targets: ImageSet,
    search: SearchEstimator,
    device: torch.device,
    path: PathLike,
) -> None:
    def card(index: int) -> tuple[Estimate, dict[str, str], list[tuple[float, float, bool]]]:
        result = results[index]
        if result.status == "unreadable":
            return result, {}, []
        first, second = (
            Batch([own.picture(index % len(own))], device) for own in (sources, targets)
        )
        source = Prepared.of(first.pixels, first.mask)
        problem = search.problem(source, Prepared.of(second.pixels, second.mask, source))
        has_pose = result.params and problem.can_match
        params = first.pixels.new_tensor(
            [list(result.params.values())] if result.params and has_pose else []
        )
        return result, _comparison(problem, params), _matches(problem, params) if has_pose else []

    order = sorted(
        range(len(results)), key=lambda i: (results[i].status == "ok", results[i].score or 0)
    )
    page = fill(
        "pairs.html",
        cards=[card(index) for index in order[:_MOST_CARDS]],
        total=len(results),
        counts=dict(Counter(result.status for result in results).most_common()),
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
