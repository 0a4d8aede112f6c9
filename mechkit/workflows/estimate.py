"""Measure how sources became targets."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from mechkit.data.batches import map_batches
from mechkit.data.files import write_image
from mechkit.data.sets import FileImages, ImageSet
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import is_blank, shape_of
from mechkit.interfaces import Estimator
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.results import Estimate, Status
from mechkit.runtime import Device, PathLike, check_outputs
from mechkit.search.trust import assess
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.rows import collect, for_each_size


@torch.no_grad()
def estimate(
    sources: Images,
    targets: Images,
    model: Model | PathLike = "wide",
    *,
    ranges: Ranges | None = None,
    aligned: PathLike | None = None,
    csv: PathLike | None = None,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Estimate], object] | None = None,
) -> list[Estimate]:
    """The parameters that take each source to its target, or one source to many targets.

    `aligned` is a folder for the targets, brought back onto their sources. `on_result` gets each
    result, in order, as soon as it is known.
    """
    model = load_model(model, device)
    sources, targets = open_images(sources, "sources"), open_images(targets, "targets")
    _check_pairing(sources, targets)
    if model.roles.estimator is None:
        raise MechkitError(f"A {model.learner.name!r} model cannot estimate. Use another model.")
    if aligned is not None and not (model.mechanism.invertible or geometry_of(model.mechanism)):
        raise MechkitError(f"{model.mechanism.name!r} cannot be undone. Leave out --aligned.")
    pictures = [] if aligned is None else _aligned_paths(Path(aligned), targets)
    check_outputs([csv, *pictures], [*sources.files, *targets.files, *model.files])

    def prepare(mechanism: Mechanism) -> tuple[Mechanism, Estimator]:
        estimator = model.tools(mechanism).estimator
        assert estimator is not None
        return mechanism, estimator

    prepared = for_each_size(model.mechanism, ranges, prepare)

    def names(index: int) -> tuple[str, str]:
        return sources.names[index % len(sources)], targets.names[index]

    def measure(indices: list[int], source: Tensor, target: Tensor) -> list[Estimate]:
        mechanism, estimator = prepared(target)
        results = _measure(mechanism, estimator, source, target, list(map(names, indices)))
        for index, result, image in zip(indices, results, target.split(1), strict=True):
            if pictures and result.params and result.status != "no_match":
                params = image.new_tensor([list(result.params.values())])
                write_image(_undo(mechanism, image, params, source)[0], pictures[index])
        return results

    def unreadable(index: int, error: UnreadableImageError) -> Estimate:
        source, target = names(index)
        return Estimate(source=source, target=target, status="unreadable", error=str(error))

    rows = map_batches(
        [sources, targets], measure, unreadable, model.device, ranks().share(len(targets))
    )
    return collect(rows, len(targets), model.mechanism.space.names, csv, progress, on_result)


def _measure(
    mechanism: Mechanism,
    estimator: Estimator,
    sources: Tensor,
    targets: Tensor,
    names: list[tuple[str, str]],
) -> list[Estimate]:
    candidates = estimator(sources, targets).params
    related, unique, in_range = assess(mechanism, sources, targets, candidates)
    params, geometry = candidates[:, 0].cpu().double(), geometry_of(mechanism)
    shapes = shape_of(sources), shape_of(targets)
    matrices = geometry.pixel_matrix(params, *shapes).numpy() if geometry else None
    blank = is_blank(sources) | is_blank(targets)
    columns = torch.stack([blank, related, unique, in_range], 1).tolist()
    space = mechanism.space

    def result(row: int) -> Estimate:
        (source, target), (is_empty, related, unique, in_range) = names[row], columns[row]
        if is_empty:
            return Estimate(source=source, target=target, status="blank")
        return Estimate(
            source=source,
            target=target,
            status=_status(related, unique, in_range),
            score=related * unique,
            params=space.named(params[row]),
            matrix=None if matrices is None else matrices[row],
        )

    return [result(row) for row in range(len(names))]


def _status(related: float, unique: float, in_range: float) -> Status:
    if related < 0.5:
        return "no_match"
    if unique < 0.5:
        return "ambiguous"
    return "ok" if in_range else "out_of_range"


def _undo(mechanism: Mechanism, target: Tensor, params: Tensor, sources: Tensor) -> Tensor:
    """Where a part has no inverse, as with blur, only the movement is undone."""
    geometry = geometry_of(mechanism)
    if geometry and not mechanism.invertible:
        mechanism, params = geometry.mechanism, params[:, geometry.columns]
    return mechanism.restore(target, params, shape_of(sources))


def _check_pairing(sources: ImageSet, targets: ImageSet) -> None:
    if len(sources) not in (1, len(targets)):
        raise MechkitError(
            f"{sources.name} holds {len(sources)} images and {targets.name} holds {len(targets)}. "
            "Give as many sources as targets, or one source."
        )
    if len(sources) > 1 and isinstance(sources, FileImages) and isinstance(targets, FileImages):
        first, second = (
            [file.relative_to(images.name).with_suffix("") for file in images.files]
            for images in (sources, targets)
        )
        in_both = set(first) & set(second)
        for ours, theirs in zip(first, second, strict=True):
            if ours != theirs and ours in in_both:
                raise MechkitError(
                    f"Both folders hold {ours}, but in name order it would pair with {theirs}. "
                    "Add or remove files until the names agree."
                )


def _aligned_paths(folder: Path, targets: ImageSet) -> list[Path]:
    """One PNG for each target, named after it, and numbered where two names would clash."""
    stems = [
        Path(name.replace(".npz#", "-").replace("#", "-").replace(":", "-")).stem
        for name in targets.names
    ]
    uses = Counter(stem.casefold() for stem in stems)
    if max(uses.values(), default=1) > 1:
        stems = [f"{index}-{stem}" for index, stem in enumerate(stems)]
    return [folder / f"{stem}.png" for stem in stems]
