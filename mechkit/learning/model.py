"""A trained model, and its file."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from mechkit.alignment.pipeline import SearchEstimator
from mechkit.alignment.pixels import Pixels, pixel_identifier
from mechkit.data.limits import MAX_CHANNELS
from mechkit.errors import MechkitError
from mechkit.host import get_mechanism, get_transformation, registry
from mechkit.interfaces import Learner, Roles, Task, Tools
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import DECLARED_SIDE, Ranges
from mechkit.runtime import Device, PathLike, pick_device, plain_torch, replacing, within_memory

FORMAT_VERSION = 3
DEFAULT = "planar"
BUNDLED = Path(__file__).parent.parent / "bundled"
SIZES = range(16, 129)
MAX_WEIGHTS = 500_000_000
MAX_BATCH = 65_536


@contextlib.contextmanager
def _limited_weights() -> Iterator[None]:
    """Count each layer's weights as it is made, before they are filled and take up memory."""
    total = 0

    def count(module: nn.Module, name: str, weights: nn.Parameter) -> None:
        nonlocal total
        total += 0 if nn.parameter.is_lazy(weights) else weights.numel()
        if total > MAX_WEIGHTS:
            raise MechkitError(f"The network is over the limit of {limit}. Make it narrower.")

    limit = f"{MAX_WEIGHTS // 10**6} million weights"
    with (
        nn.modules.module.register_module_parameter_registration_hook(count),
        within_memory("The network", f"Make it narrower: the limit is {limit}."),
    ):
        yield


@attrs.frozen(eq=False)
class Model:
    """A learner's network, and the task that it was built for."""

    task: Task
    learner: Learner[Any]
    network: nn.Module = attrs.field(repr=False)
    device: torch.device
    training: dict[str, Any] = attrs.Factory(dict)
    """The data and seed that it was trained with."""
    files: tuple[Path, ...] = ()
    """The file that it was read from, if any."""

    @classmethod
    def untrained(cls, task: Task, learner: Learner[Any], device: Device, seed: int = 0) -> "Model":
        with torch.random.fork_rng(devices=[]), _limited_weights():
            torch.default_generator.manual_seed(seed)
            network = learner.build(task)
        device = pick_device(device)
        return cls(task, learner, network.to(device).eval(), device)

    @property
    def mechanism(self) -> Mechanism:
        return get_mechanism(self.task.transformation)

    @property
    def roles(self) -> Roles:
        """What the network itself can do."""
        return self.learner.roles(self.network, self.task, self.task.transformation)

    def tools(self, mechanism: Mechanism | None = None) -> Tools:
        """The roles with their gaps filled, for its mechanism or that with other ranges."""
        mechanism = mechanism or self.mechanism
        roles = self.learner.roles(self.network, self.task, mechanism)
        identifier = roles.identifier or pixel_identifier
        renderer = roles.renderer or mechanism.apply
        return Tools(
            mechanism,
            roles.estimator,
            identifier,
            roles.embedding,
            renderer,
            roles.features,
            roles.appearance,
        )

    def search(self, mechanism: Mechanism | None = None) -> SearchEstimator:
        """The pipeline around its estimator. The poses of one that is no search are only scored."""
        tools = self.tools(mechanism)
        if tools.estimator is None:
            raise MechkitError(f"A {self.learner.name!r} model cannot estimate. Use another model.")
        if isinstance(tools.estimator, SearchEstimator):
            return tools.estimator
        return SearchEstimator(tools.mechanism, tools.features, proposer=tools.estimator)

    def describe(self) -> dict[str, Any]:
        """All but the weights, as JSON values."""
        transformation = self.task.transformation
        return {
            "format_version": FORMAT_VERSION,
            "mechanism": transformation.name,
            "ranges": [[p.name, p.low, p.high] for p in transformation.space],
            "size": self.task.size,
            "channels": self.task.channels,
            "learner": self.learner.name,
            "settings": attrs.asdict(self.learner),
            "training": self.training,
        }

    def save(self, path: PathLike) -> None:
        """Write the model atomically."""
        write_tensors(path, self.network.state_dict(), self.describe())


