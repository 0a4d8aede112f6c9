"""A closer look at each query, undone by the poses of its leading classes."""

import functools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.batching import chunk_size
from mechkit.cells import cell_features
from mechkit.data.batches import windows
from mechkit.imaging import Shape, resize
from mechkit.interfaces import Embedding, Evidence, Tools
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import invert, warp
from mechkit.recognition.cues import CLOSE, CUES, NEAR, blemish
from mechkit.recognition.decision import Terms, joined
from mechkit.recognition.framing import MARGIN, Framer, Reading, zooming
from mechkit.recognition.ridge import LocalRidge
from mechkit.recognition.slant import refined, tones, undone

PRETRAINED = "pretrained"
_CHUNK = 16
_LEADERS = 4
_FINALISTS = 3


class Shots(NamedTuple):
    """What is kept of the references' readings."""

    vectors: dict[str, Tensor]
    views: Tensor | None
    """(N, 1, H, W), in half precision."""

    @classmethod
    def of(cls, close_ups: Iterable[Tensor], framer: Framer, tools: Tools) -> "Shots":
        def shoot(close_ups: Tensor) -> Shots:
            still = _still(close_ups)
            vectors = _described(tools, close_ups, still, still).items()
            views = undone(_grey(framer, close_ups), still, framer.close_side)
            return cls({cue: own[:, 0] for cue, own in vectors}, views.half())

        if not framer.close_side:
            deque(close_ups, 0)
            return cls({}, None)
        runs = windows(close_ups, Tensor.numel, torch.device("cpu"))
        vectors, views = zip(*(shoot(torch.stack(run)) for run in runs), strict=True)
        return cls(joined(vectors), torch.cat(views))


def _grey(framer: Framer, images: Tensor) -> Tensor:
    """A foreground is as strong in any colour."""
    return images.amax(1, keepdim=True) if framer.background else images.mean(1, keepdim=True)


