"""The one training loop."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mechkit.errors import MechkitError
from mechkit.interfaces import Stage
from mechkit.learning.checkpoint import Checkpoint
from mechkit.ranks import ranks
from mechkit.runtime import with_progress, within_memory

OnStep: TypeAlias = Callable[[Stage, int, Tensor], None]
"""Called with the stage, the step and its loss."""


class _Objective(nn.Module):
    """A stage as one module, which is what DistributedDataParallel needs."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.module, self._loss = stage.module, stage.loss

    def forward(self, generator: torch.Generator) -> Tensor:
        return self._loss(generator)


@contextlib.contextmanager
def _repeatable(device: torch.device) -> Iterator[list[torch.Generator]]:
    """Yield torch's own generators, which dropout draws from, and put them back afterwards."""
    defaults = [torch.default_generator]
    if device.type == "cuda":
        defaults += torch.cuda.default_generators[device.index or 0 :][:1]
    states, cudnn = [generator.get_state() for generator in defaults], torch.backends.cudnn
    flags = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield defaults
    finally:
        cudnn.deterministic, cudnn.benchmark = flags
        for generator, state in zip(defaults, states, strict=True):
            generator.set_state(state)


def _seed(generators: Sequence[torch.Generator], *place: int) -> None:
    seeds = np.random.SeedSequence([*place, ranks().rank]).generate_state(len(generators))
    for generator, seed in zip(generators, seeds.tolist(), strict=True):
        generator.manual_seed(seed)


@within_memory("A training step", "Lower the learner's `batch`, or --size.")
def run_stages(
    stages: Sequence[Stage],
    device: torch.device,
    seed: int = 0,
    progress: bool = False,
    checkpoint: Checkpoint | None = None,
    on_step: OnStep | None = None,
) -> None:
    """Train each stage in turn. Every step has its own seed, so a resumed run repeats exactly."""
    generator = torch.Generator(device)
    resumed_stage, resumed_step = (checkpoint.stage, checkpoint.step) if checkpoint else (0, 0)
    for index, stage in list(enumerate(stages))[resumed_stage:]:
        optimizer = stage.optimizer(stage.module.parameters())
        peaks = [group["lr"] for group in optimizer.param_groups]
        if checkpoint:
            checkpoint.restore(optimizer)
        objective: nn.Module = _Objective(stage).train()
        if ranks().count > 1:
            objective = DistributedDataParallel(objective)
        start = resumed_step if index == resumed_stage else 0
        title, steps = f"Training the {stage.name}", range(start, stage.steps)
        with _repeatable(device) as defaults, torch.enable_grad():
            for step in with_progress(steps, title, stage.steps, progress, start):
                if checkpoint and ranks().leads:
                    checkpoint.save_if_due(index, step, optimizer)
                _seed([generator, *defaults], seed, index, step)
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * stage.schedule(step / stage.steps)
                loss = objective(generator)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if on_step:
                    on_step(stage, step, loss.detach())
        stage.module.eval()
        if not all(weights.isfinite().all() for weights in stage.module.parameters()):
            raise MechkitError(
                f"Training the {stage.name} gave NaN weights. Run `mechkit check` on the "
                "mechanism, or lower the learning rate."
            )