def _checksum(tensors: dict[str, Tensor], header: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def write_tensors(path: PathLike, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    # One metadata key, because safetensors orders several at random.
    metadata = {"mechkit": json.dumps({**header, "sha256": _checksum(tensors, header)})}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def read_tensors(
    path: PathLike, kind: str = "model", command: str = "train"
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    remedy = f"Copy it again, or make a new one with `mechkit {command}`."
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["mechkit"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except KeyError:
        raise MechkitError(
            f"{path} is not a mechkit {kind}. Make one with `mechkit {command}`."
        ) from None
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise MechkitError(
            f"{path} is cut short or not a mechkit {kind} ({error}). {remedy}"
        ) from None
    if header.get("format_version", 0) > FORMAT_VERSION:
        raise MechkitError(f"{path} was written by a newer mechkit. Upgrade mechkit-vision.")
    if header.pop("sha256", None) != _checksum(tensors, header):
        raise MechkitError(f"{path} is damaged: its checksum does not match. {remedy}")
    return tensors, header


def configured(learner: str | Learner[Any], settings: dict[str, Any]) -> Learner[Any]:
    """A learner with some settings changed."""
    found: Learner[Any] = (
        registry().find("learner", learner) if isinstance(learner, str) else learner
    )
    known = attrs.fields_dict(type(found))
    if unknown := sorted(set(settings) - set(known)):
        raise MechkitError(
            f"The learner {found.name!r} has no setting {unknown[0]!r}. It has: {', '.join(known)}."
        )
    if isinstance(batch := settings.get("batch"), int) and batch > MAX_BATCH:
        raise MechkitError(f"A batch of {batch:,} is over the limit of {MAX_BATCH:,}. Lower it.")
    try:
        return attrs.evolve(found, **settings)
    except (TypeError, ValueError) as error:
        raise MechkitError(f"Bad setting for {found.name!r}: {error.args[0]}") from None


def model_from(
    tensors: dict[str, Tensor], header: dict[str, Any], path: Path, device: Device
) -> Model:
    """The model that these weights and this description, from the file `path`, stand for."""
    if "index_version" in header:
        raise MechkitError(f"{path} is an index, not a model. Give it as the references.")
    for key, allowed in (("size", SIZES), ("channels", range(1, MAX_CHANNELS + 1))):
        if not isinstance(header.get(key), int) or header[key] not in allowed:
            raise MechkitError(
                f"{path} has the {key} {header.get(key)}, outside the limit of {allowed[0]} to "
                f"{allowed[-1]}. Make a new model with `mechkit train`."
            )
    try:
        transformation = get_transformation(header["mechanism"])
        name = header["learner"]
        learner = Pixels() if name == Pixels.name else registry().find("learner", name)
    except MechkitError as error:
        raise MechkitError(f"{path} needs a plugin that is not loaded. {error}") from None
    learner = configured(learner, header["settings"])
    changed = f"{path} no longer fits the installed plugin. Train it again with `mechkit train`."
    ranges: Ranges = {name: (low, high) for name, low, high in header["ranges"]}
    if tuple(ranges) != transformation.space.names:
        raise MechkitError(f"The parameters of {transformation.name!r} have changed. {changed}")
    task = Task(transformation.with_ranges(ranges), header["size"], header["channels"])
    model = Model.untrained(task, learner, device)
    try:
        model.network.load_state_dict(tensors)
    except RuntimeError:
        raise MechkitError(f"The network of {learner.name!r} has changed. {changed}") from None
    return attrs.evolve(model, training=header["training"], files=(path,))


@plain_torch()
def load_model(model: Model | PathLike = DEFAULT, device: Device = "auto") -> Model:
    """A model file, a bundled model by name, or `pixels:MECHANISM`. A `Model` is passed through."""
    if isinstance(model, Model):
        return model
    kind, _, name = str(model).partition(":")
    if kind == Pixels.name and name:
        return Model.untrained(Task(get_mechanism(name), DECLARED_SIDE, 3), Pixels(), device)
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.safetensors"))}
    path = Path(model) if Path(model).is_file() else bundled.get(str(model))
    if path is None:
        raise MechkitError(
            f"There is no model file {model}. Make one with `mechkit train`, or use one of: "
            f"{', '.join([*bundled, 'pixels:MECHANISM'])}."
        )
    return model_from(*read_tensors(path), path, device)
