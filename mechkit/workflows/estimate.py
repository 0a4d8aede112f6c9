"""Measure how sources became targets."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from mechkit.data.batches import Batch, map_batches
from mechkit.data.files import FileImages
from mechkit.data.masks import MaskedImages
from mechkit.data.picture import on_common_levels
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import is_blank, shape_of
from mechkit.interfaces import Estimator
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.results import Estimate, Status
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch
from mechkit.search.probes import alters_tone
from mechkit.search.trust import assess
from mechkit.workflows.aligned import AlignedFolder, is_result
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.rows import collect, for_each_size


@plain_torch()
@torch.no_grad()
def estimate(
    sources: Images,
    targets: Images,
    model: Model | PathLike = "wide",
    *,
    ranges: Ranges | None = None,
    mask: Images | None = None,
    target_mask: Images | None = None,
    aligned: PathLike | None = None,
    csv: PathLike | None = None,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Estimate], object] | None = None,
) -> list[Estimate]:
    """The parameters that take each source to its target, or one source to many targets.

    Only what is white in `mask` (of the sources) and `target_mask` is compared. `aligned` is a
    folder for the targets, brought back onto their sources. `on_result` gets each result, in
    order, as soon as it is known.
    """
    model = load_model(model, device)
    skip = None if aligned is None else functools.partial(is_result, aligned)
    sources, targets = open_images(sources, "sources", skip), open_images(targets, "targets", skip)
    _check_pairing(sources, targets)
    sources, targets = _masked(sources, mask), _masked(targets, target_mask)
    if model.roles.estimator is None:
        raise MechkitError(f"A {model.learner.name!r} model cannot estimate. Use another model.")
    if aligned is not None and not (model.mechanism.invertible or geometry_of(model.mechanism)):
        raise MechkitError(f"{model.mechanism.name!r} cannot be undone. Leave out --aligned.")
    inputs = [*sources.files, *targets.files]
    folder = None if aligned is None else AlignedFolder(aligned, targets, inputs)
    check_outputs([csv, *(folder.paths if folder else ())], [*inputs, *model.files])

    def prepare(mechanism: Mechanism) -> tuple[Mechanism, Estimator]:
        estimator = model.tools(mechanism).estimator
        assert estimator is not None
        return mechanism, estimator

    prepared = for_each_size(model.mechanism, ranges, prepare)

    def names(index: int) -> tuple[str, str]:
        return sources.names[index % len(sources)], targets.names[index]

    def measure(indices: list[int], source: Batch, target: Batch) -> list[Estimate]:
        mechanism, estimator = prepared(target.pixels)
        if alters_tone(mechanism):
            pairs = map(on_common_levels, source.pictures, target.pictures)
            source, target = (Batch.of(side, model.device) for side in zip(*pairs, strict=True))
        labels = list(map(names, indices))
        results = _measure(mechanism, estimator, source.pixels, target.pixels, labels)
        for index, result, picture in zip(indices, results, target.pictures, strict=True):
            if folder:
                is_found = result.params and result.status != "no_match"
                folder.write(index, result.warp(picture)[0] if is_found else None)
        return results

    def unreadable(index: int, error: UnreadableImageError) -> Estimate:
        if folder:
            folder.write(index, None)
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
            shapes=shapes,
            mechanism=None if geometry else mechanism,
        )

    return [result(row) for row in range(len(names))]


def _status(related: float, unique: float, in_range: float) -> Status:
    if related < 0.5:
        return "no_match"
    if unique < 0.5:
        return "ambiguous"
    return "ok" if in_range else "out_of_range"


def _masked(images: ImageSet, masks: Images | None) -> ImageSet:
    return images if masks is None else MaskedImages(images, open_images(masks, "mask"))


def _check_pairing(sources: ImageSet, targets: ImageSet) -> None:
    if len(sources) not in (1, len(targets)):
        raise MechkitError(
            f"{sources.name} holds {len(sources)} images and {targets.name} holds {len(targets)}. "
            "Give as many sources as targets, or one source."
        )
    if len(sources) > 1 and isinstance(sources, FileImages) and isinstance(targets, FileImages):
        first, second = _places(sources), _places(targets)
        in_both = set(first) & set(second) - {""}
        for ours, theirs in zip(first, second, strict=True):
            if ours != theirs and ours in in_both:
                raise MechkitError(
                    f"Both folders hold {ours}, but in name order it would pair with {theirs}. "
                    "Add or remove files until the names agree."
                )


def _places(images: FileImages) -> list[str]:
    """Each image's name within its folder, without the suffix. The pages of a file have none."""
    if not Path(images.name).is_dir():
        return [""] * len(images)
    return [str(Path(name).relative_to(images.name).with_suffix("")) for name in images.names]
