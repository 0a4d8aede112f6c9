"""A user's classifier, and what it needs its input to look like."""

import importlib
import operator
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from mechkit.batching import chunk_size
from mechkit.errors import MechkitError
from mechkit.host import import_file
from mechkit.imaging import Shape, fill_frame, shape_of, with_channels

_PIXELS_AT_ONCE = 2**19
_SWITCHING_MODES = threading.RLock()  # or one thread would put back training mode under another


def _shape(size: int | Shape | None) -> Shape | None:
    return (size, size) if isinstance(size, int) else size


def _names(classes: Iterable[object] | None) -> tuple[str, ...] | None:
    return None if classes is None else tuple(map(str, classes))


@attrs.frozen
class Classifier:
    """Any callable from images (B, C, H, W) in [0, 1] to logits (B, K).

    Images are cropped to the shape of `size` and resized, given `channels`, and passed through
    `preprocess`. `classes` names the outputs. What is left out follows the references.
    """

    model: Callable[[Tensor], Any]
    size: Shape | None = attrs.field(default=None, converter=_shape)
    channels: int | None = None
    preprocess: Callable[[Tensor], Tensor] | None = None
    classes: tuple[str, ...] | None = attrs.field(default=None, converter=_names)

    def piece(self, like: Tensor) -> int:
        """How many such images it is shown at once."""
        height, width = self.size or shape_of(like)
        return chunk_size(_PIXELS_AT_ONCE, height * width, like.device)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits (B, K), on the images' device."""
        modules = self.model.modules() if isinstance(self.model, nn.Module) else ()
        with _SWITCHING_MODES:
            training = [module for module in modules if module.training]
            try:
                for module in training:
                    module.training = False
                return torch.cat([self._logits(part) for part in images.split(self.piece(images))])
            finally:
                for module in training:
                    module.training = True

    def _logits(self, images: Tensor) -> Tensor:
        images = fill_frame(images, self.size) if self.size else images
        images = with_channels(images, self.channels or images.shape[1])
        weights = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        like = next((w for w in weights if w.is_floating_point()), images)
        try:
            inputs = self.preprocess(images) if self.preprocess else images
            output = self.model(inputs.to(like).contiguous())
            logits = torch.as_tensor(getattr(output, "logits", output)).to(images)
        except Exception as error:
            raise MechkitError(
                f"The classifier failed on images of shape {tuple(images.shape)}: {error}. "
                "State its input with mechkit.Classifier(model, size=..., channels=...)."
            ) from error
        named = len(self.classes) if self.classes else logits.shape[-1]
        if logits.isnan().any():
            raise MechkitError("The classifier gave NaN. Check its weights and its `preprocess`.")
        if logits.shape != (len(images), named):
            raise MechkitError(
                f"The classifier gave {tuple(logits.shape)} for {len(images)} images of {named} "
                "classes. It must give one logit for each class; name its outputs with "
                "mechkit.Classifier(model, classes=[...])."
            )
        are_probabilities = (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all()
        return logits.clamp(min=1e-12).log() if are_probabilities else logits.clamp(min=-1e4)


def as_classifier(classifier: str | Callable[[Tensor], Any], device: torch.device) -> Classifier:
    """A `Classifier` from itself, a bare callable, or the `module:attribute` that names either."""
    found = _import_attribute(classifier) if isinstance(classifier, str) else classifier
    wrapped = found if isinstance(found, Classifier) else Classifier(found)
    if not isinstance(wrapped.model, nn.Module):
        return wrapped
    if isinstance(classifier, str):
        wrapped.model.to(device)
    first = next((m for m in wrapped.model.modules() if isinstance(m, nn.Conv2d)), None)
    if (
        wrapped.channels is None
        and wrapped.preprocess is None
        and first
        and first.in_channels in (1, 3)
    ):
        return attrs.evolve(wrapped, channels=first.in_channels)
    return wrapped


def _import_attribute(text: str) -> Any:
    source, _, attribute = text.rpartition(":")
    remedy = "Write it as MODULE:ATTRIBUTE or FILE.py:ATTRIBUTE, naming a trained model."
    if not source or not attribute:
        raise MechkitError(f"{text!r} does not name a classifier. {remedy}")
    folder = str(Path(source).resolve().parent if source.endswith(".py") else Path.cwd())
    sys.path.insert(0, folder)
    try:
        load = import_file if source.endswith(".py") else importlib.import_module
        with torch.inference_mode(False), torch.enable_grad():  # it may train as it is imported
            module = load(source)
        found = operator.attrgetter(attribute)(module)
    except Exception as error:
        raise MechkitError(
            f"Cannot load the classifier {text}: {type(error).__name__}: {error}. {remedy}"
        ) from error
    finally:
        sys.path.remove(folder)
    if isinstance(found, type) or not callable(found):
        raise MechkitError(f"{text} is a {type(found).__name__}, not a classifier. {remedy}")
    return found
