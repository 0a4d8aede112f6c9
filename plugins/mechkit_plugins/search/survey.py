"""Which poses of a query to embed: the likeliest first, and none once a class clearly leads."""

from collections.abc import Callable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import Grid, Mechanism, misfit, resize, shape_of, standardised
from mechkit.extend import chosen, chunk_size
from mechkit_plugins.search.spans import Spans

MOST_VIEWS = 160
_SHORTLIST = 48  # of more poses than that
_SIDE = 10
_RANK = 12
_SAMPLES = 4096
_THUMBNAILS_AT_ONCE = 2**12
_CLEAR_LEAD = 0.45  # in misfit
_HOPELESS = 0.03  # how far a class's thumbnail may be behind the best, and still be a rival


class Sighting(NamedTuple):
    """For each query and class (B, K): its best pose, and the coordinates and score there."""

    pose: Tensor
    coordinates: Tensor
    score: Tensor

    @classmethod
    def best(cls, poses: Tensor, coordinates: Tensor) -> "Sighting":
        """Of the `poses` (B, A) with `coordinates` (B, A, K, rank)."""
        score, place = coordinates.square().sum(3).max(1)
        own = coordinates.take_along_dim(place[:, None, :, None], 1)[:, 0]
        return cls(poses.gather(1, place), own, score)


def _thumbnails(images: Tensor) -> Tensor:
    return resize(images, (_SIDE, _SIDE))


def _undone(mechanism: Mechanism, thumbnails: Tensor, params: Tensor, side: int) -> Tensor:
    """Features of thumbnails, undone by params that are meant for images of this side."""
    undone = mechanism.unapply(thumbnails, mechanism.space.rescale(params, _SIDE / side))
    return standardised(undone.flatten(1))


@attrs.frozen
class Survey:
    mechanism: Mechanism
    poses: Tensor
    """(A, P)"""
    spans: Spans
    """Of the references' thumbnails."""

    @classmethod
    def of(
        cls, mechanism: Mechanism, poses: Tensor, references: Tensor, members: list[Tensor]
    ) -> "Survey":
        """References are shown as a query would be: from a pose that is off the grid."""
        count = min(max(_SAMPLES // len(members), _RANK), 16 * _RANK)
        drawn = torch.arange(count, device=poses.device)
        images = references[torch.cat([rows[drawn % len(rows)] for rows in members])]
        grid = Grid.of(mechanism).fitted(shape_of(images), shape_of(images))
        generator = torch.Generator().manual_seed(0)
        nearest = poses[torch.randint(len(poses), (len(images),), generator=generator)]
        miss = torch.rand(nearest.shape, generator=generator).to(poses) - 0.5
        unit = grid.space.to_unit(nearest) + miss * grid.step_sizes(poses.device)
        posed = mechanism.apply(images, grid.space.from_unit(unit.clamp(0, 1)))
        features = _undone(mechanism, _thumbnails(posed), nearest, images.shape[-1])
        rows = torch.arange(len(images), device=poses.device).split(count)
        return cls(mechanism, poses, Spans.of(features[None], rows, _RANK))

    def __call__(
        self, queries: Tensor, hypotheses: Tensor, project: Callable[[Tensor, Tensor], Tensor]
    ) -> Sighting:
        """`project(queries, params)` gives the coordinates (M, K, rank) of undone queries."""
        count = len(self.poses) if len(self.poses) <= MOST_VIEWS else _SHORTLIST
        promise = self._promise(queries) * hypotheses[:, None]
        best, order = promise.amax(2).topk(count)
        is_promising = promise.take_along_dim(order[..., None], 1) > best[:, :1, None] - _HOPELESS

        def look(rows: Tensor, start: int, stop: int) -> Sighting:
            poses = order[rows, start:stop]
            repeated = queries[rows.repeat_interleave(poses.shape[1])]
            coordinates = project(repeated, self.poses[poses.flatten()])
            return Sighting.best(poses, coordinates.unflatten(0, poses.shape))

        rows, seen = torch.arange(len(queries), device=queries.device), 1
        found = look(rows, 0, seen)
        while seen < count:
            top = functional.pad(found.score[rows] * hypotheses[rows], (0, 1)).clamp(max=1).topk(2)
            first, second = misfit(top.values).unbind(1)
            rivals = functional.pad(is_promising[rows, seen:].any(1), (0, 1))
            has_rival = rivals.scatter(1, top.indices[:, :1], False).any(1)
            if not len(rows := rows[(second - first < _CLEAR_LEAD) | has_rival]):
                break
            new = look(rows, seen, 2 * seen)
            seen *= 2
            wins = new.score > found.score[rows]
            for whole, part in zip(found, new, strict=True):
                whole[rows] = chosen(wins, part, whole[rows])
        return found

    def _promise(self, queries: Tensor) -> Tensor:
        """How like each class (B, A, K) each query's thumbnail is, undone by each pose."""
        poses, side = self.poses, queries.shape[-1]

        def measure(thumbnails: Tensor) -> Tensor:
            repeated = thumbnails.repeat_interleave(len(poses), 0)
            features = _undone(self.mechanism, repeated, poses.repeat(len(thumbnails), 1), side)
            likeness = self.spans.project(features).square().sum(3)
            return likeness.view(len(thumbnails), len(poses), -1)

        piece = chunk_size(_THUMBNAILS_AT_ONCE, len(poses), queries.device)
        return torch.cat(list(map(measure, _thumbnails(queries).split(piece))))
