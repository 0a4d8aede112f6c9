"""The Muon optimizer for convolutions. PyTorch's own takes only matrices, and nothing beside."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Matrices (B, m, n) with their singular values brought near 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Orthogonalised Nesterov momentum for the kernels, and AdamW for all other weights."""

    def __init__(
        self, weights: Iterable[nn.Parameter], lr: float, adam_lr: float, weight_decay: float
    ) -> None:
        weights = list(weights)
        kernels = {"params": [w for w in weights if w.ndim == 4], "lr": lr}
        others = {"params": [w for w in weights if w.ndim != 4], "lr": adam_lr}
        super().__init__([kernels, others], weight_decay=weight_decay, fused=True)
        self.register_step_pre_hook(lambda *_: self._step_kernels())

    @torch.no_grad()
    def _step_kernels(self) -> None:
        group, alike = self.param_groups[0], defaultdict(list)
        for kernel in group["params"]:
            if not (state := self.state[kernel]):  # AdamW restores no state that lacks a `step`
                state.update(step=kernel.new_zeros(()), momentum=torch.zeros_like(kernel))
            momentum = state["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
            alike[kernel.shape].append((kernel, kernel.grad.lerp(momentum, _MOMENTUM).flatten(1)))
            kernel.grad = None  # so that AdamW leaves it alone
        for shape, members in alike.items():
            kernels, directions = zip(*members, strict=True)
            rate = group["lr"] * max(1, shape[0] / shape[1:].numel()) ** 0.5
            for kernel, update in zip(
                kernels, _orthogonalised(torch.stack(directions)), strict=True
            ):
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(shape), alpha=rate)
