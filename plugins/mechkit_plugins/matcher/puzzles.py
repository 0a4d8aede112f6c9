"""Pairs of noise with known answers, in every way that a pose can be right or wrong."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from mechkit import smooth
from mechkit.extend import PointMap, Shape, lattice, sample
from mechkit_plugins.matcher.scenes import Dice, Sensor, Site, fixed_pattern, photographed
from mechkit_plugins.noise import noise

Plane: TypeAlias = Callable[[Tensor, Shape, bool], Tensor]
"""An image from its points (B, 2, 2H * 2W), as the first sensor or the second sees it."""


_REPEATING = {"scenes": 0.12, "patterns": 0.7, "figures": 0.12, "pages": 0.0}
_RELATED = {"scenes": 0.75, "patterns": 1.0, "figures": 0.75, "pages": 0.4}


class Puzzles(NamedTuple):
    sources: Tensor
    targets: Tensor
    is_related: Tensor
    repeats: Tensor
    """(B,): a shift or a turn leaves the source as it is."""


def _pooled(values: Tensor, shape: Shape) -> Tensor:
    return functional.avg_pool2d(values.view(len(values), 1, 2 * shape[0], 2 * shape[1]), 2)


def _scenes(dice: Dice, frame: Shape, scenes: int, is_large: bool) -> Plane:
    site = Site.draw(dice, scenes)
    site = site._replace(
        matrix=site.matrix * dice.log_uniform(0.3 if is_large else 0.08, 1.2, 1, 1)
    )
    # Some are seen at a slant in both images, and some are one body in the dark.
    slant = dice.log_uniform(0.25, 1, 1, 1).where(dice.chance(0.2 * is_large, 1, 1), 1)
    site = site._replace(matrix=site.matrix * torch.cat([slant, slant**0], 2))
    radii = min(frame) * dice.uniform(0.2, 0.5, 2, 1).where(dice.chance(0.2 * is_large, 1, 1), 1e3)
    softness = dice.uniform(1, 4).where(dice.chance(0.15 * is_large), 0.1)
    first = Sensor.draw(dice)
    sensors = first, first.other(dice, 0.7 * is_large)
    harshness = dice.uniform(-0.4, 1.4 if is_large else 0.6).clamp(min=0)
    clutter, elsewhere = dice.uniform(-0.7, 2.2).clamp(min=0) * is_large, Site.draw(dice, scenes)

    def draw(points: Tensor, shape: Shape, is_second: bool) -> Tensor:
        tones = site.paint(sensors[is_second], points, shape)
        if is_second and is_large:  # what only one sensor sees, or what has changed since
            tones = tones + clutter * elsewhere.paint(first, points, shape)
        body = _pooled(((points / radii).square().sum(1) < 1).float(), shape)
        images = photographed(tones, dice, harshness) * body
        return smooth(images, softness) if is_large and not is_second else images

    return draw


def _figures(dice: Dice, frame: Shape) -> Plane:
    """Strokes and blobs on a plain ground, which goes on beyond the frame."""
    figures = noise(dice.count, min(2 * min(frame), 160), dice.generator).mean(1, keepdim=True)
    ground, grain = figures[..., :1, :1].round(), dice.uniform(-0.1, 0.14).clamp(min=0)
    is_clean = dice.chance(0.6)

    def draw(points: Tensor, shape: Shape, is_second: bool) -> Tensor:
        images = _pooled(sample(figures - ground, points, frame), shape) + ground
        images = smooth(images, dice.uniform(0.1, 0.6)) * dice.uniform(0.6, 1.2)
        return (images + grain * (~is_clean | is_second) * dice.normal(1, *shape)).clamp(0, 1)

    return draw


def _pages(dice: Dice, frame: Shape, layout: Tensor) -> Plane:
    """Lines of small marks on a sheet. Pages of one `layout` (B, 3) differ only in the marks."""
    pitch, margin, lid = layout.T[..., None]
    marks = dice.normal(1, 2 * frame[0] // 3, 2 * frame[1] // 3)
    words, spacing = dice.normal(1, frame[0] // 6, frame[1] // 5), -0.7 - 2 * lid[..., None]

    def draw(points: Tensor, shape: Shape, is_second: bool) -> Tensor:
        reach = torch.maximum(points[:, 0].abs() / frame[1], points[:, 1].abs() / frame[0]) * 2
        is_line = (points[:, 1] / (4 + 8 * pitch) % 1 < 0.6) & (reach < 0.65 + 0.2 * margin)
        ink = (4 * sample(marks, points, frame)).clamp(0, 1) * (
            sample(words, points, frame) > spacing
        )
        tones = (1 - ink[:, 0] * is_line) * ((reach < 0.75 + 0.2 * margin) | (lid < 0.3))
        blur = dice.uniform(-1.5, 1.2).clamp(min=0.2)
        return smooth(_pooled(tones, shape), blur) + dice.uniform(0, 0.02) * dice.normal(1, *shape)

    return draw


def _folded(dice: Dice, frame: Shape, share: float, can_tile: bool) -> tuple[PointMap, Tensor]:
    """Maps that make this share of the planes repeat, about their centre or on a lattice."""
    repeats = dice.chance(share, 1, 1)
    is_tiled, period = (
        dice.chance(0.6 * can_tile, 1, 1),
        min(frame) * dice.log_uniform(0.04, 0.3, 1, 1),
    )
    sector = (
        2
        * math.pi
        / dice.log_uniform(2, 3, 1, 1).pow(dice.uniform(0, 2, 1, 1).clamp(min=1)).floor()
    )

    def fold(points: Tensor) -> Tensor:
        angle = torch.atan2(points[:, 1:], points[:, :1]) % sector
        turned = points.square().sum(1, keepdim=True).sqrt() * torch.cat(
            [angle.cos(), angle.sin()], 1
        )
        return (points % period).where(is_tiled, turned).where(repeats, points)

    return fold, repeats.flatten()


def _covered(images: list[Tensor], dice: Dice, covers: Tensor) -> list[Tensor]:
    """Some pairs get an overlay that stays in place, and others an occluder in the target."""
    shape = images[1].shape[-2], images[1].shape[-1]
    x, y = lattice(shape, (2, 2), covers)[0].view(2, *shape)
    bar, ring = y > dice.uniform(0.55, 0.85), x.hypot(y) > dice.uniform(0.8, 1.2)
    is_bar = dice.chance(0.5)
    stays = bar.where(is_bar, ring) & dice.chance(0.15)
    occludes = (dice.field(3, shape) > dice.uniform(-0.3, 1)) & dice.chance(0.35)
    pattern = fixed_pattern(dice, shape, 0.1)
    source, target = images[0], covers.where(occludes, images[1])
    return [(covers * is_bar).where(stays, view) + pattern for view in (source, target)]


def draw_puzzles(
    dice: Dice, kind: str, frame: Shape, to_source: PointMap, scenes: int, is_large: bool
) -> Puzzles:
    """Of one `kind`: scenes, patterns, figures or pages."""
    layout = dice.uniform(0, 1, 3)

    def plane() -> Plane:
        if kind in ("scenes", "patterns"):
            return _scenes(dice, frame, scenes, is_large and kind == "scenes")
        return _figures(dice, frame) if kind == "figures" else _pages(dice, frame, layout)

    own, other = plane(), plane()
    fold, repeats = _folded(dice, frame, _REPEATING[kind], kind != "figures")
    points = lattice((2 * frame[0], 2 * frame[1]), frame, layout).expand(dice.count, -1, -1)
    moved = to_source(points).nan_to_num(1e3).clamp(-1e4, 1e4)
    if is_large and kind == "scenes":  # no real scene is quite flat
        relief = dice.uniform(-1.5, 2.5).clamp(min=0) * dice.field(5, (2 * frame[0], 2 * frame[1]))
        moved = moved + relief.flatten(2) * dice.normal(2, 1) * 0.7
    is_related, strangers = dice.chance(_RELATED[kind]), other(moved, frame, True)
    sources, targets = own(fold(points), frame, False), own(fold(moved), frame, True)
    images = [sources, targets.where(is_related, strangers)]
    if is_large and kind == "scenes":
        images = _covered(images, dice, strangers.flip(3))
    return Puzzles(images[0], images[1], is_related.flatten(), repeats)
