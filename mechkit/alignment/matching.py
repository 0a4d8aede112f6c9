"""Propose poses for one pair from nearest neighbours among local features.

The features bear a small turn, zoom and stretch. Each hypothesis undoes a larger one on one image.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.pyramid import Pyramid
from mechkit.alignment.ransac import coherent, consensus
from mechkit.batching import chunk_size
from mechkit.cells import CELL, CONTRAST
from mechkit.imaging import TINY, Shape, mean_side, shape_of, smooth
from mechkit.interfaces import LocalFeatures
from mechkit.mechanisms.matrix import invert
from mechkit.mechanisms.points import lattice, sample, within
from mechkit.runtime import fast_type

SIDE = 176
ZOOM_STEP = 1.5
_MOST_ENLARGED = 2.0
_MOST_TILT = 12
_BY_CHANCE = 20  # matches
_VALUES_AT_ONCE = 2**20


class Tilt(NamedTuple):
    """An image is foreshortened by `ratio`, across the `direction` in degrees."""

    ratio: float = 1.0
    direction: float = 0.0


class Hypothesis(NamedTuple):
    """How the target may differ from the source, once both have one mean side."""

    zoom: float = 1.0
    turn: float = 0.0
    """Degrees, under 90. The other quarters come free."""
    tilts: tuple[Tilt, Tilt] = Tilt(), Tilt()
    """Of the source and of the target."""
    side: float = SIDE
    """That mean side."""


class View(NamedTuple):
    """An image's features under a linear map."""

    features: Tensor
    """(D, H, W)"""
    valid: Tensor
    """(H, W)"""
    to_image: Tensor
    """(2, 2): from cells about the view's centre to the image's pixels."""
    cell: float
    """The mean side of a cell, in those pixels."""


class Consensus(NamedTuple):
    """Matches (2, N), of which one affine map explains the `inliers` (N,)."""

    size: float
    source: Tensor
    target: Tensor
    inliers: Tensor
    source_cell: float
    target_cell: float

    def reversed(self) -> "Consensus":
        return Consensus(
            self.size, self.target, self.source, self.inliers, self.target_cell, self.source_cell
        )


def rotation(degrees: float) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[cos, sin], [-sin, cos]])


def own_tilt(image: Pyramid) -> Tilt:
    """The tilt without which one image's edges would run evenly in all directions.

    This is affine shape adaptation, by Tyler's robust estimate of the gradients' scatter.
    """
    grey = smooth(image.at(image.near(1.4 * SIDE / mean_side(image.frame))), 0.7)[0, 0]
    across, down = grey[1:-1, 2:] - grey[1:-1, :-2], grey[2:, 1:-1] - grey[:-2, 1:-1]
    slopes = torch.stack([across[::2, ::2], down[::2, ::2]]).flatten(1)
    energy = slopes.square().sum(0)
    slopes = slopes * (energy.sqrt() > energy.sqrt().mean())
    scatter = even = torch.eye(2, device=grey.device)
    for _ in range(12):
        scatter = slopes / ((invert(scatter) @ slopes * slopes).sum(0) + TINY) @ slopes.T
        scatter = scatter / (scatter.trace() + TINY) + even / _MOST_TILT**2
    xx, xy, _, yy = scatter.flatten().tolist()
    gap = math.hypot(xx - yy, 2 * xy)
    return Tilt(
        math.sqrt((xx + yy + gap) / (xx + yy - gap)), math.degrees(math.atan2(2 * xy, yy - xx)) / 2
    )


def _view(images: Pyramid, features: LocalFeatures, side: float, turn: float, tilt: Tilt) -> View:
    factor, (height, width) = side / mean_side(images.frame), images.frame
    stretch, direction = tilt
    axes = rotation(direction)
    to_view = (
        rotation(turn) @ axes @ torch.tensor([stretch**-0.5, stretch**0.5]).diag() @ axes.T * factor
    )
    across, down = (to_view.abs() @ torch.tensor([width, height]).float() / 8).round().tolist()
    shape: Shape = 8 * max(2, int(down)), 8 * max(2, int(across))
    to_image = torch.linalg.inv(to_view).to(images.images.device)
    level = images.near(1.1 * factor * stretch**0.4)
    # Anisotropic filtering: several taps along the axis that the view shrinks.
    taps = round(stretch**0.8)
    way = (axes[:, :1] * stretch**0.5 / factor).to(to_image.device)
    spread = way * ((torch.arange(taps, device=way.device) + 0.5) / taps - 0.5)
    spots = (to_image @ lattice(shape, shape, to_image))[:, :, None] + spread[..., None]
    pixels = sample(images.at(level), spots.flatten(2), images.frame, "border")
    pixels = pixels.view(1, taps, *shape).mean(1, keepdim=True)
    maps = features(CONTRAST * pixels)[0]
    centres = to_image @ lattice(shape_of(maps), shape, to_image)
    valid = within(centres, images.frame)
    if (mask := images.valid(level)) is not None:
        valid &= sample(mask, centres, images.frame)[:, 0] > 0.5
    return View(maps, valid.view(shape_of(maps)), to_image * CELL, CELL / factor)


