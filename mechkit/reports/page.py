"""One self-contained HTML page that shows the evidence for each answer."""

import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from mechkit.data.sets import ImageSet
from mechkit.imaging import on_own_background, shape_of, smooth
from mechkit.mechanisms.matrix import warp_reduced
from mechkit.recognition.answers import verified_answers
from mechkit.recognition.attempts import Attempts
from mechkit.recognition.framing import Reading, zooming
from mechkit.recognition.library import Library
from mechkit.reports.templates import fill
from mechkit.reports.thumbnails import data_url
from mechkit.results import Classification
from mechkit.runtime import PathLike, replacing

_MOST_CARDS = 300
_SIDE = 128
_thumbnail = functools.partial(data_url, side=_SIDE)


def _enlarged(reading: Reading, zoom: int) -> Tensor:
    """The reading's canvas (1, C, H, W), drawn from the original at a finer pitch."""
    side = zoom * reading.canvas.shape[-1]
    matrix = zooming(reading.matrix.new_full((1,), zoom)) @ reading.matrix
    return warp_reduced(reading.content[None], reading.frame, matrix, (side, side), "border")


def _difference(query: Tensor, rebuilt: Tensor) -> Tensor:
    """Grey where the two agree, orange where the query has more, and blue where it has less."""
    first, second = (image.mean(0) / image.max().clamp(min=1e-4) for image in (query, rebuilt))
    return 1 - 0.8 * torch.stack([second, (first + second) / 2, first])


def _edges(image: Tensor) -> Tensor:
    """What a photograph shares with a drawing, or with one in another light: (1, H, W)."""
    edges = torch.hypot(*torch.gradient(smooth(image.mean(0), 1.5)))
    return edges.clamp(max=edges.quantile(0.95))[None]


def _comparison(attempts: Attempts, query: Tensor, result: Classification) -> dict[str, Tensor]:
    """What the verifier compared, in the attempt that gave this result for a query (1, C, H, W)."""
    for name in attempts.names:
        engine = attempts.engine(name, min(shape_of(query)))
        verdicts = engine(engine.framer.read(query))
        [again] = verified_answers(verdicts, engine, [result.query])
        if (
            again.reference == result.reference
            and abs((again.score or 0) - (result.score or 0)) < 0.05
        ):
            break
    framer = engine.framer
    reference, params, _ = (column[0, 0] for column in verdicts.evidence)
    [original] = attempts.library.readings(framer, [int(reference)], query.device)
    zoom = max(1, _SIDE // framer.size)
    seen = _enlarged(verdicts.readings[0], zoom)
    source = _enlarged(original, zoom)
    pose = framer.mechanism.space.rescale(params[None], zoom)
    rebuilt = on_own_background(lambda images: engine.tools.renderer(images, pose), source)
    compared = (_edges(x[0]) if framer.in_clutter else x[0] for x in (seen, rebuilt))
    return {
        "Query, as read": framer.like_references(seen)[0],
        "Reconstruction": framer.like_references(rebuilt)[0],
        "Difference": _difference(*compared),
    }


def write_report(
    results: Sequence[Classification],
    queries: ImageSet,
    attempts: Attempts | None,
    path: PathLike,
) -> None:
    """`attempts` gave the results, unless a classifier did so alone."""

    @functools.cache
    def thumbnail(library: Library, reference: str, label: str) -> str:
        rows = zip(library.names, library.labels, strict=True)
        return _thumbnail(library.read(list(rows).index((reference, label))))

    def card(index: int) -> tuple[Classification, dict[str, str], dict[str, str]]:
        result = results[index]
        if result.status == "unreadable":
            return result, {}, {}
        query = queries.read(index)[None]
        pictures = {"Query": _thumbnail(query[0])}
        if result.reference is None or attempts is None:
            return result, pictures, {}
        thumbnails = {
            m.reference: thumbnail(attempts.library, m.reference, m.label)
            for m in result.matches
            if m.reference
        }
        pictures["Best reference"] = thumbnails[result.reference]
        compared = _comparison(attempts, query.to(attempts.setup.device), result)
        pictures |= {name: _thumbnail(image) for name, image in compared.items()}
        return result, pictures, thumbnails

    order = sorted(range(len(results)), key=lambda index: results[index].score or 0)
    page = fill(
        "report.html",
        cards=[card(index) for index in order[:_MOST_CARDS]],
        total=len(results),
        counts=dict(Counter(result.status for result in results).most_common()),
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
