"""Measure how sources became targets."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mechkit.alignment.outcomes import estimates
from mechkit.alignment.pipeline import SearchEstimator
from mechkit.alignment.prepare import Prepared
from mechkit.alignment.problem import LARGE
from mechkit.data.batches import Batch, map_batches
from mechkit.data.files import FileImages
from mechkit.data.masks import MaskedImages
from mechkit.data.picture import Picture, on_common_levels
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import is_blank, mean_side
from mechkit.learning.model import DEFAULT, Model, load_model
from mechkit.mechanisms.parameters import Ranges
from mechkit.mechanisms.probes import alters_tone, has_point_map
from mechkit.ranks import ranks
from mechkit.reports.pairs import write_pair_report
from mechkit.results import Estimate
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch
from mechkit.workflows.aligned import AlignedFolder, is_result
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.rows import collect, for_each_size


class Aligner:
    """A model that is loaded once, to align any number of pairs."""

    def __init__(
        self,
        model: Model | PathLike = DEFAULT,
        *,
        ranges: Ranges | None = None,
        device: Device = "auto",
    ) -> None:
        self.model = load_model(model, device)
        self._search = for_each_size(self.model.mechanism, ranges, self.model.search)
        self._search(torch.empty(28, 28))  # a mistake in the model or the ranges shows now

    @plain_torch()
    @torch.no_grad()
    def __call__(
        self,
        sources: Images,
        targets: Images,
        *,
        mask: Images | None = None,
        target_mask: Images | None = None,
        aligned: PathLike | None = None,
        csv: PathLike | None = None,
        report: PathLike | None = None,
        progress: bool = False,
        on_result: Callable[[Estimate], object] | None = None,
    ) -> list[Estimate]:
        """As `estimate`."""
        model = self.model
        skip = None if aligned is None else functools.partial(is_result, aligned)
        sources, targets = (
            open_images(sources, "sources", skip),
            open_images(targets, "targets", skip),
        )
        _check_pairing(sources, targets)
        sources, targets = _masked(sources, mask), _masked(targets, target_mask)
        if aligned is not None and not has_point_map(model.mechanism):
            raise MechkitError(
                f"{model.mechanism.name!r} does more than move points, so it cannot be undone. "
                "Leave out --aligned."
            )
        inputs = [*sources.files, *targets.files]
        folder = None if aligned is None else AlignedFolder(aligned, targets, inputs)
        check_outputs([csv, report, *(folder.paths if folder else ())], [*inputs, *model.files])

        @functools.lru_cache(maxsize=1)
        def prepared(*pictures: Picture) -> Prepared:
            batch = Batch(pictures, model.device)
            return Prepared.of(batch.pixels, batch.mask)

        def names(index: int) -> tuple[str, str]:
            return sources.names[index % len(sources)], targets.names[index]

        def measure(indices: list[int], source: Batch, target: Batch) -> list[Estimate]:
            # Large pairs go one by one, so that a source's features serve all its targets.
            step = 1 if mean_side(target.shape) >= LARGE else len(indices)
            results = []
            for start in range(0, len(indices), step):
                part = slice(start, start + step)
                labels = list(map(names, indices[part]))
                results += self._measure(
                    source.pictures[part], target.pictures[part], labels, prepared
                )
            for index, result, picture in zip(indices, results, target.pictures, strict=True):
                if folder:
                    is_found = result.params and result.status != "no_match"
                    folder.write(index, result.warp(picture)[0] if is_found else None)
            return results

        def unreadable(index: int, error: UnreadableImageError) -> Estimate:
            if folder:
                folder.write(index, None)
            source, target = names(index)
            return Estimate(
                source=source,
                target=target,
                status="unreadable",
                error=str(error),
                reason=str(error),
            )

        rows = map_batches(
            [sources, targets], measure, unreadable, model.device, ranks().share(len(targets))
        )
        results = collect(rows, len(targets), model.mechanism.space.names, csv, progress, on_result)
        if report is not None and ranks().leads:
            write_pair_report(results, sources, targets, model.search(), model.device, report)
        return results

    def _measure(
        self,
        sources: Sequence[Picture],
        targets: Sequence[Picture],
        names: list[tuple[str, str]],
        prepared: Callable[..., Prepared],
    ) -> list[Estimate]:
        search: SearchEstimator = self._search(targets[0].pixels)
        if alters_tone(search.mechanism):
            sources, targets = zip(*map(on_common_levels, sources, targets), strict=True)
        source, batch = prepared(*sources), Batch(targets, self.model.device)
        problem = search.problem(source, Prepared.of(batch.pixels, batch.mask, source))
        flat = torch.stack(
            [is_blank(p.images) for p in (problem.colour.sources, problem.colour.targets)], 1
        )
        rows, flags = (~flat.any(1)).nonzero()[:, 0], flat.tolist()
        kept = [name for name, is_flat in zip(names, flags, strict=True) if not any(is_flat)]
        problem = problem.select(rows)
        found = iter(estimates(problem, search.solve(problem), kept) if kept else ())
        return [
            Estimate(
                source=first,
                target=second,
                status="blank",
                reason=f"the {'source' if is_flat[0] else 'target'} is one flat colour",
            )
            if any(is_flat)
            else next(found)
            for (first, second), is_flat in zip(names, flags, strict=True)
        ]


def estimate(
    sources: Images,
    targets: Images,
    model: Model | PathLike = DEFAULT,
    *,
    ranges: Ranges | None = None,
    mask: Images | None = None,
    target_mask: Images | None = None,
    aligned: PathLike | None = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Estimate], object] | None = None,
) -> list[Estimate]:
    """The parameters that take each source to its target, or one source to many targets.

    Only what is white in `mask` (of the sources) and `target_mask` is compared. `aligned` is a
    folder for the targets, brought back onto their sources, and `report` an HTML page of the
    evidence. `on_result` gets each result, in order, as soon as it is known.
    """
    return Aligner(model, ranges=ranges, device=device)(
        sources,
        targets,
        mask=mask,
        target_mask=target_mask,
        aligned=aligned,
        csv=csv,
        report=report,
        progress=progress,
        on_result=on_result,
    )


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
