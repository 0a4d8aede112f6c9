"""The identifier of poses: a small network from the evidence to two probabilities.

It is monotonic where the meaning of a measure is known, so that evidence stronger than any in its
training can only make it surer.
"""

import functools
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

BUNDLED = Path(__file__).with_name("identifier.safetensors")

# How each measure may act on being related and on being right, in small pairs and then in large:
# + only raises the odds, - only lowers them, ? may do either, and . has no say.
MEASURES = {
    "fit": "++?.",
    "exactness": "++..",
    "area": "++..",
    "explained": "++..",
    "lead": ".+..",
    "repetition": ".-.-",
    "spread": ".-..",
    "unbounded": "??..",
    "whitened": "??..",
    "freedom": "--..",
    "side": "??..",
    "coarse sharpness": "..+.",
    "coarse share": "..+.",
    "fine corners": "..+.",
    "fine sharpness": "..+.",
    "fine share": "..++",
    "fine fewness": "..-.",
    "contradiction": "..-.",
    "rivalry": "...-",
    "stillness": "..-.",
    "tie": "...-",
    "symmetry": ".-.-",
    "belied": "..-.",
    "unlearned": "..--",
}
PLAIN = 3
"""The fewness of cells beyond which a pair shows one small thing."""
_HIDDEN = 16


def as_table(evidence: dict[str, Tensor]) -> Tensor:
    """(B, 1 + M): whether the pairs are large, then their measures."""
    nothing = torch.zeros_like(evidence["fit"])
    columns = (evidence.get(name, nothing) for name in MEASURES)
    return torch.stack([nothing + ("rivalry" in evidence), *columns], 1)


def column(table: Tensor, name: str) -> Tensor:
    """One measure (B,)."""
    return table[:, 1 + list(MEASURES).index(name)]


class PoseIdentifier(nn.Module):
    signs: Tensor
    is_free: Tensor

    def __init__(self) -> None:
        super().__init__()
        marks = list(zip(*MEASURES.values(), strict=True))
        signs = torch.tensor([[(m == "+") - (m == "-") for m in row] for row in marks])
        self.register_buffer("signs", signs[..., None], persistent=False)
        is_free = torch.tensor([[m == "?" for m in row] for row in marks])
        self.register_buffer("is_free", is_free[..., None], persistent=False)
        self.inner = nn.Parameter(0.3 * torch.randn(4, len(MEASURES), _HIDDEN))
        self.thresholds = nn.Parameter(torch.randn(4, 1, _HIDDEN))
        self.outer = nn.Parameter(0.3 * torch.randn(4, _HIDDEN, 1))
        self.bias = nn.Parameter(torch.zeros(4, 1, 1))

    def forward(self, table: Tensor) -> Tensor:
        """Log-odds (B, 2): that the images are related, and that this pose is then the one."""
        weights = self.inner.where(self.is_free, self.signs * self.inner.abs())
        # Units that rise without bound stand for "or", and those that level off for "and".
        rising, levelling = (table[:, 1:] @ weights + self.thresholds).chunk(2, 2)
        hidden = torch.cat([functional.softplus(rising), -functional.softplus(-levelling)], 2)
        odds = (hidden @ self.outer.abs() + self.bias)[..., 0].T
        small, large = odds.chunk(2, 1)
        # A large pair that shows little, such as one symbol, is judged as a small one too.
        is_plain = (column(table, "fine fewness")[:, None] > PLAIN) & (not self.training)
        either = torch.cat([small[:, :1], small.minimum(large)[:, 1:]], 1)
        return either.where(is_plain, large).where(table[:, :1] > 0, small)


@functools.lru_cache(maxsize=8)
def bundled_identifier(device: torch.device) -> PoseIdentifier:
    """That of the default model, for models that have none of their own."""
    with torch.random.fork_rng(devices=[]):
        identifier = PoseIdentifier()
    identifier.load_state_dict(safetensors.torch.load_file(BUNDLED))
    return identifier.requires_grad_(False).eval().to(device)
