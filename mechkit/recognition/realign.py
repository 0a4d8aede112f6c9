"""Align a query with a few references in full: fine texture and print defeat a coarse grid."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.attempts import Attempt
from mechkit.alignment.grid import Grid
from mechkit.alignment.matching import SIDE
from mechkit.alignment.pipeline import SearchEstimator
from mechkit.alignment.proposers import Matching
from mechkit.cells import CELL, cell_features, edge_strength
from mechkit.imaging import TINY, Shape, shape_of
from mechkit.interfaces import Evidence
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.matrix import invert, stretch, warp_reduced
from mechkit.recognition.decision import Terms
from mechkit.recognition.framing import Reading, zooming
from mechkit.recognition.library import Library
from mechkit.recognition.reranker import Reranker
from mechkit.recognition.ridge import LocalRidge

DETAIL = "detail"
_TURNS = 0, 30, 60
# Most of these pairs are unrelated, and every further attempt would be spent on them.
_ATTEMPTS = [
    Attempt(Matching((0,), _TURNS)),
    Attempt(Matching((-1, 1), _TURNS)),
    Attempt(Matching((-1, 0, 1), side=2 * SIDE, quarters=(0,))),
    Attempt(Matching((-1, 0), side=2 * SIDE, quarters=(1, 2, 3))),
]
_POSSIBLE, _LIKELY = 0.02, 0.5
_ALIGNED, _COMPARED = 3, 16
_SIDES = 192, 384
_REGIONS = 6  # a side


def with_slant(mechanism: Mechanism, homography: Mechanism) -> Mechanism:
    """The homography, at the mechanism's ranges but for its distortions, if it has them all."""
    own = {p.name: (p.low, p.high) for p in mechanism.space}
    if not own.keys() <= set(homography.space.names):
        return mechanism
    loose = Grid.of(homography).distorting
    fixed = {p.name: (p.identity, p.identity) for p in homography.space if p.name not in loose}
    return homography.with_ranges(fixed | own)


