"""Prepare pairs of images for a search."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mechkit.imaging import Pyramid, reduced, shape_of, smooth, with_channels
from mechkit.search.clutter import without_clutter
from mechkit.search.levels import GreyPairs
from mechkit.search.paper import Paper

_MOST_DENOISED = 160  # a pyramid averages the noise of larger images away


def same_channels(sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both as grey, if either is."""
    channels = min(sources.shape[1], targets.shape[1])
    return with_channels(sources, channels), with_channels(targets, channels)


def _to_grey(sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Project both onto the colour axis that varies most, so that hue alone is visible too."""
    if sources.shape[1] == 1:
        return sources, targets
    samples = []
    for images in (sources, targets):
        stride = max(1, min(shape_of(images)) // 64)
        pixels = images[..., ::stride, ::stride].flatten(2)
        samples.append(pixels - pixels.mean(2, keepdim=True))
    colours = torch.cat(samples, 2)
    axis = torch.linalg.eigh(colours @ colours.mT).eigenvectors[:, None, :, -1]
    axis = axis * torch.where(axis.sum(2, keepdim=True) < 0, -1, 1)
    first, second = ((axis @ i.flatten(2)).unflatten(2, shape_of(i)) for i in (sources, targets))
    return first, second


def _unit_variance(images: Tensor, on_paper: bool) -> Tensor:
    stride = max(1, min(shape_of(images)) // 256)
    spread, mean = torch.std_mean(images[..., ::stride, ::stride], (2, 3), keepdim=True)
    return (images if on_paper else images - mean) / spread.clamp(min=1e-5)


def denoised(pairs: GreyPairs) -> GreyPairs:
    """Small, grainy scenes, smoothed. Interpolated noise would pull a fit towards half pixels."""
    both = pairs.sources, pairs.targets
    if pairs.on_paper or max(max(shape_of(pyramid.images)) for pyramid in both) > _MOST_DENOISED:
        return pairs
    first, second = ((p.images - smooth(p.images, 0.7)).abs().mean((1, 2, 3)) for p in both)
    sigma = (1.8 * first.maximum(second).sqrt()).clamp(max=1.5).view(-1, 1, 1, 1)
    rows = (sigma.flatten() > 0.55).nonzero()[:, 0]
    sources, targets = (
        Pyramid(p.images.index_copy(0, rows, smooth(p.images[rows], sigma[rows])), p.frame)
        for p in both
    )
    return GreyPairs(sources, targets, on_paper=False)


def grey_pairs(
    sources: Tensor, targets: Tensor, finest: int = 1024
) -> Iterator[tuple[Tensor, GreyPairs]]:
    """Split a batch into the rows that are ink on paper and those that are whole scenes."""
    frames = shape_of(sources), shape_of(targets)
    both = _to_grey(reduced(sources, finest), reduced(targets, finest))
    source_paper, target_paper = papers = [Paper.fit(images) for images in both]
    is_on_paper = (
        source_paper.has_margin
        & (target_paper.bare_border >= 0.7)
        & (source_paper.polarity == target_paper.polarity)
    )
    for on_paper in is_on_paper.unique().tolist():
        rows = (is_on_paper == on_paper).nonzero()[:, 0]
        chosen = [
            without_clutter(paper.ink(images)[rows]) if on_paper else images[rows]
            for images, paper in zip(both, papers, strict=True)
        ]
        source, target = (
            Pyramid(_unit_variance(images, on_paper), frame)
            for images, frame in zip(chosen, frames, strict=True)
        )
        yield rows, GreyPairs(source, target, on_paper)
