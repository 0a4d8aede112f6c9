"""Two ways to predict a target from its source: through a matrix, or the mechanism itself."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.direct import Level, Prediction
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.solver import nudged
from mechkit.batching import constant
from mechkit.imaging import Shape, mean_side, pixel_centres, resize, scaled_shape, shape_of, smooth
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import Geometry
from mechkit.mechanisms.matrix import locate, to_grid
from mechkit.mechanisms.motion import Motion
from mechkit.mechanisms.parameters import Space
from mechkit.mechanisms.points import lattice, sample
from mechkit.mechanisms.probes import alters_tone, follows_resolution, is_affine


def inside(spots: Tensor, shape: Shape) -> Tensor:
    """1 for spots (M, 2, N) well inside an image of this shape, fading to 0 at its edge."""
    half = constant([shape[1] / 2, shape[0] / 2], spots.device)[:, None]
    margin = torch.addcmul(half - 0.5, spots.abs(), half, value=-1)
    return torch.minimum(margin[:, 0], margin[:, 1]).clamp_(0, 1)


class WarpedLevel(Level):
    """Samples the source where the matrix says, so the cost does not grow with the image."""

    free_tone = True

    def __init__(self, geometry: Geometry, space: Space, pairs: MapPairs, side: float) -> None:
        self._geometry, self._space, self._pairs = geometry, space, pairs
        self._factor = min(1, side / mean_side(pairs.targets.frame))
        targets = pairs.targets.at(self._factor)
        self.side = mean_side(shape_of(targets))
        self.shape = targets.shape[1:]
        self.cost = self.shape.numel()
        self._targets, self._valid = targets.flatten(1), pairs.targets.valid(self._factor)
        self._points = pixel_centres(shape_of(targets), pairs.targets.frame, targets.device)

    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction:
        units, nudge = nudged(unit)
        matrices = self._geometry.matrix(
            self._space.from_unit(units if linearise else units[:, :1])
        )
        to_source = to_grid(matrices, self._pairs.sources.frame)
        if is_flat := is_affine(self._geometry.mechanism):  # the depth is one number
            to_source = to_source[..., :2, :] / to_source[..., 2:, 2:]
            spots = (to_source[:, 0].flatten(0, 1) @ self._points).view(len(rows), 2, self.cost)
        else:
            spots, depth = locate(to_source[:, 0], self._points)
            spots = spots.where(depth > 0, 9.0)
        samples, weight = self._sample(rows, spots, matrices[:, 0], linearise)
        if self._valid is not None:
            weight = weight * self._valid[rows].flatten(1)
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

        def read(factor: float, group: Tensor | slice) -> tuple[Tensor, Tensor]:
            at = self._with_slopes if slopes else self._pairs.sources.at
            images = at(factor).index_select(0, rows[group])
            own = spots[group]
            grid = own.mT[:, None]
            values = functional.grid_sample(images, grid, align_corners=False)[:, :, 0]
            if self._pairs.unbounded:
                return values, torch.ones_like(values[:, 0])
            weight = inside(own, shape_of(images))
            if (valid := self._pairs.sources.valid(factor)) is not None:
                valid = valid[rows[group]]
                weight *= functional.grid_sample(valid, grid, align_corners=False)[:, 0, 0]
            return values, weight

        samples, weight = self._pairs.at_source_levels(self._factor, matrices, read)
        return samples, weight

    def _with_slopes(self, factor: float) -> Tensor:
        """The sources with their slopes along x and y, per unit of `grid_sample` coordinates."""
        images = self._pairs.sources.at(factor)
        height, width = shape = shape_of(images)

        def make() -> Tensor:
            both = images.repeat(1, 3, 1, 1)
            padded = functional.pad(images, (1, 1, 1, 1), "replicate")[:, 0]
            torch.sub(padded[:, 1:-1, 2:], padded[:, 1:-1, :-2], out=both[:, 1]).mul_(width / 4)
            torch.sub(padded[:, 2:, 1:-1], padded[:, :-2, 1:-1], out=both[:, 2]).mul_(height / 4)
            return both

        return self._pairs.sources.kept(("slopes", shape), make)


class RenderedLevel(Level):
    """Calls the mechanism itself, so it suits any mechanism and any parameter."""

    def __init__(
        self,
        mechanism: Mechanism,
        space: Space,
        pairs: MapPairs,
        side: float,
        detail: float = 0.6,
    ) -> None:
        """`detail` below 1 drops the finest detail, where one resampler differs from another."""
        self._mechanism, self._space, self.free_tone = mechanism, space, not alters_tone(mechanism)
        sources, targets = pairs.sources, pairs.targets
        factor = min(1, side / mean_side(targets.frame))
        self._factor = factor if follows_resolution(mechanism) else 1
        self._shape = scaled_shape(targets.frame, self._factor)
        self._masks = sources.valid(self._factor), targets.valid(self._factor)
        self._sources = resize(sources.at(self._factor), scaled_shape(sources.frame, self._factor))
        self.side = factor * mean_side(targets.frame)
        self.shape = torch.Size(
            [self._sources.shape[1], *scaled_shape(targets.frame, factor * detail)]
        )
        self._targets = self._soften(targets.at(self._factor))
        self.cost = max(self._sources[0].numel(), self.shape.numel())

    def _soften(self, images: Tensor) -> Tensor:
        return resize(images, (self.shape[1], self.shape[2])).flatten(1)

    def predict(self, rows: Tensor, unit: Tensor, linearise: bool = False) -> Prediction:
        units, nudge = nudged(unit)
        params = self._space.from_unit(units if linearise else units[:, :1])
        params = self._space.rescale(params, self._factor)
        sources = self._sources[rows]
        rendered = [self._mechanism.render(sources, p, self._shape) for p in params.unbind(1)]
        values = torch.stack([self._soften(images) for images in rendered], 1)
        covered = self._soften(self._covered(rows, sources[:, :1], params[:, 0]))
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

    def _covered(self, rows: Tensor, sources: Tensor, params: Tensor) -> Tensor:
        covered = self._mechanism.coverage(sources, params, self._shape)
        ours, theirs = self._masks
        if ours is not None:
            motion = Motion(self._mechanism, shape_of(sources), self._shape)
            spots = motion.to_source(params)(lattice(self._shape, self._shape, params))
            covered = covered * sample(ours[rows], spots, motion.source).view_as(covered)
        return covered if theirs is None else covered * resize(theirs[rows], self._shape)
