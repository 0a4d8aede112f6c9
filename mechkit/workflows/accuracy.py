"""Classify labelled images under known transformations, with and without the engine."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mechkit.data.sets import ImageSet
from mechkit.errors import MechkitError
from mechkit.imaging import on_own_background
from mechkit.learning.model import Model
from mechkit.mechanisms.parameters import Ranges
from mechkit.workflows.classify import classify


def halves(images: ImageSet) -> tuple[ImageSet, ImageSet | None]:
    """Queries and references, alternating within each class; no references if that cannot be."""
    seen: Counter[str | None] = Counter()
    parts: tuple[list[int], list[int]] = [], []
    for index, label in enumerate(images.labels):
        seen[label] += 1
        parts[seen[label] % 2].append(index)
    if None in seen or not parts[0]:
        return images, None
    return images.select(parts[0]), images.select(parts[1])


def classify_transformed(
    model: Model,
    ranges: Ranges,
    images: ImageSet,
    references: ImageSet | None,
    per_class: int,
    classifier: str | Callable[[Tensor], Any] | None,
    generator: torch.Generator,
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each way to classify, the true params (N, P) and which answers (N,) were right."""
    if None in images.labels:
        raise MechkitError(
            f"{images.name} has no labels to measure accuracy by. Give labelled data."
        )
    size = model.task.size
    mechanism = model.mechanism.with_ranges(ranges, size)
    upright = images.stack(size).to(model.device)
    params = mechanism.sample(len(upright), generator, size)
    queries = on_own_background(lambda batch: mechanism.apply(batch, params), upright)
    still = {p.name: (p.identity, p.identity) for p in mechanism.space}

    def outcome(
        references: ImageSet | None, ranges: Ranges, **options: Any
    ) -> tuple[Tensor, Tensor]:
        found = classify(
            queries,
            references,
            model,
            per_class=per_class,
            classifier=classifier,
            ranges=ranges,
            **options,
        )
        right = [r.label == label for r, label in zip(found, images.labels, strict=True)]
        return params.cpu(), torch.tensor(right)

    without = (
        {"references as they are": outcome(references, still)}
        if classifier is None
        else {"classifier alone": outcome(references, still, threshold=0 if references else None)}
    )
    return {"with the engine": outcome(references, ranges), **without}
