"""References that are prepared once, and then label any number of queries."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError, unknown_name
from mechkit.host import registry
from mechkit.interfaces import Embedding, EmbeddingSource, Tools, Verifier
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.recognition.attempts import Attempts, Setup
from mechkit.recognition.classifier import as_classifier
from mechkit.recognition.engine import Policy
from mechkit.recognition.library import Library, Reference, read_references
from mechkit.recognition.stream import answers
from mechkit.results import Classification
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch
from mechkit.workflows.index_file import Index, is_index, read_index, write_index
from mechkit.workflows.inputs import Images, open_images

log = logging.getLogger("mechkit")

DEFAULT_MODEL = "wide"
_CALLABLE = "<callable>"


class Recognizer:
    """Call it on images for a list of `Classification`, from as many threads as you like."""

    @plain_torch()
    @torch.no_grad()
    def __init__(
        self,
        references: Images,
        model: Model | PathLike | None = None,
        *,
        embedding: str | Embedding | None = None,
        per_class: int = 200,
        classifier: str | Callable[[Tensor], Any] | None = None,
        verifier: str | Verifier | None = None,
        identifier: Model | PathLike | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        recheck: bool = True,
        explain: bool = False,
        ranges: Ranges | None = None,
        seed: int = 0,
        device: Device = "auto",
    ) -> None:
        """`references` are labelled images or an index file. `model` is the index's, or `wide`.

        `seed` draws `per_class` images of each class. `identifier` is a model whose identifier
        replaces that of `model`. `top_k`, `threshold`, `recheck` and `explain` say how far the
        classifier is believed: see `Policy`.
        """
        policy = Policy(top_k, threshold, recheck, explain)
        policy.check(classifier is not None)
        self._draw = per_class, seed
        self._lock = threading.Lock()
        given = None if model is None else load_model(model, device)
        saved = None
        if isinstance(references, str | Path) and is_index(references):
            saved = read_index(references, given.device if given else device)
        self.model = given or (saved.model if saved else load_model(DEFAULT_MODEL, device))
        judge = None if identifier is None else load_model(identifier, self.model.device)

        if saved and embedding is None:
            embedding = saved.embedding
        self._embedding_name = embedding if isinstance(embedding, str | None) else _CALLABLE
        self._is_plain = verifier is None and classifier is None and judge is None
        setup = Setup(
            self.model.mechanism,
            {**(saved.ranges if saved and not given else {}), **(ranges or {})},
            self.model.task.size,
            lambda mechanism: _tools(self.model, judge, mechanism, verifier is not None),
            lambda: load_model("planar", "cpu").mechanism,
            self.model.device,
            registry().find("verifier", verifier) if isinstance(verifier, str) else verifier,
            _open_embedding(embedding, self.model.device),
            None if classifier is None else as_classifier(classifier, self.model.device),
            policy,
        )
        if saved is None:
            self._attempts = Attempts(Library(self._read(references, setup.device)), setup, {})
            return
        library, is_same = saved.library, saved.embedding == self._embedding_name
        if not is_same:
            library = Library(reference._replace(vector=None) for reference in library.references)
        is_same = is_same and self._is_plain and not given and setup.ranges == saved.ranges
        self._attempts = Attempts(library, setup, saved.calibrations if is_same else {})

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """From a file that `save` wrote. `options` are the constructor's."""
        if not is_index(path):
            problem = "is not a mechkit index" if Path(path).exists() else "does not exist"
            raise MechkitError(f"{path} {problem}. Make one with `mechkit index`.")
        return cls(Path(path), **options)

    @property
    def classes(self) -> list[str]:
        return list(self._attempts.library.classes)

    @property
    def attempts(self) -> Attempts:
        """What is prepared now. `add` and `remove` replace it, and never change it."""
        return self._attempts

    def __len__(self) -> int:
        """How many references it holds."""
        return len(self._attempts.library)

    @plain_torch()
    def __call__(self, queries: Images) -> list[Classification]:
        # Inference mode is faster, but a user's network might keep tensors that it cannot train on.
        with torch.inference_mode(self._is_plain and not self._embedding_name), torch.no_grad():
            return list(answers(open_images(queries, "queries"), self._attempts))

    @plain_torch()
    @torch.no_grad()
    def add(self, references: Images, label: str | None = None) -> None:
        """Add labelled images, or images that all have this `label`, to new or known classes."""
        with self._lock:
            images = open_images(references, label or "references")
            labelled = images if label is None else {label: images}
            new = self._read(labelled, self._attempts.setup.device)
            self._replace([*self._attempts.library.references, *new])

    @plain_torch()
    @torch.no_grad()
    def remove(self, *labels: str) -> None:
        """Forget these classes."""
        with self._lock:
            gone, library = set(map(str, labels)), self._attempts.library
            if unknown := gone - set(library.classes):
                raise unknown_name("class", min(unknown), library.classes)
            if len(gone) == len(library.classes):
                raise MechkitError("That would remove every class. Add another one first.")
            self._replace([own for own in library.references if own.label not in gone])

    @plain_torch()
    @torch.no_grad()
    def save(self, path: PathLike) -> None:
        """Write an index atomically. It leaves out a classifier, a verifier and an identifier."""
        attempts = self._attempts
        calibrations = attempts.calibrations() if self._is_plain else {}
        settings = self.model, attempts.setup.ranges, self._embedding_name
        write_index(Index(attempts.library, *settings, calibrations), path)

    def _read(self, references: Images, device: torch.device) -> list[Reference]:
        return read_references(_draw(open_images(references, "references"), *self._draw), device)

    def _replace(self, references: list[Reference]) -> None:
        self._attempts = Attempts(Library(references), self._attempts.setup, {})


