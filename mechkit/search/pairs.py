"""Prepare pairs of images for a search."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mechkit.imaging import Pyramid, mean_side, reduced, shape_of, smooth, with_channels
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
    centred = images - images.mean((2, 3), keepdim=True)
    spread: Tensor = centred.norm(dim=(2, 3), keepdim=True) / mean_side(shape_of(images))
    return (images if on_paper else centred) / spread.clamp(min=1e-5)


class Grain(NamedTuple):
    """The finest detail of small scenes: each is (B,), and zero for other pairs."""

    source: Tensor
    target: Tensor
    is_sparse: Tensor
    """In one of the two, a few strong edges hold nearly all of it."""

    @classmethod
    def of(cls, pairs: GreyPairs) -> "Grain":
        both = pairs.sources.images, pairs.targets.images
        if pairs.on_paper or max(max(shape_of(images)) for images in both) > _MOST_DENOISED:
            nothing = both[0].new_zeros(len(both[0]))
            return cls(nothing, nothing, nothing.bool())
        fine = [(images - smooth(images, 0.7)).flatten(1) for images in both]
        usual = torch.stack([values.abs().mean(1) for values in fine])
        spread = torch.stack([values.square().mean(1).sqrt() for values in fine])
        return cls(usual[0], usual[1], (usual < 0.4 * spread).any(0))


def denoised(pairs: GreyPairs, grain: Grain) -> GreyPairs:
    """Grainy pairs, smoothed. Interpolated noise would pull a fit towards half pixels."""
    sigma = (1.8 * grain.source.maximum(grain.target).sqrt()).clamp(max=1.5).view(-1, 1, 1, 1)
    if not len(rows := (sigma.flatten() > 0.55).nonzero()[:, 0]):
        return pairs
    sources, targets = (
        Pyramid(p.images.index_copy(0, rows, smooth(p.images[rows], sigma[rows])), p.frame)
        for p in (pairs.sources, pairs.targets)
    )
    return GreyPairs(sources, targets, on_paper=False)


class Greys:
    """A batch of pairs in grey, which can be read as ink on paper or as whole scenes."""

    def __init__(self, sources: Tensor, targets: Tensor, finest: int = 1024) -> None:
        self._frames = shape_of(sources), shape_of(targets)
        self._images = _to_grey(reduced(sources, finest), reduced(targets, finest))
        source = Paper.fit(self._images[0])
        self._is_on_paper = source.has_margin
        self._inked = self._is_on_paper.nonzero()[:, 0]
        self._papers = source.select(self._inked), Paper.fit(self._images[1][self._inked])
        ours, theirs = self._papers
        is_alike = (theirs.bare_border >= 0.7) & (ours.polarity == theirs.polarity)
        self._is_on_paper[self._inked] = is_alike
        self.is_doubtful = self._is_on_paper & ~source.is_spotless
        """(B,): read as ink on paper, though the paper may be a quiet part of a scene."""

    def likeliest(self) -> Iterator[tuple[Tensor, GreyPairs]]:
        """The rows that look like scenes and those that look like ink, each read so."""
        for on_paper in self._is_on_paper.unique().tolist():
            rows = (self._is_on_paper == on_paper).nonzero()[:, 0]
            yield rows, self.read(rows, on_paper)

    def read(self, rows: Tensor, on_paper: bool) -> GreyPairs:
        chosen = [images[rows] for images in self._images]
        if on_paper:
            places = torch.searchsorted(self._inked, rows)
            chosen = [
                without_clutter(paper.select(places).ink(images))
                for images, paper in zip(chosen, self._papers, strict=True)
            ]
        source, target = (
            Pyramid(_unit_variance(images, on_paper), frame)
            for images, frame in zip(chosen, self._frames, strict=True)
        )
        return GreyPairs(source, target, on_paper)
