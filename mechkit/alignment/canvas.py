"""Both images of one pair on the target's frame, cut to where they overlap."""

import math

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.matches import Matches
from mechkit.alignment.matching import SIDE
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.pyramid import Pyramid
from mechkit.imaging import Shape, centres_of, mean_side, resize, shape_of
from mechkit.mechanisms.motion import determinant, inverse_of, local_maps
from mechkit.mechanisms.points import PointMap, lattice, sample, within

_PROBES = 48, 48
_LEAST_SIDE = 16
_LONE = 0.06  # of the frame


@attrs.frozen
class Canvas:
    images: Tensor
    """(2, 1, H, W): the source as the pose shows it, and the target."""
    valid: Tensor
    """(1, 1, H, W)"""
    corner: Tensor
    """(1, 2, 1): of the canvas, in the target's pixels about its centre."""
    pitch: float
    """How many of those a pixel of the canvas spans."""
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
        areas, probes = areas[inside], probes[0, :, inside]
        # A foreshortened source is read a little coarser than its area says, or it would alias.
        stretch = (slopes[0, :, :, inside].square().sum((0, 1)) / 2 * areas).median() ** 0.25
        figures = torch.cat([*probes.aminmax(dim=1), torch.stack([areas.mean(), stretch])])
        left, top, right, bottom, shrink, stride = figures.tolist()
        down, across = (
            length / count for length, count in zip(targets.frame, _PROBES, strict=True)
        )
        area, box = len(inside) * down * across, (right - left + across) * (bottom - top + down)
        factor = targets.near(min(side / (area * box) ** 0.25, 1.5 * stride))

        target = targets.at(factor)
        shape = shape_of(target)
        rows = _span(top - down, bottom + down, targets.frame[0], shape[0])
        columns = _span(left - across, right + across, targets.frame[1], shape[1])
        target = target[..., rows, columns]
        if min(shape_of(target)) < _LEAST_SIDE:
            return None
        y, x = (
            torch.arange(span.start, span.stop, device=pairs.device) for span in (rows, columns)
        )
        points = centres_of(y[:, None], x, shape, targets.frame)[None, :2]
        spots, source_factor = to_source(points), sources.near(1.1 * factor / stride)
        source = sample(sources.at(source_factor), spots, sources.frame, "border")
        valid = within(spots, sources.frame).to(target.dtype).view_as(target)
        if (mask := sources.valid(source_factor)) is not None:
            valid = valid * sample(mask, spots, sources.frame).view_as(target)
        if (mask := targets.valid(factor)) is not None:
            valid = valid * mask[..., rows, columns]
        extent = overlap * max(1, shrink * math.prod(targets.frame) / math.prod(sources.frame))
        images, corner = torch.cat([source.view_as(target), target]), points[..., :1] - 0.5 / factor
        return cls(images, valid, corner, 1 / factor, to_source, min(1, extent))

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
        points = self.corner + self.pitch * places
        wanted, slopes = local_maps(self.to_source, points + self.pitch * shifts)
        xx, xy, yy = curvature / (curvature[0] + curvature[2]).clamp(min=1e-12)
        root = (xx * yy - xy * xy).clamp(min=0).sqrt()
        shape = torch.stack([xx + root, xy, xy, yy + root]).view(2, 2, -1) * (1 + 2 * root).rsqrt()
        whitening = (shape[:, :, None] * inverse_of(slopes[0])).sum(1)
        is_known = whitening.sum((0, 1)).isfinite()
        return Matches(
            points,
            wanted.nan_to_num(),
            shape,
            whitening.where(is_known, 0),
            weight * is_known,
            torch.full_like(weight, tolerance * self.pitch),
        )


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
