"""From what the engine or a lone classifier found to one answer for each query."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mechkit.data.batches import map_groups
from mechkit.imaging import Shape
from mechkit.mechanisms.compose import geometry_of
from mechkit.recognition.engine import FINALISTS, Verdicts
from mechkit.recognition.library import Library
from mechkit.results import Classification, Match, Matrix, Status

_SURE = 0.75


def _status(probability: float, known: float) -> Status:
    return "no_match" if known < 0.5 else "ambiguous" if probability < _SURE else "ok"


def verified_answers(
    verdicts: Verdicts, library: Library, names: Sequence[str]
) -> list[Classification]:
    """Answers whose parameters and matrices are in the pixels of the original images."""
    reference, params, similarity = verdicts.evidence
    space, geometry = library.framer.mechanism.space, geometry_of(library.framer.mechanism)
    queries = torch.stack([reading.matrix for reading in verdicts.readings])
    whole = library.framer.unframed(
        params.flatten(0, 1),
        library.matrices[reference.flatten()],
        queries.repeat_interleave(reference.shape[1], 0),
    )
    whole = space.wrap(whole).view_as(params).cpu().double()

    def matrices(frames: tuple[Shape, Shape], rows: list[int]) -> Iterable[Matrix | None]:
        return (
            geometry.pixel_matrix(whole[rows, 0], *frames).numpy()
            if geometry
            else [None] * len(rows)
        )

    parameters = space.names

    def match(k: int, probability: float, n: int, values: list[float], score: float) -> Match:
        if score == 0:  # the class was never verified
            return Match(library.classes[k], probability)
        named = dict(zip(parameters, values, strict=True))
        return Match(library.classes[k], probability, library.names[n], named, score)

    sources = (library.frames[n] for n in reference[:, 0].tolist())
    frames = zip(sources, (reading.frame for reading in verdicts.readings), strict=True)
    columns = verdicts.classes, verdicts.probabilities, reference, whole, similarity
    finalists = (
        tuple(map(match, *row)) for row in zip(*(c.tolist() for c in columns), strict=True)
    )
    return [
        Classification(
            query=name,
            label=matches[0].label,
            score=matches[0].probability * known,
            status=_status(matches[0].probability, known),
            decided_by="classifier" if settled else "verifier",
            reference=matches[0].reference,
            params=matches[0].params,
            matrix=matrix if matches[0].params else None,
            matches=matches,
        )
        for name, matches, matrix, known, settled in zip(
            names,
            finalists,
            map_groups(frames, matrices),
            verdicts.known.tolist(),
            verdicts.by_classifier.tolist(),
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
    return [
        Classification(
            query=name,
            label=labels[indices[0]],
            score=values[0],
            status=_status(values[0] / sum(values[:2]), 1.0),
            decided_by="classifier",
            matches=tuple(Match(labels[k], p) for k, p in zip(indices, values, strict=True)),
        )
        for name, values, indices in zip(
            names, top.values.tolist(), top.indices.tolist(), strict=True
        )
    ]
