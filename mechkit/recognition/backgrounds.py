"""What the plugins' background models make of some images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mechkit.host import registry
from mechkit.interfaces import Background


def fit_background(references: Sequence[Tensor]) -> Background | None:
    """The first that suits these references, each (1, C, H, W)."""
    found = (model.fit(references) for model in registry().every("background"))
    return next(filter(None, found), None)


def is_plain(images: Tensor) -> Tensor:
    """Which images (B,) lie on a background that some plugin knows."""
    found = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    for model in registry().every("background"):
        found |= model.is_plain(images)
    return found
