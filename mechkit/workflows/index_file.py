"""A recognizer's file: its references, its model and what calibration found."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.errors import MechkitError
from mechkit.learning.model import Model, model_from, read_tensors, write_tensors
from mechkit.mechanisms.parameters import Ranges
from mechkit.recognition.decision import Calibration
from mechkit.recognition.library import Library, Reference
from mechkit.runtime import Device, PathLike

INDEX_VERSION = 2
_REMEDY = "Copy it again, or make a new one with `mechkit index`."


class Index(NamedTuple):
    library: Library
    model: Model
    ranges: Ranges
    embedding: str | None
    calibrations: dict[str, Calibration]


def is_index(references: object) -> bool:
    """Whether this names a safetensors file, sound or not, and so no images."""
    if not isinstance(references, str | os.PathLike) or not os.path.isfile(references):  # noqa: PTH113
        return False
    with Path(references).open("rb") as file:
        return Path(references).suffix == ".safetensors" or file.read(10)[8:] == b'{"'


def write_index(index: Index, path: PathLike) -> None:
    references = index.library.references
    tensors = {f"model/{name}": value for name, value in index.model.network.state_dict().items()}
    tensors |= {
        "pixels": torch.cat([reference.pixels.flatten() for reference in references]),
        "shapes": torch.tensor([[*r.pixels.shape, *r.frame] for r in references]),
        "levels": torch.tensor([reference.levels for reference in references]),
    }
    if index.embedding:
        tensors["vectors"] = index.library.vectors()
    header = {
        "index_version": INDEX_VERSION,
        "names": index.library.names,
        "labels": index.library.labels,
        "model": index.model.describe(),
        "ranges": {name: list(map(float, ends)) for name, ends in index.ranges.items()},
        "embedding": index.embedding,
        "calibrations": {name: attrs.asdict(own) for name, own in index.calibrations.items()},
    }
    write_tensors(path, tensors, header)


def read_index(path: PathLike, device: Device) -> Index:
    tensors, header = read_tensors(path, "index", "index")
    if "index_version" not in header:
        raise MechkitError(f"{path} is not a mechkit index. Make one with `mechkit index`.")
    try:
        if header["index_version"] > INDEX_VERSION:
            raise MechkitError(f"{path} was written by a newer mechkit. Upgrade mechkit-vision.")
        weights = {
            n.removeprefix("model/"): t for n, t in tensors.items() if n.startswith("model/")
        }
        # An earlier calibration weighed other cues, so the references are tried afresh.
        calibrations = header["calibrations"] if header["index_version"] == INDEX_VERSION else {}
        return Index(
            _library(tensors, header),
            model_from(weights, header["model"], Path(path), device),
            {name: (low, high) for name, (low, high) in header["ranges"].items()},
            header["embedding"],
            {name: Calibration(**own) for name, own in calibrations.items()},
        )
    except MechkitError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise MechkitError(f"{path} is damaged: its parts do not agree. {_REMEDY}") from error


def _library(tensors: dict[str, Tensor], header: dict[str, Any]) -> Library:
    shapes, levels = tensors["shapes"].tolist(), tensors["levels"].tolist()
    pixels = tensors["pixels"].split([math.prod(shape[:3]) for shape in shapes])
    vectors = tensors["vectors"] if header["embedding"] else [None] * len(shapes)
    rows = zip(header["names"], header["labels"], shapes, pixels, levels, vectors, strict=True)
    return Library(
        Reference(name, label, (height, width), own.view(shape), (low, high), vector)
        for name, label, (*shape, height, width), own, (low, high), vector in rows
    )
