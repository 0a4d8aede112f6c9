"""Both images of one pair on one frame, cut to where they overlap.

That is the target's frame or, between very different slants, one halfway to the source's.
"""

import math
from typing import TypeAlias

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.matches import Matches
from mechkit.alignment.matching import SIDE, rotation
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.pyramid import Pyramid
from mechkit.imaging import Shape, centres_of, mean_side, resize, shape_of
from mechkit.mechanisms.matrix import invert
from mechkit.mechanisms.motion import determinant, inverse_of, local_maps
from mechkit.mechanisms.points import PointMap, lattice, sample, within

_PROBES = 48, 48
_LEAST_SIDE = 16
_SLANTED = 2.5
_LONE = 0.06  # of the frame


@attrs.frozen
class Canvas:
    images: Tensor
    """(2, 1, H, W): the source as the pose shows it, and the target."""
    valid: Tensor
    """(1, 1, H, W)"""
    corner: Tensor
    """(1, 2, 1): of the canvas, in the target's pixels about its centre."""
    axes: Tensor
    """(2, 2): its x and y in the target, as columns. They span an area of 1."""
    pitch: float
    """How many of the target's pixels one of the canvas's spans, on average."""
    to_source: PointMap
    extent: float
    """The overlap as a share of the image that it fills more of."""

    @classmethod
    def of(cls, pairs: MapPairs, to_source: PointMap, side: float) -> "Canvas | None":
        """At about this mean side, if the images are as fine. None if they hardly overlap."""
        sources, targets = pairs.sources, pairs.targets
        probes = lattice(_PROBES, targets.frame, targets.images)
        landed, slopes = local_maps(to_source, probes)
        areas = determinant(slopes)[0]
        is_inside = within(landed, sources.frame)[0] & (areas > 0)
        if len(inside := is_inside.nonzero()[:, 0]) < 4:
            return None
        overlap = len(inside) / probes.shape[2]
        # A small thing on a plain ground gets the whole canvas.
        shown = (is_inside & busy(targets)).nonzero()[:, 0]
        inside = shown if 4 <= len(shown) < len(inside) / 4 else inside
        areas, probes, slopes = areas[inside], probes[0, :, inside], slopes[0, :, :, inside]
        metric = ((slopes[:, :, None] * slopes[:, None]).sum(0) / areas).median(2).values
        figures = torch.cat([metric.flatten(), torch.stack([areas.mean(), areas.median()])])
        xx, xy, _, yy, shrink, usual = figures.tolist()
        ratio = math.exp(math.acosh(min(max(1, (xx + yy) / 2), 32)))  # of its two scales
        extent = overlap * max(1, shrink * math.prod(targets.frame) / math.prod(sources.frame))
        if ratio > _SLANTED:
            axes = rotation(-math.degrees(math.atan2(2 * xy, xx - yy)) / 2).to(probes.device)
            drawn = _halfway(pairs, to_source, side, probes, axes, ratio**0.25, usual**0.5)
        else:  # a foreshortened source is read a little coarser than its area says, not to alias
            drawn = _on_target(pairs, to_source, side, probes, usual**0.5 * ((xx + yy) / 2) ** 0.25)
        return drawn and cls(*drawn, to_source, min(1, extent))

    @property
    def shape(self) -> Shape:
        return shape_of(self.images)

    def matches(
        self, places: Tensor, shifts: Tensor, curvature: Tensor, weight: Tensor, tolerance: float
    ) -> Matches:
        """What the target shows at `places` (2, N), the source shows `shifts` further on.

        Lengths are in the canvas's pixels, from its corner. `curvature` (3, N) holds xx, xy and yy
        of a positive matrix that says in which directions a shift is sure.
        """
        points = self.corner + self.pitch * self.axes @ places
        wanted, slopes = local_maps(self.to_source, points + self.pitch * self.axes @ shifts)
        xx, xy, yy = curvature / (curvature[0] + curvature[2]).clamp(min=1e-12)
        root = (xx * yy - xy * xy).clamp(min=0).sqrt()
        shape = torch.stack([xx + root, xy, xy, yy + root]).view(2, 2, -1) * (1 + 2 * root).rsqrt()
        whitening = (shape[:, :, None] * inverse_of(self.axes.T @ slopes[0])).sum(1)
        is_known = whitening.sum((0, 1)).isfinite()
        return Matches(
            points,
            wanted.nan_to_num(),
            shape,
            whitening.where(is_known, 0),
            weight * is_known,
            torch.full_like(weight, tolerance * self.pitch),
        )


_Drawn: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, float]


