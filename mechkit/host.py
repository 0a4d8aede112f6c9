"""Load plugins one by one, so that a bad one stops nothing else, and look things up by name."""

import functools
import importlib.metadata
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import pluggy

from mechkit import hooks
from mechkit.errors import MechkitError, unknown_name
from mechkit.interfaces import (
    BackgroundModel,
    DataSource,
    EmbeddingSource,
    EstimatorSource,
    Features,
    Learner,
    Verifier,
)
from mechkit.mechanisms.base import Mechanism, Transformation
from mechkit.mechanisms.compose import compose
from mechkit.runtime import PathLike

log = logging.getLogger("mechkit")

DISTRIBUTION = "mechkit-vision"
_KINDS: dict[str, type] = {
    "mechanism": Transformation,
    "learner": Learner,
    "verifier": Verifier,
    "data source": DataSource,
    "embedding": EmbeddingSource,
    "background": BackgroundModel,
    "feature": Features,
    "estimator": EstimatorSource,
}


@attrs.frozen
class PluginInfo:
    """What a plugin registered, by kind, or the `error` that kept it out."""

    name: str
    origin: str
    provides: dict[str, list[str]] = attrs.Factory(dict)
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.origin})"


class Registry:
    """Everything that a set of plugins provides."""

    def __init__(self) -> None:
        self.plugins: list[PluginInfo] = []
        self._entries: dict[tuple[str, str], tuple[Any, PluginInfo]] = {}

    def load_entry_points(self, entry_points: Iterable[importlib.metadata.EntryPoint]) -> None:
        def origin(entry: importlib.metadata.EntryPoint) -> str:
            return entry.dist.name if entry.dist else entry.value

        # Ours go first, so installing a package never changes what `rotation` means.
        ordered = sorted(entry_points, key=lambda e: (origin(e) != DISTRIBUTION, origin(e), e.name))
        for entry in {entry.value: entry for entry in ordered}.values():
            plugin = self.add(entry.load, entry.name, origin(entry))
            if plugin.error:
                log.warning("Plugin %s was not loaded: %s", plugin, plugin.error)

    def add(self, load: Callable[[], object], name: str, origin: str) -> PluginInfo:
        """Register all that a plugin provides or, if anything is wrong with it, nothing."""
        plugin = PluginInfo(name, origin)
        try:
            found = _collect(load())
            for kind, item in found:
                if (kind, item) in self._entries:
                    owner = self._entries[kind, item][1]
                    raise MechkitError(
                        f"its {kind} {item!r} clashes with that of {owner}. Rename or remove one."
                    )
        except (Exception, SystemExit) as error:
            cause = "" if isinstance(error, MechkitError) else f"{type(error).__name__}: "
            plugin, found = attrs.evolve(plugin, error=f"{cause}{error}"), {}
        for (kind, item), value in found.items():
            self._entries[kind, item] = value, plugin
            plugin.provides.setdefault(kind, []).append(item)
        self.plugins.append(plugin)
        return plugin

    def names(self, kind: str) -> list[str]:
        return [name for entry_kind, name in self._entries if entry_kind == kind]

    def every(self, kind: str) -> list[Any]:
        return [self.find(kind, name) for name in self.names(kind)]

    def find(self, kind: str, name: str) -> Any:
        if (kind, name) in self._entries:
            return self._entries[kind, name][0]
        failures = [f"Plugin {p} failed to load: {p.error}" for p in self.plugins if p.error]
        remedy = "For another, install its plugin or pass --plugin FILE.py."
        raise unknown_name(kind, name, self.names(kind), " ".join([remedy, *failures]))


def _collect(plugin: object) -> dict[tuple[str, str], Any]:
    """The objects that a plugin provides, by kind and name. It may be one such object itself."""
    plugin = plugin() if isinstance(plugin, type) else plugin
    manager = pluggy.PluginManager("mechkit")
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    manager.check_pending()
    found = {}
    for kind, base in _KINDS.items():
        hook = f"mechkit_{kind.replace(' ', '_')}s"
        offers = [[plugin]] if isinstance(plugin, base) else getattr(manager.hook, hook)()
        for offer in offers:
            for item in offer if isinstance(offer, Iterable) else [offer]:
                item = item() if isinstance(item, type) else item
                if not isinstance(item, base):
                    raise MechkitError(f"{hook} must return {base.__name__} objects, not {item!r}.")
                found[kind, _checked_name(item)] = item
    if not found:
        raise MechkitError("it provides nothing. Mark its hooks with @mechkit.hookimpl.")
    return found


def _checked_name(item: Any) -> str:
    name = getattr(item, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise MechkitError(f"{type(item).__name__} needs a `name` of letters, digits, - and _.")
    if isinstance(item, Transformation) and not item.space.names:
        raise MechkitError(f"{name!r} needs at least one entry in `parameters`.")
    return name


@functools.cache
def registry() -> Registry:
    """The installed plugins, loaded on first use. `MECHKIT_PLUGINS` limits third-party ones."""
    entries = list(importlib.metadata.entry_points(group="mechkit"))
    if (allowed := os.environ.get("MECHKIT_PLUGINS")) is not None:
        names = allowed.split(",")
        entries = [
            e for e in entries if e.name in names or (e.dist and e.dist.name == DISTRIBUTION)
        ]
    installed = Registry()
    installed.load_entry_points(entries)
    return installed


def plugins() -> list[PluginInfo]:
    """Every plugin that was found: what it provides, or why it failed."""
    return list(registry().plugins)


def register(plugin: object) -> None:
    """Add a plugin to this process: a `.py` file, a module with hooks, or one mechanism."""
    if isinstance(plugin, str | os.PathLike):
        name, origin = Path(plugin).stem, str(Path(plugin).resolve())
        if any(known.origin == origin and not known.error for known in plugins()):
            return
        info = registry().add(functools.partial(import_file, plugin), name, origin)
    else:
        info = registry().add(lambda: plugin, getattr(plugin, "__name__", repr(plugin)), "Python")
    if info.error:
        raise MechkitError(f"Plugin {info} was not loaded: {info.error}")


def import_file(path: PathLike) -> object:
    spec = importlib.util.spec_from_file_location(f"_mechkit_file_{Path(path).stem}", path)
    if spec is None or spec.loader is None:
        raise MechkitError(f"{path} is not a .py file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_transformation(name: str | Transformation) -> Transformation:
    if isinstance(name, Transformation):
        return name
    parts = [registry().find("mechanism", part.strip()) for part in name.split("+")]
    return parts[0] if len(parts) == 1 else compose(*map(get_mechanism, parts))


def get_mechanism(name: str | Transformation) -> Mechanism:
    """The mechanism with this name. `a+b` applies a, then b."""
    found = get_transformation(name)
    if not isinstance(found, Mechanism):
        raise MechkitError(
            f"{found.name!r} is not a function of the image alone, so it can be trained on but "
            "not composed or searched. Use `mechkit apply --model` to generate with it."
        )
    return found
