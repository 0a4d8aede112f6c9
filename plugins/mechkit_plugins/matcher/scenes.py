"""Layered scenes (a dead-leaves model), and the sensors and cameras that see them.

A scene is a map of labels and has no tones of its own. Each sensor paints the labels in its way,
so two views may share nothing but their edges.
"""

import functools
import math
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import smooth
from mechkit.extend import Shape, shape_of

SIDE = 512
SCENES = 64
_LABELS = 1024
_TEXTURES = 4
_RADII = (3, 6, 12, 24, 48, 96)


@attrs.frozen
class Dice:
    """Random numbers for `count` items, on the generator's device."""

    count: int
    generator: torch.Generator

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """One value (count, 1, 1, 1) for each item, or an array of `shape` for each."""
        values = torch.empty(self.count, *(shape or (1, 1, 1)), device=self.generator.device)
        return values.uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def chance(self, share: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < share

    def normal(self, *shape: int) -> Tensor:
        device = self.generator.device
        return torch.randn(self.count, *shape, generator=self.generator, device=device)

    def field(self, knots: int, shape: Shape) -> Tensor:
        """Smooth noise (count, 1, H, W) through `knots` values a side."""
        each = torch.eye(knots, device=self.generator.device)[None, None]
        down, across = (functional.interpolate(each, (n, knots), mode="bicubic") for n in shape)
        smoothed: Tensor = down @ self.normal(1, knots, knots) @ across.mT
        return smoothed


def _stamp(labels: Tensor, dice: Dice, radius: int, style: Tensor, strokes: float) -> None:
    """Lay ellipses, boxes, polygons and strokes on `labels`, where the higher label covers."""
    heading, boxes = style
    axis = torch.arange(-radius, radius, device=labels.device)
    x, y = axis - dice.uniform(-0.5, 0.5), axis[:, None] - dice.uniform(-0.5, 0.5)
    is_box, is_stroke = dice.uniform(0, 1) < boxes, dice.chance(strokes)
    turn = (heading + math.pi / 2 * dice.chance(0.5)).where(is_box, dice.uniform(0, 2 * math.pi))
    length = radius * dice.uniform(0.4, 0.75).where(~is_stroke, 0.95)
    width = dice.log_uniform(0.6, 3).where(is_stroke, length * dice.log_uniform(0.2, 1))
    along = x * (turn.cos() / length) + y * (turn.sin() / length)
    bend = 0.35 * length * dice.normal(1, 1, 1) * (~is_box & dice.chance(0.6))
    across = (y * turn.cos() - x * turn.sin() + bend * (along.square() - 0.5)) / width
    is_round = ~is_box & dice.chance(0.6)
    is_inside = (along.square() + is_round * across.square() < 1) & (across.abs() < 1)
    is_inside &= (along * dice.normal(1, 1, 1) + across < 0.5) | is_box | is_round | is_stroke
    top, left = (dice.uniform(0, SIDE).long() for _ in range(2))
    places = (top + axis[:, None]) % SIDE * SIDE + (left + axis) % SIDE
    # Small shapes lie a little higher, or the large ones would hide them all.
    depth = dice.uniform(0, 1) ** (radius / 24) ** 0.5
    own = (1 + depth * (_LABELS - 2)).floor() * is_inside
    labels.scatter_reduce_(0, places.flatten(), own.flatten(), "amax")


def _layers(generator: torch.Generator) -> Tensor:
    """Labels (2, SIDE, SIDE): leaves that cover the plane, and sparse marks on them."""
    dice = Dice(1, generator)
    style = torch.cat([dice.uniform(0, math.pi), dice.uniform(-0.3, 1.1)]).flatten()
    layers = torch.zeros(2, SIDE * SIDE, device=generator.device)
    for radius in _RADII:
        fill = (SIDE / radius) ** 2
        _stamp(layers[0], Dice(math.ceil(fill * radius / 48), generator), radius, style, 0.15)
        strokes = 0.3 if radius < 12 else 1.0
        _stamp(layers[1], Dice(math.ceil(fill * 0.12), generator), radius, style, strokes)
    return layers.view(2, SIDE, SIDE)


@functools.lru_cache(maxsize=2)
def _scenery(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Labels (count, 2, SIDE, SIDE) and textures (4, SIDE, SIDE), the same on every call."""
    generator = torch.Generator(device).manual_seed(0)
    dice, axis = Dice(1, generator), torch.arange(SIDE, device=device)
    stripes = (axis / 1.5 + 6 * dice.field(6, (SIDE, SIDE))).sin()
    fields = [dice.field(knots, (SIDE, SIDE)) for knots in (200, 70, 24)]
    textures = torch.cat([*fields, stripes], 1)
    return torch.stack([_layers(generator) for _ in range(count)]).short(), textures


class Sensor(NamedTuple):
    """How each of B sensors paints the labels of its scene."""

    leaves: Tensor
    """(B, L): tones"""
    marks: Tensor
    """(B, L): tones, which add to those of the leaves"""
    shares: Tensor
    """(B, 1 + T, L): how strongly each leaf shows its marks, and each texture"""
    lines: Tensor
    """(B, 1): the tone of the leaves' outlines, as in a drawing or a map"""

    @classmethod
    def draw(cls, dice: Dice) -> "Sensor":
        marks = dice.normal(_LABELS) * (dice.uniform(0, 1, _LABELS) < dice.uniform(0, 1, 1))
        marks[:, 0] = 0
        shares = dice.normal(1 + _TEXTURES, _LABELS)
        shares = shares * dice.log_uniform(0.01, 0.5, 1 + _TEXTURES, 1)
        shares[:, 0] = dice.uniform(0, 1, _LABELS) ** dice.log_uniform(0.1, 3, 1)
        shares[:, -1] *= dice.chance(0.2, _LABELS)
        leaves = dice.normal(_LABELS) * dice.log_uniform(0.05, 1, 1).pow(dice.chance(0.3, 1))
        is_drawn = dice.chance(0.2, 1)
        plainness = dice.uniform(-0.3, 0.5, 1).clamp(min=0).where(is_drawn, 1)
        shares[:, 1:] *= plainness[..., None]
        lines = is_drawn * dice.normal(1).sign() * dice.uniform(1, 3, 1)
        return cls(leaves * plainness, marks * dice.uniform(0.3, 1.5, 1), shares, lines)

    def other(self, dice: Dice, share: float) -> "Sensor":
        """For this share of the scenes, a sensor whose tones correlate anywhere from -1 to 1."""
        fresh, is_same = Sensor.draw(dice), ~dice.chance(share, 1)
        angle = dice.uniform(0, math.pi, 1) * ~is_same
        leaves = angle.cos() * self.leaves + angle.sin() * fresh.leaves
        is_kept = dice.uniform(0, 1, _LABELS) < dice.uniform(0.2, 1.2, 1)
        marks = self.marks * dice.normal(1).sign() * dice.log_uniform(0.4, 2, _LABELS)
        marks = marks.where(is_kept, fresh.marks).where(~is_same, self.marks)
        is_shared = dice.chance(0.4, 1 + _TEXTURES, 1) | is_same[..., None]
        lines = self.lines.where(is_same | dice.chance(0.7, 1), fresh.lines)
        return Sensor(leaves, marks, self.shares.where(is_shared, fresh.shares), lines)


class Site(NamedTuple):
    """Where each of B pairs looks: a scene, and a map from a view's plane into it."""

    scene: Tensor
    matrix: Tensor
    origin: Tensor
    bend: Tensor
    scenes: int

    @classmethod
    def draw(cls, dice: Dice, scenes: int = SCENES, zoom: float = 1.0) -> "Site":
        device = dice.generator.device
        order = torch.randperm(max(scenes, dice.count), generator=dice.generator, device=device)
        turn, pitch = dice.uniform(0, 2 * math.pi, 1), zoom * dice.log_uniform(0.6, 2, 1)
        matrix = torch.cat([turn.cos(), turn.sin(), turn.sin(), -turn.cos()], 1) * pitch
        matrix = matrix.view(-1, 2, 2) * dice.log_uniform(0.75, 1.33, 2, 1)
        bend = 3 * dice.normal(2, 1) * dice.chance(0.5, 1, 1)
        origin = dice.uniform(0, SIDE, 2, 1)
        return cls(order[: dice.count] % scenes, matrix, origin, bend, scenes)

    def paint(self, sensor: Sensor, points: Tensor, shape: Shape) -> Tensor:
        """Tones (B, 1, H, W) from points (B, 2, 2H * 2W) of the plane: four samples a pixel."""
        labels, textures = _scenery(self.scenes, points.device)
        spots = self.matrix @ points + self.origin
        spots = spots + self.bend * (spots.flip(1) * (2 * math.pi * 5 / SIDE)).sin()
        spots = spots.unflatten(2, (2 * shape[0], 2 * shape[1]))
        x, y = (spots.floor().int() & (SIDE - 1)).unbind(1)
        places = (self.scene.int().view(-1, 1, 1) * 2 * SIDE + y) * SIDE + x
        leaf, mark = (
            labels.flatten()[start:].index_select(0, places.flatten()).view(len(x), -1).long()
            for start in (0, SIDE**2)
        )
        is_outline = (leaf.roll(1, 1) != leaf.roll(-1, 1)) | (
            leaf.roll(x.shape[2], 1) != leaf.roll(-x.shape[2], 1)
        )
        painted = sensor.leaves.gather(1, leaf).addcmul_(is_outline.float(), sensor.lines)
        tones = torch.stack([painted, sensor.marks.gather(1, mark)], 1)
        leaves, marks = functional.avg_pool2d(tones.unflatten(2, x.shape[1:]), 2).split(1, 1)
        own = leaf.view_as(x)[:, None, ::2, ::2].flatten(2).expand(-1, 1 + _TEXTURES, -1)
        shares = sensor.shares.gather(2, own).unflatten(2, shape)
        grid = (spots[..., ::2, ::2] + spots[..., 1::2, 1::2]).permute(0, 2, 3, 1) / SIDE
        grain = functional.grid_sample(
            textures.expand(len(grid), -1, -1, -1), grid, "bilinear", "reflection", False
        )
        return torch.add(leaves, (shares * torch.cat([marks, grain], 1)).sum(1, keepdim=True))


def photographed(tones: Tensor, dice: Dice, harshness: float | Tensor = 1.0) -> Tensor:
    """Tones as a camera gives them, in [0, 1]: a tone curve, shading, blur and grain."""
    shape = shape_of(tones)
    images = (
        tones * dice.log_uniform(0.5, 2) ** harshness + 0.7 * harshness * dice.normal(1, 1, 1)
    ).sigmoid()
    folded = (images * dice.uniform(3, 7) + dice.uniform(0, 2 * math.pi)).sin() / 2 + 0.5
    images = folded.where(dice.uniform(0, 1) < 0.12 * harshness, images)
    images = images * (0.25 * harshness * dice.uniform(0, 1) * dice.field(4, shape)).exp()
    images = smooth(images, 0.3 + harshness * dice.uniform(0, 1.3) ** 3)
    images = images * dice.log_uniform(0.15, 1).pow(dice.chance(0.3))
    grain = harshness * dice.uniform(0, 0.45) ** 3 * dice.normal(1, *shape)
    return (images + grain * (images + 0.05).sqrt()).clamp(0, 1)


def fixed_pattern(dice: Dice, shape: Shape, share: float) -> Tensor:
    """What a sensor adds to every frame, wherever the scene is: grain, and columns."""
    pattern = dice.normal(1, *shape) + dice.uniform(0, 0.6) * dice.normal(1, 1, shape[1])
    return pattern * dice.log_uniform(0.005, 0.08) * dice.chance(share)