def _read(image: Pyramid, factor: float, spots: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Values and weights (1, 1, H, W) at spots (1, 2, H * W), from the level at `factor`."""
    values = sample(image.at(factor), spots, image.frame, "border").view(1, 1, *shape)
    valid = within(spots, image.frame).to(values.dtype).view_as(values)
    if (mask := image.valid(factor)) is not None:
        valid = valid * sample(mask, spots, image.frame).view_as(values)
    return values, valid


def _bounds(probes: Tensor, frame: Shape, side: float) -> tuple[list[float], float]:
    """Left, top, right and bottom of probes (2, N), and the zoom that gives them this side."""
    left, top, right, bottom = torch.cat(probes.aminmax(dim=1)).tolist()
    down, across = (length / count for length, count in zip(frame, _PROBES, strict=True))
    area, box = probes.shape[1] * down * across, (right - left + across) * (bottom - top + down)
    return [left - across, top - down, right + across, bottom + down], side / (area * box) ** 0.25


def _on_target(
    pairs: MapPairs, to_source: PointMap, side: float, probes: Tensor, stride: float
) -> _Drawn | None:
    """The target is only cut. One of its pixels spans `stride` of the source's."""
    sources, targets = pairs.sources, pairs.targets
    (left, top, right, bottom), zoom = _bounds(probes, targets.frame, side)
    factor = targets.near(min(zoom, 1.5 * stride))
    shape = shape_of(targets.at(factor))
    rows = _span(top, bottom, targets.frame[0], shape[0])
    columns = _span(left, right, targets.frame[1], shape[1])
    target = targets.at(factor)[..., rows, columns]
    if min(shape_of(target)) < _LEAST_SIDE:
        return None
    y, x = (torch.arange(span.start, span.stop, device=pairs.device) for span in (rows, columns))
    points = centres_of(y[:, None], x, shape, targets.frame)[None, :2]
    level = sources.near(1.1 * factor / stride)
    source, valid = _read(sources, level, to_source(points), shape_of(target))
    if (mask := targets.valid(factor)) is not None:
        valid = valid * mask[..., rows, columns]
    corner, axes = points[..., :1] - 0.5 / factor, torch.eye(2, device=pairs.device)
    return torch.cat([source, target]), valid, corner, axes, 1 / factor


def _halfway(
    pairs: MapPairs,
    to_source: PointMap,
    side: float,
    probes: Tensor,
    turn: Tensor,
    widen: float,
    stride: float,
) -> _Drawn | None:
    """The target is widened along the first column of `turn`, where the source shows more."""
    axes = turn * torch.tensor([1 / widen, widen], device=turn.device)
    (left, top, right, bottom), zoom = _bounds(invert(axes) @ probes, pairs.targets.frame, side)
    zoom = min(zoom, 1.5 * min(1, stride) / widen)
    height, width = (8 * round(zoom * length / 8) for length in (bottom - top, right - left))
    if min(height, width) < _LEAST_SIDE:
        return None
    middle = axes.new_tensor([[left + right], [top + bottom]]) / 2
    frame, taps, drawn = (height, width), round(widen**2), []
    # Each image is sampled more finely along the axis on which it is the sharper, and averaged.
    for image, point_map, scale, (down, across) in (
        (pairs.sources, to_source, stride, (1, taps)),
        (pairs.targets, lambda points: points, 1, (taps, 1)),
    ):
        fine = height * down, width * across
        spots = point_map(axes @ (middle + lattice(fine, frame, axes) / zoom))
        both = _read(image, image.near(1.1 * zoom * widen / scale), spots, fine)
        drawn.append(functional.avg_pool2d(torch.cat(both), (down, across)))
    images, valid = torch.stack(drawn).unbind(1)
    corner = axes @ (middle - axes.new_tensor([[width], [height]]) / (2 * zoom))
    return images, valid.prod(0, keepdim=True), corner[None], axes, 1 / zoom


def busy(image: Pyramid) -> Tensor:
    """Which probes (N,) of one image lie near any change of tone."""

    def measure() -> Tensor:
        tones = resize(image.at(image.near(SIDE / mean_side(image.frame))), _PROBES)
        changes = functional.max_pool2d(torch.cat([tones, -tones]), 5, 1, 2).sum(0).flatten()
        return changes > 0.03 * changes.max()

    return image.kept("busy", measure)


def is_lone(image: Pyramid) -> Tensor:
    """Whether one image shows only something small, on a plain ground."""
    return busy(image).float().mean() < _LONE


def _span(low: float, high: float, length: int, count: int) -> slice:
    """The pixels of a level that lie between two coordinates, as a multiple of eight."""
    start, stop = (round((end / length + 0.5) * count) for end in (low, high))
    start, stop = max(start, 0), min(stop, count)
    spare = (stop - start) % 8
    return slice(start + spare // 2, stop - (spare + 1) // 2)
