"""The state of an unfinished run, kept beside the model file that it will become."""

import glob
import hashlib
import json
import logging
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mechkit.errors import MechkitError
from mechkit.learning.model import read_tensors, write_tensors

log = logging.getLogger("mechkit")

_SECONDS_BETWEEN = 3.0


class Checkpoint:
    """Its name holds a digest of the run's options, so no other run can overwrite it."""

    def __init__(self, out: Path, run: dict[str, Any], network: nn.Module) -> None:
        digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:8]
        self.path = out.with_name(f"{out.name}.{digest}.checkpoint")
        self.stage, self.step = 0, 0
        self._out, self._run, self._network = out, run, network
        self._optimizer_state: dict[int, dict[str, Tensor]] = {}
        self._due = 0.0

    def load(self) -> None:
        """Take up the saved run, or start afresh if none was saved."""
        if not self.path.exists():
            pattern = f"{glob.escape(self._out.name)}.*.checkpoint"
            for other in self._out.parent.glob(pattern):
                saved, wanted = read_tensors(other)[1]["run"], json.loads(json.dumps(self._run))
                differences = {key: saved[key] for key in saved if saved[key] != wanted.get(key)}
                raise MechkitError(
                    f"The run in {other} had other options: {json.dumps(differences)}. "
                    "Repeat them, or leave out --resume to start again."
                )
            log.warning("There is no run to resume for %s, so this one starts afresh.", self._out)
            return
        tensors, header = read_tensors(self.path)
        self.stage, self.step = header["stage"], header["step"]
        weights = {}
        for name, tensor in tensors.items():
            owner, key = name.split("/", 1)
            if owner == "network":
                weights[key] = tensor
            else:
                self._optimizer_state.setdefault(int(owner), {})[key] = tensor
        self._network.load_state_dict(weights)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.load_state_dict({**optimizer.state_dict(), "state": self._optimizer_state})
        self._optimizer_state = {}

    def save_if_due(self, stage: int, step: int, optimizer: torch.optim.Optimizer) -> None:
        if (start := time.monotonic()) < self._due:
            return
        tensors = {f"network/{key}": value for key, value in self._network.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {
                f"{index}/{key}": value for key, value in state.items() if value is not None
            }
        write_tensors(self.path, tensors, {"run": self._run, "stage": stage, "step": step})
        # A large network is saved less often, to keep the cost under a few percent.
        self._due = start + max(_SECONDS_BETWEEN, 40 * (time.monotonic() - start))
