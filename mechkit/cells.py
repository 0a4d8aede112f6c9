"""Maps of local features over the 4x4 px cells of square images, and what each cell counts for."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.batching import chunk_size
from mechkit.imaging import TINY, pixel_centres, resize, shape_of, smooth
from mechkit.interfaces import LocalFeatures

CELL = 4
CONTRAST = 0.2
"""The standard deviation at which images are shown to local features."""

_DIRECTIONS = 8
_PIXELS_AT_ONCE = 2**17  # on a CPU, larger chunks fall out of the cache
_FAINT = 0.05  # of the mean energy of the edges
_SPREAD = 0.36  # of half the side
_FLAT_WEIGHT = 0.3


def edge_histograms(images: Tensor) -> Tensor:
    """Histograms of oriented gradients (Dalal and Triggs, 2005), which keep an edge's polarity."""
    height, width = shape_of(images)
    grey = resize(images.mean(1, keepdim=True), (height // 2, width // 2))
    grey = functional.pad(grey, (1, 1, 1, 1), "replicate")
    across = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
    down = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    angles = torch.arange(_DIRECTIONS, device=images.device).view(-1, 1, 1) * math.tau / _DIRECTIONS
    strength = across.hypot(down) + TINY
    votes = ((across * angles.cos() + down * angles.sin()) / strength).clamp(min=0.01)
    bins = resize(votes.square().square() * strength, (height // CELL, width // CELL))
    energy = bins.square().sum(1, keepdim=True)
    usual = smooth(energy, 1.5) + _FAINT * energy.mean((2, 3), keepdim=True) + TINY
    return (bins * usual.rsqrt()).sqrt()


def edge_strength(images: Tensor) -> Tensor:
    """From 0 to 1 (B, 1, H / 4, W / 4)."""
    return edge_histograms(images).square().sum(1, keepdim=True).clamp(max=1)


def cell_features(features: LocalFeatures | None, images: Tensor) -> Tensor:
    """A model's local features of any images. Edge histograms stand in for missing ones."""
    if features is None:
        return functional.normalize(edge_histograms(images) + 0.05)
    grey = images.mean(1, keepdim=True)
    spread, mean = torch.std_mean(grey, (2, 3), keepdim=True)
    grey = 0.5 + (grey - mean) * (CONTRAST / (spread + 1e-3))
    chunk = chunk_size(_PIXELS_AT_ONCE, grey[0].numel(), images.device)
    return torch.cat(list(map(features, grey.split(chunk))))


def centre_window(maps: Tensor) -> Tensor:
    """Weights (H, W) that favour the middle: the rim of a picture is mostly its background."""
    radii = pixel_centres(shape_of(maps), (2, 2), maps.device)[:2].square().sum(0)
    return (radii / (-2 * _SPREAD**2)).exp().view(shape_of(maps))


def cell_weights(images: Tensor, centred: bool = True) -> Tensor:
    """Weights (B, 1, H / 4, W / 4) that sum to 1. A flat part may be a cut-out's surround."""
    edges = edge_strength(images)
    weights = (edges + _FLAT_WEIGHT) * (centre_window(edges) if centred else 1)
    return weights / weights.sum((2, 3), keepdim=True)
