"""Make a classifier robust to a mechanism, with no references and no retraining."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mechkit.alignment.grid import Grid
from mechkit.errors import MechkitError
from mechkit.host import get_mechanism
from mechkit.imaging import fill_frame, on_own_background, shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import MatrixMechanism, invert, warp
from mechkit.mechanisms.parameters import Ranges
from mechkit.recognition import backgrounds
from mechkit.recognition.classifier import as_classifier
from mechkit.runtime import plain_torch

_MAX_VIEWS = 48


class Robust(nn.Module):
    """A classifier that pools its answers over undone views. It returns log-probabilities."""

    @plain_torch()
    def __init__(
        self,
        classifier: Callable[[Tensor], Any],
        mechanism: str | Mechanism = "rotation",
        ranges: Ranges | None = None,
    ) -> None:
        """`ranges` in pixels are for a 28 px image, and follow the size of the input."""
        super().__init__()
        self.mechanism = get_mechanism(mechanism).with_ranges(ranges or {})
        if not self.mechanism.invertible:
            raise MechkitError(
                f"{self.mechanism.name!r} cannot be undone, so a classifier alone cannot be made "
                "robust to it. Give references too, or add `unapply` to the mechanism."
            )
        self.classifier = as_classifier(classifier, torch.device("cpu"))
        self.model = self.classifier.model  # a submodule, so `to` and `parameters` reach it
        self._poses = _views(self.mechanism)

    def _view(self, images: Tensor, pose: Tensor, is_plain: Tensor) -> Tensor:
        """A plain background goes on past the frame. A scene is mirrored, or it would get a rim."""
        mechanism, params = self.mechanism, pose.expand(len(images), -1)
        views = torch.empty_like(images)
        if not isinstance(mechanism, MatrixMechanism):
            is_plain = torch.ones_like(is_plain)
        elif not is_plain.all():
            undo = invert(mechanism.matrix(params[~is_plain]))
            views[~is_plain] = warp(images[~is_plain], undo, shape_of(images), "reflection")
        if is_plain.any():
            views[is_plain] = on_own_background(
                lambda batch: mechanism.unapply(batch, params[is_plain]), images[is_plain]
            )
        return views

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(list(map(self._pooled, images.split(self.classifier.piece(images)))))

    def _pooled(self, images: Tensor) -> Tensor:
        if self.classifier.size:
            images = fill_frame(images, self.classifier.size)
        space, shape = self.mechanism.space, shape_of(images)
        poses = space.fitted(shape, shape).from_unit(self._poses).to(images)
        with plain_torch():
            is_plain = backgrounds.is_plain(images.detach().float())
        views = (self._view(images, pose, is_plain) for pose in poses)
        logits = torch.stack([self.classifier(view) for view in views])
        # One softmax over all views and classes: a view counts for as much as it is decisive.
        return (logits - logits.mean(2, keepdim=True)).logsumexp(0).log_softmax(1)


def _views(mechanism: Mechanism) -> Tensor:
    """Poses (V, P) with each range mapped onto [0, 1].

    Where there would be too many, shifts and zoom are left alone: classifiers bear those best.
    """
    grid = Grid.of(mechanism)
    space, geometry = grid.space, geometry_of(mechanism)
    searched = list(space.names)
    if geometry and math.prod(grid.counts(searched)) > _MAX_VIEWS:
        borne = [*geometry.shifts(space), *(p.name for p in space if p.unit == "zoom")]
        searched = [name for name in space.names if name not in borne] or searched
    unit = space.to_unit(grid.poses(searched, _MAX_VIEWS))
    still = space.to_unit(space.identity(unit.device)).clamp(0, 1)
    return unit.where(grid.free(searched, unit.device), still)
