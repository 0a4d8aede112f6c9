"""Take from a pair what stays fixed on the sensor while the scene moves."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.matching import SIDE
from mechkit.alignment.prepare import MapPairs, unit_energy
from mechkit.alignment.pyramid import Pyramid, blurred
from mechkit.imaging import TINY, mean_side, resize, shape_of, standardised

_GRAIN_LEFT = 0.35  # two and a half standard deviations, for each one of the grain
_SAME = 0.99  # a correlation


def _in_place(both: Tensor) -> Tensor:
    return standardised(both.flatten(1)).prod(0).sum()


def without_overlay(pair: MapPairs) -> tuple[Tensor, MapPairs]:
    """One pair without its caption bars, field stops, dust and fixed pattern, if it has any."""
    first = torch.zeros(1, dtype=torch.long, device=pair.device)
    pyramids, frame = (pair.sources, pair.targets), pair.targets.frame
    if pair.sources.frame != frame:
        return first[:0], pair
    factor = pair.targets.near(SIDE / mean_side(frame))
    small = torch.cat([pyramid.at(factor) for pyramid in pyramids])
    detail = small - blurred(small, 1 / 4)
    products = torch.cat([detail.square(), detail.prod(0, keepdim=True)])
    ours, theirs, shared = functional.avg_pool2d(products, 8, 2, 3)
    energy = (ours * theirs).sqrt()
    stays = (shared > _SAME * energy + TINY).to(small.dtype)
    # It is an overlay only if it is the lesser part, and the rest has moved.
    has_moved = (shared < 0.8 * energy) & (energy > 1e-4)
    has_overlay = (stays.mean() > 0.01) & (stays.sum() < has_moved.sum() / 2)

    # A still scene agrees with itself best in its broad shapes, and a fixed pattern in its grain.
    top, left = (max(0, length // 2 - 64) for length in shape_of(pair.targets.images))
    middle = torch.cat([p.images[..., top : top + 128, left : left + 128] for p in pyramids])
    half, quarter = blurred(middle, 1 / 2), blurred(middle, 1 / 4)
    grain = _in_place(middle - half)
    has_pattern = (grain > 0.1) & (grain > _in_place(half - quarter) - 0.02) & (stays.mean() < 0.5)
    is_masked, is_smoothed = torch.stack([has_overlay, has_pattern]).tolist()
    if not (is_masked or is_smoothed):
        return first[:0], pair

    kept = 1 - functional.max_pool2d(stays[None], 3, 1, 1) * is_masked
    cleaned = []
    for pyramid in pyramids:
        images = pyramid.at(pyramid.near(1024 / mean_side(frame)))
        shape = shape_of(images)
        mask = resize(kept, shape)
        if is_smoothed:  # coring: what smoothing leaves of the grain is set to zero
            images = blurred(resize(pyramid.at(0.3), shape), 0.3)
            level = _GRAIN_LEFT * (middle - half).std()
            images = images - images.clamp(images.median() - level, images.median() + level)
        if is_masked:  # without its shading, an image can fade to zero and leave no edge
            images = (images - blurred(images, SIDE / 6 / mean_side(shape))) * mask
        mask = mask if pyramid.mask is None else mask * resize(pyramid.mask, shape)
        cleaned.append(Pyramid(unit_energy(images), frame, mask))
    return first, MapPairs(cleaned[0], cleaned[1])
