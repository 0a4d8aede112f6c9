"""A batch of pairs at one resolution: what a pose predicts, and how that changes with the pose.

Every method takes `rows` (M,), which pair each pose belongs to, and `unit` (M, P), the poses with
each range mapped onto [0, 1].
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.imaging import (
    DetailPyramid,
    Pyramid,
    Shape,
    centres_of,
    mean_side,
    reductions,
    resize,
    scaled_shape,
    shape_of,
    smooth,
)
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import Geometry
from mechkit.mechanisms.matrix import locate, magnification, to_grid
from mechkit.mechanisms.parameters import Space
from mechkit.search.probes import follows_resolution

_NUDGE = 2e-3
_MAX_POINTS = 16_000


class Prediction(NamedTuple):
    """`values`, `target` and `weight` are (M, N); `jacobian` is (M, P, N) if it was asked for."""

    values: Tensor
    target: Tensor
    weight: Tensor
    jacobian: Tensor | None = None
    nuisance: Tensor | None = None
    """(M, N): a change of the values that a fit may make for free."""


class Level(Protocol):
    @property
    def shape(self) -> torch.Size:
        """The channels, height and width that the N values of a prediction unfold to."""

    @property
    def side(self) -> float:
        """The mean side of the targets at this resolution."""

    @property
    def cost(self) -> int:
        """How many values one prediction handles."""

    @property
    def free_tone(self) -> bool:
        """Whether a gain and an offset between the images are to be ignored."""

    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction: ...


def nudged(unit: Tensor) -> tuple[Tensor, Tensor]:
    """Poses (M, 1 + P, P), then each nudged towards mid-range, and those nudges (M, P, 1)."""
    nudge = torch.where(unit > 0.5, -_NUDGE, _NUDGE)
    return torch.cat([unit[:, None], unit[:, None] + nudge.diag_embed()], 1), nudge[..., None]


def inside(spots: Tensor, shape: Shape) -> Tensor:
    """1 for spots (M, 2, N) well inside an image of this shape, fading to 0 at its edge."""
    half = spots.new_tensor([[shape[1] / 2], [shape[0] / 2]])
    margin = torch.addcmul(half - 0.5, spots.abs(), half, value=-1)
    return torch.minimum(margin[:, 0], margin[:, 1]).clamp_(0, 1)


@attrs.frozen
class GreyPairs:
    """One-channel pairs. `on_paper` pairs are ink on zero, which goes on beyond the frame."""

    sources: Pyramid
    targets: Pyramid
    on_paper: bool

    def select(self, rows: Tensor) -> "GreyPairs":
        sources, targets = (Pyramid(p.images[rows], p.frame) for p in (self.sources, self.targets))
        return GreyPairs(sources, targets, self.on_paper)

    def detail(self, rows: Tensor, faintest: float) -> "GreyPairs":
        """Some of the pairs, reduced to their local detail."""
        sources, targets = (
            DetailPyramid(p.images[rows], p.frame, faintest) for p in (self.sources, self.targets)
        )
        return GreyPairs(sources, targets, on_paper=False)

    def source_factors(self, factor: float, matrices: Tensor) -> Iterator[tuple[float, Tensor]]:
        """Group poses by how far to reduce the source, to be as sharp as the reduced target."""
        finest = 16 * factor * min(self.targets.frame) / min(self.sources.frame)
        # An unreduced target may be sharper than its pitch allows, if it was warped plainly.
        sharpness = factor * (1.3 if factor == 1 else 1)
        whole = 2.0 ** math.ceil(-math.log2(finest))  # any larger share is the same image
        shares = (sharpness * magnification(matrices) / finest).clamp(max=whole)
        for share, group in reductions(shares):
            yield finest * share, group


def _staggered(shape: Shape, stride: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and column of one pixel in each block. A plain lattice would beat with a pattern."""
    down, across = (torch.arange(max(1, side // stride), device=device) for side in shape)
    y, x = down[:, None] * stride + across % stride, across * stride + down[:, None] % stride
    return y.clamp(max=shape[0] - 1), x.clamp(max=shape[1] - 1)


class WarpedLevel:
    """Samples the source where the matrix says, so the cost does not grow with the image."""

    free_tone = True

    def __init__(
        self,
        geometry: Geometry,
        space: Space,
        pairs: GreyPairs,
        side: float,
        every_pixel: bool = False,
    ) -> None:
        self._geometry, self._space, self._pairs = geometry, space, pairs
        self._factor = min(1, side / mean_side(pairs.targets.frame))
        targets = pairs.targets.at(self._factor)
        self.side = mean_side(shape_of(targets))
        stride = 1 if every_pixel else math.ceil(self.side / math.sqrt(_MAX_POINTS))
        y, x = _staggered(shape_of(targets), stride, targets.device)
        self.shape = torch.Size([1, *y.shape])
        self.cost = self.shape.numel()
        self._targets = (targets if stride == 1 else targets[..., y, x]).flatten(1)
        self._points = centres_of(y, x, shape_of(targets), pairs.targets.frame)
        self._gradients: dict[Shape, Tensor] = {}

    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction:
        units, nudge = nudged(unit)
        matrices = self._geometry.matrix(
            self._space.from_unit(units if linearise else units[:, :1])
        )
        to_source = to_grid(matrices, self._pairs.sources.frame)
        if is_flat := not to_source[..., 2, :2].any():  # no perspective: the depth is one number
            to_source = to_source[..., :2, :] / to_source[..., 2:, 2:]
            spots = (to_source[:, 0].flatten(0, 1) @ self._points).view(len(rows), 2, self.cost)
        else:
            spots, depth = locate(to_source[:, 0], self._points)
        samples, weight = self._sample(rows, spots, matrices[:, 0], linearise)
        prediction = Prediction(samples[:, 0], self._targets[rows], weight)
        if not linearise:
            return prediction
        slope = samples[:, 1:]
        if not is_flat:
            slope = torch.cat([slope, -(slope * spots).sum(1, keepdim=True)], 1) / depth
        change = (to_source[:, 1:] - to_source[:, :1]).flatten(2) / nudge
        return prediction._replace(
            jacobian=change @ (slope[:, :, None] * self._points).flatten(1, 2)
        )

    def _sample(
        self, rows: Tensor, spots: Tensor, matrices: Tensor, slopes: bool
    ) -> tuple[Tensor, Tensor]:
        """Values (M, 1, N) at the spots, or (M, 3, N) with slopes, and their weights (M, N)."""

        def read(factor: float, rows: Tensor, spots: Tensor) -> tuple[Tensor, Tensor]:
            at = self._with_slopes if slopes else self._pairs.sources.at
            images = at(factor).index_select(0, rows)
            values = functional.grid_sample(images, spots.mT[:, None], align_corners=False)[:, :, 0]
            if self._pairs.on_paper:
                return values, torch.ones_like(values[:, 0])
            return values, inside(spots, shape_of(images))

        groups = list(self._pairs.source_factors(self._factor, matrices))
        if len(groups) == 1:
            return read(groups[0][0], rows, spots)
        samples = spots.new_empty(len(rows), 3 if slopes else 1, self.cost)
        weight = torch.empty_like(spots[:, 0])
        for factor, group in groups:
            samples[group], weight[group] = read(factor, rows[group], spots[group])
        return samples, weight

    def _with_slopes(self, factor: float) -> Tensor:
        """The sources with their slopes along x and y, per unit of `grid_sample` coordinates."""
        images = self._pairs.sources.at(factor)
        height, width = shape = shape_of(images)
        if shape not in self._gradients:
            both = self._gradients[shape] = images.repeat(1, 3, 1, 1)
            padded = functional.pad(images, (1, 1, 1, 1), "replicate")[:, 0]
            torch.sub(padded[:, 1:-1, 2:], padded[:, 1:-1, :-2], out=both[:, 1]).mul_(width / 4)
            torch.sub(padded[:, 2:, 1:-1], padded[:, :-2, 1:-1], out=both[:, 2]).mul_(height / 4)
        return self._gradients[shape]


class RenderedLevel:
    """Calls the mechanism itself, so it suits any mechanism and any parameter."""

    def __init__(
        self,
        mechanism: Mechanism,
        space: Space,
        sources: Pyramid,
        targets: Pyramid,
        side: float,
        free_tone: bool,
        detail: float = 0.6,
    ) -> None:
        """`detail` below 1 drops the finest detail, where one resampler differs from another."""
        self._mechanism, self._space, self.free_tone = mechanism, space, free_tone
        factor = min(1, side / mean_side(targets.frame))
        self._factor = factor if follows_resolution(mechanism) else 1
        self._shape = scaled_shape(targets.frame, self._factor)
        self._sources = sources.at(self._factor)
        self.side = factor * mean_side(targets.frame)
        self.shape = torch.Size(
            [self._sources.shape[1], *scaled_shape(targets.frame, factor * detail)]
        )
        self._targets = self._soften(targets.at(self._factor))

    @property
    def cost(self) -> int:
        return self._sources[0].numel()

    def _soften(self, images: Tensor) -> Tensor:
        return resize(images, (self.shape[1], self.shape[2])).flatten(1)

    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction:
        units, nudge = nudged(unit)
        params = self._space.from_unit(units if linearise else units[:, :1])
        params = self._space.rescale(params, self._factor)
        sources = self._sources[rows]
        rendered = [self._mechanism.render(sources, p, self._shape) for p in params.unbind(1)]
        values = torch.stack([self._soften(images) for images in rendered], 1)
        covered = self._soften(self._mechanism.coverage(sources[:, :1], params[:, 0], self._shape))
        weight = (4 * covered - 3).clamp(0, 1).repeat(1, sources.shape[1])
        prediction = Prediction(values[:, 0], self._targets[rows], weight)
        if not linearise:
            return prediction
        jacobian = (values[:, 1:] - values[:, :1]) / nudge
        if self.free_tone or self._mechanism.in_place:
            return prediction._replace(jacobian=jacobian)
        # A softer resampler than the target's would pass for a change of tone.
        sharper = sources + 0.5 * (sources - smooth(sources, 0.6))
        sharpness = self._soften(self._mechanism.render(sharper, params[:, 0], self._shape))
        return prediction._replace(jacobian=jacobian, nuisance=sharpness - values[:, 0])