def index(
    references: Images,
    out: PathLike,
    model: Model | PathLike | None = None,
    *,
    embedding: str | Embedding | None = None,
    per_class: int = 200,
    ranges: Ranges | None = None,
    seed: int = 0,
    device: Device = "auto",
) -> Recognizer:
    """Prepare labelled references, and save them as a file that `classify` takes in their place."""
    references, files = opened_with_files(references)
    loaded = None if model is None else load_model(model, device)
    check_outputs([out], [*files, *(loaded.files if loaded else ())])
    recognizer = Recognizer(
        references,
        loaded,
        embedding=embedding,
        per_class=per_class,
        ranges=ranges,
        seed=seed,
        device=device,
    )
    if ranks().leads:
        recognizer.save(out)
    return recognizer


def opened_with_files(references: Images) -> tuple[Images, list[Path]]:
    """References as far as they open without any work, and the files behind them."""
    if isinstance(references, str | Path) and is_index(references):
        return references, [Path(references)]
    images = open_images(references, "references")
    return images, list(images.files)


def _tools(model: Model, judge: Model | None, mechanism: Mechanism, keeps_embedding: bool) -> Tools:
    tools = model.tools(mechanism)
    if judge is None:
        return tools
    # Without an embedding, the default verifier is one that asks the identifier.
    embedding = tools.embedding if keeps_embedding else None
    return attrs.evolve(tools, identifier=judge.tools().identifier, embedding=embedding)


def _open_embedding(name: str | Embedding | None, device: torch.device) -> Embedding | None:
    if not isinstance(name, str):
        return name
    if name == _CALLABLE:
        raise MechkitError("This index was made with a callable. Pass it again, as `embedding`.")
    sources: list[EmbeddingSource] = registry().every("embedding")
    prefix, _, rest = name.partition(":")
    for source in sources:
        if source.name == prefix:
            return source.open(rest, device)
    for source in sources:
        if source.takes_any:
            return source.open(name, device)
    raise unknown_name("embedding", prefix, registry().names("embedding"))


def _draw(images: ImageSet, per_class: int, seed: int) -> ImageSet:
    """At most `per_class` random images of each class."""
    if per_class < 1:
        raise MechkitError(f"Cannot use {per_class} references a class. Give 1 or more.")
    members: dict[str | None, list[int]] = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(images)).tolist():
        members[images.labels[index]].append(index)
    unlabelled = members.pop(None, [])
    if not members:
        raise MechkitError(
            f"The references in {images.name} have no labels. Use a folder with a file or a "
            "subfolder for each class, an .npz with `labels`, or ArrayImages(images, labels)."
        )
    for index in unlabelled:
        log.warning("%s is in no class's subfolder, so it is left out.", images.names[index])
    return images.select(sorted(index for own in members.values() for index in own[:per_class]))
