"""From what the engine or a lone classifier found to one answer for each query."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mechkit.batching import on_host
from mechkit.data.batches import map_groups
from mechkit.imaging import Shape
from mechkit.mechanisms.compose import geometry_of
from mechkit.recognition.engine import FINALISTS, Engine, Verdicts
from mechkit.results import Classification, Match, Matrix

_SURE = 0.75
_LEAST_SCORE = 0.45  # calibration takes half of all queries for strangers
_DOUBTS = (
    "It fits the nearest class worse than that class's members do.",
    "A part of it, or of the nearest reference, has no counterpart.",
    "It is too little like any one class.",
)


def _rival(matches: Sequence[Match]) -> str:
    return (
        f"It may also be {matches[1].label!r}." if matches[1:] else "It may be of no known class."
    )


def _trust(confidence: float, doubts: Sequence[float], matches: Sequence[Match]) -> dict[str, Any]:
    """The score, status and reason of an answer."""
    known = math.prod(1 - doubt for doubt in doubts)
    status, reason = "ok", None
    if known < 0.5:
        status, reason = "no_match", _DOUBTS[doubts.index(max(doubts))]
    elif confidence < _SURE or confidence * known < _LEAST_SCORE:
        status, reason = "ambiguous", _rival(matches)
    return {"score": confidence * known, "status": status, "reason": reason}


def verified_answers(
    verdicts: Verdicts, engine: Engine, names: Sequence[str]
) -> list[Classification]:
    """Answers whose parameters and matrices are in the pixels of the original images."""
    library, framer, classes = engine.library, engine.framer, engine.library.classes
    reference, params, similarity = verdicts.evidence
    space, geometry = framer.mechanism.space, geometry_of(framer.mechanism)
    queries = torch.stack([reading.matrix for reading in verdicts.readings])
    whole = framer.unframed(
        params.flatten(0, 1),
        engine.matrices[reference.flatten()],
        queries.repeat_interleave(reference.shape[1], 0),
    )
    ranked = verdicts.classes, verdicts.probabilities, reference, space.wrap(whole).view_as(params)
    *columns, confidences, all_doubts, by_classifier = on_host(
        *ranked, similarity, verdicts.confidence, verdicts.doubts, verdicts.by_classifier
    )
    reference, whole = columns[2], columns[3].double()

    def matrices(frames: tuple[Shape, Shape], rows: list[int]) -> Iterable[Matrix | None]:
        return (
            geometry.pixel_matrix(whole[rows, 0], *frames).numpy()
            if geometry
            else [None] * len(rows)
        )

    parameters = space.names

    def match(k: int, probability: float, n: int, values: list[float], score: float) -> Match:
        if score == 0:  # the class was never verified
            return Match(classes[k], probability)
        named = dict(zip(parameters, values, strict=True))
        return Match(classes[k], probability, library.names[n], named, score)

    sources = (library.frames[n] for n in reference[:, 0].tolist())
    frames = zip(sources, (reading.frame for reading in verdicts.readings), strict=True)
    finalists = (
        tuple(map(match, *row)) for row in zip(*(c.tolist() for c in columns), strict=True)
    )
    return [
        Classification(
            query=name,
            label=matches[0].label,
            decided_by="classifier" if settled else "verifier",
            reference=matches[0].reference,
            params=matches[0].params,
            matrix=matrix if matches[0].params else None,
            matches=matches,
            **_trust(confidence, doubts, matches),
        )
        for name, matches, matrix, confidence, doubts, settled in zip(
            names,
            finalists,
            map_groups(frames, matrices),
            confidences.tolist(),
            all_doubts.tolist(),
            by_classifier.tolist(),
            strict=True,
        )
    ]


def pooled_answers(
    log_probabilities: Tensor, classes: Sequence[str] | None, names: Sequence[str]
) -> list[Classification]:
    """Answers with no evidence. Unnamed classes are called by their output's index."""
    count = log_probabilities.shape[1]
    labels = classes or [str(index) for index in range(count)]
    top = log_probabilities.exp().clamp(max=1).topk(min(FINALISTS, count))

    def answer(name: str, values: list[float], indices: list[int]) -> Classification:
        matches = tuple(Match(labels[k], p) for k, p in zip(indices, values, strict=True))
        trust: dict[str, Any] = _trust(values[0] / sum(values[:2]), [], matches) | {
            "score": values[0]
        }
        return Classification(
            query=name, label=matches[0].label, decided_by="classifier", matches=matches, **trust
        )

    return list(map(answer, names, top.values.tolist(), top.indices.tolist()))