def _still(batch: Tensor) -> Tensor:
    return torch.eye(3, device=batch.device).expand(len(batch), 1, 3, 3)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An index of the best of each row."""
    rows = torch.arange(len(scores), device=scores.device)[:, None]
    return rows, scores.topk(min(count, scores.shape[1])).indices


def _described(tools: Tools, close_ups: Tensor, poses: Tensor, rigid: Tensor) -> dict[str, Tensor]:
    """Vectors (B, V, D) of the views by `poses` (B, V, 3, 3), or by these before any slant."""
    close = min(round(close_ups.shape[-1] / MARGIN), CLOSE)
    views = undone(close_ups, poses, NEAR), undone(close_ups, rigid, close)
    cues = {name: cue for name, cue in CUES.items() if tools.appearance or name != "appearance"}
    return {name: cue(tools, _rows(views[cue.is_rigid], len(poses))) for name, cue in cues.items()}


def _rows(views: Tensor, count: int) -> Tensor:
    return views.view(count, -1, *views.shape[1:])


@attrs.frozen
class Reranker:
    framer: Framer
    tools: Tools
    ridge: LocalRidge
    views: Tensor | None
    """The references' own, if they have the resolution for a closer look."""
    embedding: Embedding | None
    wholes: Tensor
    """(N, 3, 3): `to_whole` of the references."""

    def __call__(
        self, readings: Sequence[Reading], evidence: Evidence, allowed: Sequence[Tensor]
    ) -> tuple[list[Terms], Evidence, Tensor]:
        """The cues' terms for each choice (B, N) of references, better evidence, and blemishes.

        The first choice decides which classes get the last two. The others' blemish is 1.
        """
        chunk = chunk_size(_CHUNK, 1, self.wholes.device)
        chunks = (slice(start, start + chunk) for start in range(0, len(readings), chunk))
        found = (
            self._rerank(readings[rows], evidence.select(rows), [mask[rows] for mask in allowed])
            for rows in chunks
        )
        terms, parts, blemishes = zip(*found, strict=True)
        evidence = Evidence(*map(torch.cat, zip(*parts, strict=True)))
        return list(map(joined, zip(*terms, strict=True))), evidence, torch.cat(blemishes)

    def texture_distances(self, reading: Reading) -> Tensor:
        """To each reference (N,), by the cue that needs no pose."""
        views = undone(
            reading.close_up[None], _still(reading.close_up[None]), self.framer.close_side
        )
        vectors = {"texture": CUES["texture"](self.tools, views[:, None])}
        return self.ridge.distances(vectors)["texture"][0, 0]

    def _rerank(
        self, readings: Sequence[Reading], evidence: Evidence, allowed: Sequence[Tensor]
    ) -> tuple[list[Terms], Evidence, Tensor]:
        close_ups = torch.stack([reading.close_up for reading in readings])
        leaders = evidence.select(_top(evidence.score, _LEADERS))
        geometry, grey = geometry_of(self.tools.mechanism), _grey(self.framer, close_ups)
        poses = self._in_units(geometry.matrix(leaders.params)) if geometry else None
        vectors: dict[str, Tensor] = {}
        if poses is not None and self.framer.close_side:
            rigid, poses = poses, self._aligned(grey, leaders.reference, poses)
            both = (torch.cat([_still(own), own], 1) for own in (poses, rigid))
            vectors = _described(self.tools, close_ups, *both)
        if self.embedding:
            vectors[PRETRAINED] = self._pretrained(readings, leaders.reference, poses)
        distances = self.ridge.distances(vectors)
        terms = [self.ridge(distances, mask) for mask in allowed]
        blemishes = torch.ones_like(evidence.score)
        if poses is None or not self.framer.close_side:
            return terms, evidence, blemishes

        # A look-alike's pose may suit a finalist better than the one that it was given.
        rows, classes = finalists = _top(torch.stack(list(terms[0].values())).sum(0), _FINALISTS)
        apart, view = distances["layout"][:, 1:].min(1)
        is_member = allowed[0][:, None] & (self.ridge.classes == classes[..., None])
        references = apart[:, None].where(is_member, torch.inf).argmin(2)
        view = view.gather(1, references)
        poses = poses[rows, view]
        if self.framer.background:
            own = self._views_of(references)
            poses = refined(tones, grey, resize(own, (NEAR, NEAR)), poses, centred=False)
            nothing = torch.zeros_like(grey[0])
            hidden = torch.stack([nothing if r.hidden is None else r.hidden for r in readings])
            views, hidden = undone(torch.cat([grey, hidden], 1), poses, own.shape[-1]).split(1, 1)
            blemishes[finalists] = blemish(views.lerp(own, hidden), own).view_as(classes)
        else:
            poses = self._aligned(grey, references, poses, self.framer.close_side)
        evidence = Evidence(*(column.clone() for column in evidence))
        evidence.reference[finalists] = references
        matrices = self._in_units(poses, inverse=True)
        evidence.params[finalists] = self.framer.explaining(leaders.params[rows, view], matrices)
        return terms, evidence, blemishes

    def _views_of(self, references: Tensor) -> Tensor:
        assert self.views is not None
        return self.views[references.flatten()].float()

    def _in_units(self, matrices: Tensor, inverse: bool = False) -> Tensor:
        """Matrices between the canvases' pixels as poses, or the reverse."""
        half = zooming(matrices.new_full((), (self.framer.size / 2) ** (-1 if inverse else 1)))
        return invert(half) @ matrices @ half

    def _aligned(
        self, close_ups: Tensor, references: Tensor, poses: Tensor, side: int = NEAR
    ) -> Tensor:
        features = functools.partial(cell_features, self.tools.features)
        own = resize(self._views_of(references), (side, side))
        return refined(features, close_ups, own, poses, centred=True)

    def _pretrained(
        self, readings: Sequence[Reading], references: Tensor, poses: Tensor | None
    ) -> Tensor:
        """Vectors (B, V, D) of the queries as they are, and on their best references' frames."""
        assert self.embedding
        wholes = torch.stack([reading.whole for reading in readings if reading.whole is not None])
        views = [wholes]
        if poses is not None:
            side = wholes.shape[-1]
            to_pixels = zooming(wholes.new_full((), side / 2))
            own = to_whole(torch.stack([r.matrix for r in readings]), (r.frame for r in readings))
            back = self.wholes[references[:, 0]] @ invert(own @ self._in_units(poses[:, 0], True))
            views.append(warp(wholes, to_pixels @ back @ invert(to_pixels), (side, side), "border"))
        vectors = self.embedding(torch.stack(views, 1).flatten(0, 1))
        return vectors.view(len(wholes), len(views), -1)


def to_whole(matrices: Tensor, frames: Iterable[Shape]) -> Tensor:
    """From canvases to the whole views of their images, which run from -1 to 1."""
    return zooming(matrices.new_tensor([2 / max(frame) for frame in frames])) @ invert(matrices)