def _nearest(queries: View, keys: View, quarters: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Every second cell of the queries (2, H, W), and its nearest key (Q, 2, H, W) after each
    quarter turn, with the margin (Q, H, W) of that over all keys but its neighbours."""
    cells, places = (
        lattice(shape_of(v.valid), shape_of(v.valid), v.features)[0] for v in (queries, keys)
    )
    cells = cells.unflatten(1, queries.valid.shape)[:, ::2, ::2]
    own = (queries.features * queries.valid)[:, ::2, ::2].flatten(1).T.unflatten(1, (-1, 4))
    turned = torch.stack([own.roll(quarter, 2).flatten(1) for quarter in quarters])
    others = (keys.features * keys.valid).flatten(1).T.to(fast_type(own.device)).contiguous()
    chunk, profiles = 64 * chunk_size(_VALUES_AT_ONCE, 64 * len(others), own.device), []
    for part in turned.flatten(0, 1).to(others.dtype).split(chunk):
        alike = (others @ part.T).unflatten(0, keys.valid.shape)
        # A maximum is much faster than its index, and positive floats are ordered as their bits.
        bits = alike.view(torch.int16 if alike.itemsize == 2 else torch.int32)
        profiles.append([bits.amax(axis).view(alike.dtype).T.float() for axis in (1, 0)])
    index, margins = [], []
    for profile in map(torch.cat, zip(*profiles, strict=True)):
        top, place = profile.max(1, keepdim=True)
        is_near = (torch.arange(profile.shape[1], device=top.device) - place).abs() <= 2
        index.append(place[:, 0])
        margins.append(top[:, 0] - profile.masked_fill(is_near, 0).amax(1))
    found = places[:, index[0] * keys.valid.shape[1] + index[1]].view(2, -1, *cells.shape[1:])
    return cells, found.transpose(0, 1), torch.minimum(*margins).view_as(found[0])


def _consensuses(queries: View, keys: View, quarters: Sequence[int]) -> list[Consensus]:
    """From the queries' image, as the source, to that of the keys."""
    cells, found, margins = _nearest(queries, keys, quarters)
    turns = torch.stack([rotation(90 * quarter) for quarter in quarters]).to(cells.device)
    turned = (turns @ cells.flatten(1)).view_as(found)
    chosen, weight = coherent(found - turned, margins)
    ours, theirs = (x.flatten(2).take_along_dim(chosen[:, None], 2) for x in (turned, found))
    inliers = consensus(ours, theirs, weight)
    sizes = (inliers * weight[:, None]).sum(2) * (inliers.sum(2) >= 4)
    sources, targets = queries.to_image @ turns.mT @ ours, keys.to_image @ theirs
    return [
        Consensus(size, sources[turn], targets[turn], inliers[turn, model], queries.cell, keys.cell)
        for turn, both in enumerate(sizes.tolist())
        for model, size in enumerate(both)
        if size > 0
    ]


def under(
    pairs: MapPairs, features: LocalFeatures, hypothesis: Hypothesis, quarters: Sequence[int]
) -> list[Consensus]:
    """The image that shows less gets the smaller view: it is turned, and asks the other."""
    zoom, turn, tilts, side = hypothesis
    is_closer = zoom > 1
    small, large = (pairs.targets, pairs.sources) if is_closer else (pairs.sources, pairs.targets)
    ratio = zoom if is_closer else 1 / zoom
    side = side / ZOOM_STEP ** min(2, math.ceil(math.log(ratio, ZOOM_STEP) / 2 - 0.01))
    side = min(side, _MOST_ENLARGED * small.side, _MOST_ENLARGED * large.side / ratio)
    shown = (
        (small, (round(side), turn, tilts[is_closer])),
        (large, (round(side * ratio), 0, tilts[not is_closer])),
    )
    queries, keys = (
        images.kept((features, way), functools.partial(_view, images, features, *way))
        for images, way in shown
    )
    return [one.reversed() if is_closer else one for one in _consensuses(queries, keys, quarters)]


def leading(found: Iterable[Consensus], count: int) -> list[Consensus]:
    """The largest, down to half the size of the first."""
    ranked = sorted(found, key=lambda one: -one.size)[:count]
    return [one for one in ranked if one.size >= ranked[0].size / 2]


def has_clear_winner(found: Iterable[Consensus]) -> bool:
    """Whether one of a hypothesis's findings is far ahead of those that chance gave it."""
    *_, second, first = sorted([0, 0, *(one.size for one in found)])
    return first > 2 * second + _BY_CHANCE


def patch_features(images: Tensor) -> Tensor:
    """`LocalFeatures` with nothing learned: the normalised 16x16 px around each cell."""
    padded = functional.pad(functional.avg_pool2d(images, 2), (3, 3, 3, 3), "replicate")
    patches = padded[:, 0].unfold(1, 8, 2).unfold(2, 8, 2)
    quadrants = [patches.rot90(-turn, (3, 4))[..., :4, :4] for turn in range(4)]
    cells = torch.stack(quadrants, -1).flatten(3)
    cells = functional.normalize(cells - cells.mean(3, keepdim=True), dim=3, eps=1e-3)
    return cells.permute(0, 3, 1, 2)
