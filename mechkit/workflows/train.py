"""Train a model."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from mechkit.errors import MechkitError
from mechkit.host import get_transformation
from mechkit.interfaces import Learner, Task
from mechkit.learning.checkpoint import Checkpoint
from mechkit.learning.loop import OnStep, run_stages
from mechkit.learning.model import SIZES, Model, configured
from mechkit.mechanisms.base import Mechanism, Transformation
from mechkit.mechanisms.parameters import DECLARED_SIDE, Ranges
from mechkit.ranks import ranks
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch
from mechkit.workflows.evaluate import Evaluation, evaluate
from mechkit.workflows.inputs import Images, open_images


@attrs.frozen
class Training:
    """A finished run: the model, its file if it has one, and its errors on unseen images."""

    model: Model
    path: Path | None
    seconds: float
    evaluations: list[Evaluation]


@plain_torch()
@torch.inference_mode(False)
def train(
    mechanism: str | Transformation,
    data: Images = "noise",
    *,
    learner: str | Learner[Any] = "matcher",
    settings: Mapping[str, Any] | None = None,
    size: int = DECLARED_SIDE,
    steps: int | None = None,
    ranges: Ranges | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = False,
    on_step: OnStep | None = None,
) -> Training:
    """Learn a mechanism from pairs made of `data`.

    With `out`, the model is written there at the end, and a checkpoint beside it until then.
    `settings` change the learner's fields, and `steps` is short for its field of that name.
    """
    start = time.monotonic()
    if size not in SIZES:
        raise MechkitError(
            f"Cannot train at {size} px. Choose {SIZES[0]} to {SIZES[-1]}: a model of any size "
            "works on images of any size."
        )
    if resume and out is None:
        raise MechkitError("A run is resumed from beside its model file. Give `out`.")
    transformation = get_transformation(mechanism).with_ranges(ranges or {}, size)
    learner = configured(
        learner, {**(settings or {}), **({} if steps is None else {"steps": steps})}
    )
    images = open_images(data)
    if not len(images):
        raise MechkitError(f"{images.name} holds no images. Give some, or use `noise`.")
    check_outputs([out], images.files)
    path = None if out is None else Path(out)
    seen, unseen = images.hold_out()
    channels = transformation.channels_of(seen, size)
    task = Task(transformation, size, channels)
    model = attrs.evolve(
        Model.untrained(task, learner, device, seed),
        training={"data": Path(images.name).name, "seed": seed},
    )

    checkpoint = None if path is None else Checkpoint(path, model.describe(), model.network)
    if checkpoint and resume:
        checkpoint.load()
    stages = learner.stages(model.network, task, seen)
    run_stages(stages, model.device, seed, progress, checkpoint, on_step)
    if path and checkpoint and ranks().leads:
        model.save(path)
        checkpoint.path.unlink(missing_ok=True)

    tests = [] if unseen is None else [unseen]
    if isinstance(transformation, Mechanism) and not images.name.startswith("glyphs"):
        tests.append(open_images("glyphs"))
    evaluations = [evaluate(model, test, pairs=250, seed=seed + 1) for test in tests]
    return Training(model, path, time.monotonic() - start, evaluations)
