"""The one training loop."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mechkit.errors import MechkitError
from mechkit.interfaces import Stage
from mechkit.learning.checkpoint import Checkpoint
from mechkit.ranks import ranks
from mechkit.runtime import with_progress

OnStep: TypeAlias = Callable[[Stage, int, Tensor], None]
"""Called with the stage, the step and its loss."""


class _Objective(nn.Module):
    """A stage as one module, which is what DistributedDataParallel needs."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.module, self._loss = stage.module, stage.loss

    def forward(self, generator: torch.Generator) -> Tensor:
        return self._loss(generator)


def _seed(generator: torch.Generator, *place: int) -> None:
    ours, torchs = np.random.SeedSequence([*place, ranks().rank]).generate_state(2).tolist()
    generator.manual_seed(ours)
    torch.default_generator.manual_seed(torchs)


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
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            for step in with_progress(steps, title, stage.steps, progress, start):
                if checkpoint and ranks().leads:
                    checkpoint.save_if_due(index, step, optimizer)
                _seed(generator, seed, index, step)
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