@attrs.frozen
class Realigner:
    """Takes a re-ranker's place. Its one term compares whole frames, at the references' size."""

    library: Library
    matrices: Tensor
    """From each reference's own pixels to its canvas."""
    reranker: Reranker
    mechanism: Mechanism
    """What is fitted, which may be more than the re-ranker's."""

    def __call__(
        self, readings: Sequence[Reading], evidence: Evidence, allowed: Sequence[Tensor]
    ) -> tuple[list[Terms], Evidence, Tensor]:
        evidence = Evidence(*(column.clone() for column in evidence))
        term, blemishes = torch.zeros_like(evidence.score), torch.ones_like(evidence.score)
        for row, reading in enumerate(readings):
            reference, params, score = evidence.select(slice(row, row + 1))
            classes = self._shortlist(reading, reference[0], score[0])
            shortlist = reference[0, classes].tolist()
            if pose := self._align(reading, shortlist[:_ALIGNED]):
                term[row, classes], blemishes[row, classes] = self._compare(
                    reading, pose[0], shortlist
                )
                params[0, classes] = self._params(params[0, :1], *pose)
        return [{DETAIL: term}], evidence, blemishes

    def _shortlist(self, reading: Reading, references: Tensor, score: Tensor) -> Tensor:
        """The verifier's best class, then those that it or their texture ranks highest."""
        apart = self.reranker.texture_distances(reading)[references].where(score > 0, torch.inf)
        ranks = torch.minimum((-score).argsort().argsort() * 2, apart.argsort().argsort() * 2 + 1)
        return ranks.argsort()[: min(_COMPARED, int((score > 0).sum()))]

    def _align(self, reading: Reading, references: list[int]) -> tuple[Tensor, Tensor] | None:
        """The matrix between canvases and the params of the reference that aligns best, if any."""
        estimator = SearchEstimator(self.mechanism, self.reranker.tools.features)
        geometry, target = geometry_of(self.mechanism), reading.content[None]
        assert geometry
        enter = reading.matrix @ stretch(shape_of(target), reading.frame, target)
        pose, best = None, _POSSIBLE
        for n in references:
            source = self.library.read(n)[None].to(target.device)
            leave = self.matrices[n] @ stretch(shape_of(source), self.library.frames[n], target)
            problem = estimator.problem(source, target)
            found = estimator.solve(problem, _ATTEMPTS if problem.is_large else None)
            if (belief := float(found.log_score.exp())) > best:
                params, best = found.params[0, 0], belief
                pose = enter @ geometry.matrix(params) @ invert(leave), params
            if best > _LIKELY:  # its look-alikes share that pose
                break
        return pose

    def _compare(
        self, reading: Reading, matrix: Tensor, references: list[int]
    ) -> tuple[Tensor, Tensor]:
        """For each reference: a score, from the features in which they differ, and a blemish."""
        side = _SIDES[self.library.mean_side > sum(_SIDES) / 2]
        zoom = zooming(matrix.new_full((1,), side / self.reranker.framer.size))

        def draw(image: Tensor, frame: Shape, onto_canvas: Tensor) -> Tensor:
            """Grey, and where it has any pixels: (1, 2, side, side)."""
            grey = image.mean(0, keepdim=True)
            both = torch.cat([grey, torch.ones_like(grey)])[None]
            return warp_reduced(both, frame, zoom @ onto_canvas, (side, side))

        images = (self.library.read(n).to(matrix.device) for n in references)
        frames = (self.library.frames[n] for n in references)
        query = draw(reading.content, reading.frame, invert(matrix) @ reading.matrix)
        drawn = torch.cat([query, *map(draw, images, frames, self.matrices[references])])
        # Features see far, so all must end in the same place.
        shared = (drawn[:1, 1:] * drawn[1:, 1:].amax(0) > 0.99) & (drawn[:, 1:] > 0.99)
        mean = (drawn[:, :1] * shared).sum((2, 3), True) / shared.sum((2, 3), True).clamp(min=1)
        views = drawn[:, :1].where(shared, mean)
        maps = cell_features(self.reranker.tools.features, views)
        edges = edge_strength(views[1:]) * (functional.avg_pool2d(shared[1:].float(), CELL) == 1)
        return _scores(maps[1:], maps[:1]), _missing(maps[1:], maps[:1], edges)

    def _params(self, start: Tensor, matrix: Tensor, found: Tensor) -> Tensor:
        """The pose (1, P) in the re-ranker's mechanism. Lengths follow from the matrix."""
        start = start.clone()
        for column, parameter in enumerate(self.reranker.tools.mechanism.space):
            if parameter.unit not in ("pixels", "1/pixels", "zoom"):
                start[:, column] = found[self.mechanism.space.index(parameter.name)]
        return self.reranker.framer.explaining(start, matrix[None])


def _scores(known: Tensor, asked: Tensor) -> Tensor:
    known, asked = (functional.avg_pool2d(maps, 3).flatten(1) for maps in (known, asked))
    spread = known.std(0, correction=0)
    known, asked = (
        functional.normalize(x * (spread + 0.1 * spread.mean())) for x in (known, asked)
    )
    ridge = LocalRidge({DETAIL: known}, torch.arange(len(known), device=known.device), len(known))
    everyone = torch.ones_like(ridge.classes, dtype=torch.bool)[None]
    return ridge(ridge.distances({DETAIL: asked[None]}), everyone)[DETAIL][0]


def _missing(known: Tensor, asked: Tensor, weights: Tensor) -> Tensor:
    """How much worse (M,) the worst region of each reference's edges is matched than is usual.

    A shared background aligns as well as a true match does, but leaves its middle unexplained.
    """
    errors = (1 - (known * asked).sum(1, keepdim=True)) * weights
    width = errors.shape[-1] // _REGIONS
    error, weight = (
        functional.avg_pool2d(x, width, width // 4).flatten(1) for x in (errors, weights)
    )
    usual = (
        (error / weight)
        .where(weight > weight.amax(1, True) / 4, torch.nan)
        .nanquantile(0.25, 1, True)
    )
    return (
        (error - usual.nan_to_num() * weight) / (weight + weight.amax(1, True) / 4 + TINY)
    ).amax(1)
