"""Find every copy of some templates in scenes."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from mechkit.alignment.copies import Copy, find_copies
from mechkit.alignment.grid import Grid
from mechkit.alignment.prepare import Prepared, unit_energy
from mechkit.alignment.pyramid import Pyramid
from mechkit.alignment.templates import SMALLEST, Template, placeable
from mechkit.data.batches import Batch, map_batches
from mechkit.data.picture import Picture
from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import is_blank, with_channels
from mechkit.learning.model import DEFAULT, Model, load_model
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import affine_matrix, in_pixels
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.reports.overlay import write_overlay
from mechkit.results import Detection
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch, with_progress
from mechkit.workflows.aligned import stems_of
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.rows import check_only_moves, deliver, for_each_size

_ZOOMS = 0.5, 2.0
_LONGEST = 20  # times a template's width
_ENDING = "-found.png"


@plain_torch()
@torch.no_grad()
def find(
    templates: Images,
    scenes: Images,
    model: Model | PathLike = DEFAULT,
    *,
    ranges: Ranges | None = None,
    overlay: PathLike | None = None,
    csv: PathLike | None = None,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Detection], object] | None = None,
) -> list[Detection]:
    """A row for each copy in each scene, the best first, or one row that says why there is none.

    `overlay` is a folder for the scenes with the copies outlined.
    """

    def is_overlay(file: Path) -> bool:
        is_there = overlay is not None and file.parent.resolve() == Path(overlay).resolve()
        return is_there and file.name.endswith(_ENDING)

    model = load_model(model, device)
    check_only_moves(model.mechanism)
    templates = open_images(templates, "templates", is_overlay)
    scenes = open_images(scenes, "scenes", is_overlay)
    paths = [] if overlay is None else [Path(overlay, s + _ENDING) for s in stems_of(scenes.names)]
    check_outputs([csv, *paths], [*templates.files, *scenes.files, *model.files])
    finder = _Finder(templates, placeable(model.mechanism), ranges or {}, model.device)

    def search(indices: list[int], batch: Batch) -> Iterator[list[Detection]]:
        for index, picture in zip(indices, batch.pictures, strict=True):
            rows = finder.rows(scenes.names[index], picture)
            if paths:
                write_overlay(picture, rows, paths[index])
            yield rows

    def unreadable(index: int, error: UnreadableImageError) -> list[Detection]:
        if paths:
            paths[index].unlink(missing_ok=True)
        name, cause = scenes.names[index], str(error)
        return [Detection(scene=name, status="unreadable", reason=cause, error=cause)]

    own = map_batches([scenes], search, unreadable, model.device, ranks().share(len(scenes)))
    each = with_progress(ranks().merge(own, len(scenes)), "Working", len(scenes), progress)
    return deliver(itertools.chain.from_iterable(each), finder.names, csv, on_result)


class _Finder:
    """Templates that are prepared once, for any number of scenes."""

    def __init__(
        self, images: ImageSet, mechanism: Mechanism, ranges: Ranges, device: torch.device
    ) -> None:
        space, shifts = mechanism.space, Grid.of(mechanism).shifts
        space.declared(ranges, 1)  # a mistake in the ranges shows now
        self.names, self._device = space.names, device
        self._shifts = [name for name in space.names if name in shifts][-2:]
        self._bounds = {name: ranges[name] for name in self._shifts if name in ranges}
        wanted = {
            p.name: (max(p.low, _ZOOMS[0]), min(p.high, _ZOOMS[1]))
            for p in space
            if p.unit == "zoom" and p.low <= _ZOOMS[1] and p.high >= _ZOOMS[0]
        }
        wanted |= {name: ends for name, ends in ranges.items() if name not in shifts}
        ranged = for_each_size(mechanism, wanted, lambda changed: changed)
        self._labels: dict[Template, str] = {}
        for index, (name, label) in enumerate(zip(images.names, images.labels, strict=True)):
            batch = Batch([images.picture(index)], device)
            if is_blank(grey := with_channels(batch.pixels, 1)):
                raise MechkitError(f"The template {name} is one flat grey. Cut it with its edges.")
            if max(batch.shape) > _LONGEST * min(batch.shape):
                raise MechkitError(
                    f"The template {name} is over the aspect ratio limit of {_LONGEST}:1. Crop it."
                )
            template = Template.of(Prepared.of(grey, batch.mask).grey, ranged(grey))
            if template.side * template.zooms[1] < SMALLEST:
                raise MechkitError(
                    f"A copy of {name} would be under the limit of {SMALLEST} px. Enlarge the "
                    "template and the scenes."
                )
            self._labels[template] = label or name

    def rows(self, name: str, picture: Picture) -> list[Detection]:
        batch = Batch([picture], self._device)
        if is_blank(grey := with_channels(batch.pixels, 1)):
            return [Detection(scene=name, status="blank", reason="the scene is one flat colour")]
        mask = None if batch.mask is None else batch.mask.to(grey.dtype)
        scene = Pyramid(unit_energy(grey - grey.mean()), batch.shape, mask)
        rows = [self._row(name, copy) for copy in find_copies(list(self._labels), scene)]
        for shift, (low, high) in self._bounds.items():
            rows = [row for row in rows if row.params and low <= row.params[shift] <= high]
        return rows or [Detection(scene=name, status="no_match", reason="no copy was found")]

    def _row(self, name: str, copy: Copy) -> Detection:
        """The pose on the copy's window, moved to where that lies in the scene."""
        template, scene, peaks, unit, _ = copy.window
        named = template.grid.space.named(template.params(unit, peaks.zooms)[0])
        outline = copy.window.outline()[0].T.double().numpy(force=True)
        named |= zip(self._shifts, outline[0].tolist(), strict=True)
        outline += (np.array(scene.frame[::-1]) - 1) / 2
        matrix = None
        if geometry := geometry_of(template.motion.mechanism):
            (dx, dy), zoom = peaks.centres[0].double(), peaks.zooms[0].double()
            matrix = geometry.matrix(template.grid.space.from_unit(unit).double())[0]
            matrix = affine_matrix(xx=zoom, yy=zoom, dx=dx, dy=dy) @ matrix
            matrix = in_pixels(matrix, template.grey.frame, scene.frame)
        return Detection(
            scene=name,
            label=self._labels[template],
            status="ok",
            score=float(copy.edges.score),
            params=named,
            matrix=None if matrix is None else matrix.numpy(force=True),
            x=float(outline[0, 0]),
            y=float(outline[0, 1]),
            corners=outline[1:],
        )
