"""Transform images by given parameters."""

from collections.abc import Mapping
from pathlib import Path

import attrs
import torch
from torch import Tensor

from mechkit.data.writing import holds, write_image, write_picture
from mechkit.errors import MechkitError
from mechkit.host import get_mechanism, get_transformation
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.base import Transformation
from mechkit.runtime import Device, PathLike, check_outputs, pick_device, plain_torch
from mechkit.workflows.inputs import Images, open_images


@attrs.frozen(eq=False)
class Applied:
    """A transformed image (C, H, W), every parameter's value, and its file if it has one."""

    image: Tensor = attrs.field(repr=False)
    params: dict[str, float]
    path: Path | None


@plain_torch()
@torch.no_grad()
def apply(
    mechanism: str | Transformation,
    image: Images,
    params: Mapping[str, float],
    *,
    model: Model | PathLike | None = None,
    out: PathLike | None = None,
    device: Device = "auto",
) -> Applied:
    """Transform one image. Parameters left out stay at their identity.

    A `model` that learned to render, such as capsules, generates the image itself.
    """
    transformation, images = get_transformation(mechanism), open_images(image)
    if len(images) != 1:
        raise MechkitError(f"{images.name} holds {len(images)} images. Give one.")
    trained = None if model is None else load_model(model, device)
    check_outputs([out], [*images.files, *(trained.files if trained else ())])
    if trained and trained.task.transformation.name != transformation.name:
        learned = trained.task.transformation.name
        raise MechkitError(
            f"That model learned {learned!r}. Name that mechanism, or another model."
        )
    place, space = trained.device if trained else pick_device(device), transformation.space
    values = space.identity(place)[None]
    for name, value in params.items():
        values[0, space.index(name)] = value
    space.check(values)
    render = (trained and trained.roles.renderer) or get_mechanism(transformation)
    picture = images.picture(0)
    result = render(images.read(0)[None].to(place), values)[0].cpu()
    # 8 bits would leave little of 12-bit data.
    is_deep = images.files and picture.samples.itemsize > 1 and not picture.has_alpha
    if out is not None and is_deep and holds(out, picture):
        write_picture(picture.showing(result), out)
    elif out is not None:
        write_image(result, out)
    return Applied(result, space.named(values[0]), None if out is None else Path(out))
