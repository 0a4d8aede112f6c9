"""Recognise transformed images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mechkit.errors import MechkitError
from mechkit.interfaces import Embedding, Verifier
from mechkit.learning.model import Model, load_model
from mechkit.mechanisms.parameters import Ranges
from mechkit.ranks import ranks
from mechkit.recognition.classifier import as_classifier
from mechkit.recognition.engine import Policy
from mechkit.recognition.robust import Robust
from mechkit.recognition.stream import answers, robust_answers
from mechkit.reports.page import write_report
from mechkit.results import Classification
from mechkit.runtime import Device, PathLike, check_outputs, plain_torch
from mechkit.workflows.inputs import Images, open_images
from mechkit.workflows.recognizer import DEFAULT_MODEL, Recognizer, opened_with_files
from mechkit.workflows.rows import collect, for_each_size


@plain_torch()
@torch.no_grad()
def classify(
    queries: Images,
    references: Images | None = None,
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
    ranges: Ranges | None = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = False,
    on_result: Callable[[Classification], object] | None = None,
) -> list[Classification]:
    """Label each query, from labelled references or their index, a classifier, or both.

    Most options are those of `Recognizer`. `report` is an HTML page of the evidence.
    """
    queries = open_images(queries, "queries")
    model, identifier = (None if m is None else load_model(m, device) for m in (model, identifier))
    references, files = (None, []) if references is None else opened_with_files(references)
    files += [file for part in (queries, model, identifier) if part for file in part.files]
    check_outputs([csv, report], files)
    share, attempts = ranks().share(len(queries)), None
    if references is not None:
        recognizer = Recognizer(
            references,
            model,
            embedding=embedding,
            per_class=per_class,
            classifier=classifier,
            verifier=verifier,
            identifier=identifier,
            top_k=top_k,
            threshold=threshold,
            recheck=recheck,
            explain=report is not None,
            ranges=ranges,
            seed=seed,
            device=device,
        )
        model, attempts = recognizer.model, recognizer.attempts
        rows = answers(queries, attempts, share)
    else:
        Policy(top_k, threshold).check(classifier is not None)
        if classifier is None:
            raise MechkitError(
                "There is nothing to classify with. Add --references or --classifier."
            )
        if embedding is not None:
            raise MechkitError("--embedding compares queries with references. Add --references.")
        model = model or load_model(DEFAULT_MODEL, device)
        alone = as_classifier(classifier, model.device)
        robust = for_each_size(model.mechanism, ranges, lambda ranged: Robust(alone, ranged))
        rows = robust_answers(queries, robust, model.device, share)

    results = collect(rows, len(queries), model.mechanism.space.names, csv, progress, on_result)
    if report is not None and ranks().leads:
        write_report(results, queries, attempts, report)
    return results
