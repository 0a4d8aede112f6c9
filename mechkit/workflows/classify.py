"""Recognise transformed images."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError
from mechkit.host import registry
from mechkit.interfaces import Verifier
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.recognition.classifier import as_classifier
from mechkit.recognition.engine import Engine, Policy
from mechkit.recognition.library import Library
from mechkit.recognition.robust import Robust
from mechkit.recognition.stream import answers
from mechkit.reports.page import write_report
from mechkit.results import Classification
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.rows import collect, for_each_size

log = logging.getLogger("mechkit")


@plain_torch()
@torch.no_grad()
def classify(
    queries: Images,
    references: Images | None = None,
    model: Model | PathLike = "wide",
    *,
    per_class: int = 200,
    classifier: str | Callable[[Tensor], Any] | None = None,
    verifier: str | Verifier | None = None,
    identifier: Model | PathLike | None = None,
    top_k: int | None = None,
    threshold: float | None = None,
    recheck: bool = True,
    ranges: Ranges | None = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Classification], object] | None = None,
) -> list[Classification]:
    """Label each query, from labelled references, an upright-only classifier, or both.

    `seed` draws `per_class` references of each class. `identifier` is a model whose identifier
    replaces that of `model`. `top_k`, `threshold` and `recheck` say how far the classifier is
    believed: see `Policy`. `report` is an HTML page of the evidence, least certain first.
    """
    model, queries = load_model(model, device), open_images(queries, "queries")
    policy = Policy(top_k, threshold, recheck, explain=report is not None)
    proposer = None if classifier is None else as_classifier(classifier, model.device)
    if proposer is None and (top_k is not None or threshold is not None):
        raise MechkitError("--top-k and --threshold act on a classifier. Add --classifier.")
    if references is None and proposer is None:
        raise MechkitError("There is nothing to classify with. Add --references or --classifier.")
    labelled = None if references is None else open_images(references, "references")
    judge = None if identifier is None else load_model(identifier, model.device)
    inputs = [file for part in (queries, labelled, model, judge) if part for file in part.files]
    check_outputs([csv, report], inputs)
    chosen = None if labelled is None else _draw(labelled, per_class, seed)
    if isinstance(verifier, str):
        verifier = registry().find("verifier", verifier)

    def prepare(mechanism: Mechanism) -> Engine | Robust:
        if chosen is None:
            assert proposer is not None
            return Robust(proposer, mechanism)
        library = Library.read(chosen, mechanism, model.task.size, model.device)
        tools = model.tools(library.framer.remaining())
        if judge:
            tools = attrs.evolve(tools, identifier=judge.tools().identifier)
        default = "search" if tools.embedding and not judge else "pairwise"
        return Engine(
            library, tools, verifier or registry().find("verifier", default), proposer, policy
        )

    prepared = for_each_size(model.mechanism, ranges, prepare)

    rows = answers(queries, prepared, model.device)
    results = collect(rows, len(queries), model.mechanism.space.names, csv, progress, on_result)
    if report is not None and ranks().leads:
        write_report(results, queries, prepared, model.device, report)
    return results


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
