"""Families of look-alike things made from noise, and poor photographs of them."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from mechkit import resize, smooth
from mechkit.extend import lattice
from mechkit_plugins.matcher.scenes import Dice
from mechkit_plugins.noise import figures, scenes

SIDE = 48
FAMILY = 8
_DRAWN = 56  # a thing's side before it is photographed
_MARKS = 3
_STOCK = 4096


@functools.lru_cache(maxsize=2)
def _stock(device: torch.device) -> tuple[Tensor, Tensor]:
    """Figures and coloured grounds, the same on every call."""
    generator = torch.Generator(device).manual_seed(0)
    return figures(_STOCK, 32, generator), scenes(_STOCK // 8, SIDE, generator)


def _picked(stock: Tensor, dice: Dice) -> Tensor:
    return stock[dice.uniform(0, len(stock) - 1, 1)[:, 0].long()]


def _for_all(values: Tensor) -> Tensor:
    """What was drawn for each family, for both drawings of each member."""
    return values.repeat_interleave(FAMILY, 0).repeat(2, 1, 1, 1)


def _plane(side: int, like: Tensor) -> Tensor:
    """x and y (1, 2, side, side), from -1 to 1."""
    return lattice((side, side), (2, 2), like).view(1, 2, side, side)


def _read(images: Tensor, points: Tensor, padding: str = "zeros") -> Tensor:
    return functional.grid_sample(images, points.permute(0, 2, 3, 1), "bilinear", padding, False)


def _turned(points: Tensor, angle: Tensor) -> Tensor:
    x, y = points.split(1, 1)
    return torch.cat([angle.cos() * x + angle.sin() * y, angle.cos() * y - angle.sin() * x], 1)


def _paint(dice: Dice) -> Tensor:
    """A colour (B, 3, 1, 1), often near black or white."""
    tone = dice.uniform(-0.4, 1.4).clamp(0.03, 0.97)
    return dice.uniform(-0.1, 1.1, 3, 1, 1).clamp(0.03, 0.97).where(dice.chance(0.5), tone)


def draw_things(count: int, generator: torch.Generator) -> Tensor:
    """Colour and opacity (2 * count, 4, H, W): each thing, and then as another maker draws it.

    A family shares an outline, its colours and some of its marks.
    """
    kin, each, makers = (Dice(n, generator) for n in (count // FAMILY, count, 2 * count))
    stock, grounds = _stock(generator.device)
    plane, shape = _plane(_DRAWN, stock), (_DRAWN, _DRAWN)
    freedom = makers.uniform(-0.4, 1.2).clamp(min=0)

    def varied(*shape: int) -> Tensor:
        return freedom * makers.normal(*shape)

    # The outline is a regular polygon, with so many corners at times that it is round.
    sector = 2 * math.pi / kin.log_uniform(3, 6).floor().where(kin.chance(0.55), 24)
    x, y = _turned(plane, kin.uniform(0, 2 * math.pi)).split(1, 1)
    reach = x.hypot(y) * (torch.atan2(y, x) % sector - sector / 2).cos() / (sector / 2).cos() ** 0.6
    reach = _for_all(reach / kin.uniform(0.7, 1) + 0.12 * kin.chance(0.25) * kin.field(4, shape))
    rim = _for_all(kin.uniform(0.62, 1.05)) + 0.04 * varied(1, 1, 1)
    body, face = (((edge - reach) * 24).clamp(0, 1) for edge in (1, rim))
    ground = _paint(kin).lerp(resize(_picked(grounds, kin), shape), 1.0 * kin.chance(0.1))
    tint = 0.25 * makers.chance(0.15) * makers.normal(3, 1, 1)
    colours, ink = _for_all(_paint(kin)).lerp(_for_all(ground) + tint, face), _paint(kin)
    is_faint = (ink - ground.mean((2, 3), True)).abs().mean(1, True) < 0.3
    ink = _for_all((ground.mean((1, 2, 3), True) < 0.5).float().where(is_faint, ink))
    room, centre = kin.log_uniform(0.33, 0.75), 0.08 * kin.normal(2, 1, 1)
    bend = 0.025 * freedom * torch.cat([makers.field(7, shape) for _ in "xy"], 1)
    inner = plane * (0.1 * varied(1, 1, 1)).exp() + 0.03 * varied(2, 1, 1) + bend
    boldness = _for_all(kin.uniform(0.25, 0.55)) + 0.1 * varied(1, 1, 1).clamp(-1.2, 2)
    for number in range(_MARKS):
        is_own = each.chance(0.4) | (number == 0)
        figure = _picked(stock, each).repeat(2, 1, 1, 1)
        figure = figure.where(is_own.repeat(2, 1, 1, 1), _for_all(_picked(stock, kin)))
        figure = smooth(figure, _for_all(kin.uniform(0.7, 1.5)))
        figure = figure / figure.amax((2, 3), True).clamp(min=0.1)
        place = _for_all(centre + (0.5 * room * kin.normal(2, 1, 1)).clamp(-0.3, 0.3))
        size = _for_all(room * kin.log_uniform(0.6, 1.4, 2, 1, 1))
        shown = _for_all(kin.chance(0.5)) | (number == 0)
        mark = (5 * (_read(figure, (inner - place) / size) - boldness) + 0.5).clamp(0, 1)
        colours = colours.lerp(ink, mark * shown * face)
    return torch.cat([(colours + 0.05 * varied(3, 1, 1)).clamp(0, 1), body], 1)


def photographed(things: Tensor, generator: torch.Generator) -> Tensor:
    """Views (B, 3, SIDE, SIDE) on clutter: a little out of pose, badly lit, blurred and grainy."""
    dice, shape = Dice(len(things), generator), (SIDE, SIDE)
    stock, grounds = _stock(generator.device)
    plane, harshness = _plane(SIDE, things), dice.uniform(-0.2, 1.2).clamp(0, 1)
    bend = torch.cat([dice.field(4, shape) for _ in "xy"], 1) * dice.uniform(0, 0.04)
    points = _turned(plane, 0.06 * dice.normal(1, 1, 1)) * (0.05 * dice.normal(2, 1, 1)).exp()
    colours, opacity = _read(things, points + bend + 0.025 * dice.normal(2, 1, 1)).split(3, 1)
    behind = (_picked(grounds, dice) + 0.5 * dice.normal(1, 1, 1) * _picked(grounds, dice).mT).abs()
    images = behind.lerp(_paint(dice), 1.0 * dice.chance(0.3)).lerp(colours, opacity)
    # Something in front of it, or its shadow.
    cover = _read(_picked(stock, dice), (plane - dice.normal(2, 1, 1)) * dice.log_uniform(0.4, 2))
    images = images.lerp(images * dice.uniform(-0.5, 0.8).clamp(min=0), cover * dice.chance(0.3))
    # Light spreads before the sensor saturates, which thins dark strokes or light ones.
    gamma = dice.log_uniform(0.5, 3)
    light = (images + 0.02) ** gamma
    light = light * (harshness * (0.35 * dice.field(3, shape) + 0.15 * dice.normal(3, 1, 1))).exp()
    shake = 0.05 * harshness * dice.chance(0.3) * dice.normal(2, 1, 1)
    light = (
        light + _read(light, plane + shake, "border") + _read(light, plane - shake, "border")
    ) / 3
    blur = 0.3 + harshness * dice.uniform(0, 1.5)
    images = smooth(light, blur) ** (dice.log_uniform(0.7, 1.4) / gamma)
    images = images.lerp(images.mean(1, True), harshness * dice.uniform(0, 0.9))
    grain = smooth(dice.normal(1, *shape) + 0.5 * dice.normal(3, *shape), 0.5 * blur + 0.2)
    images = images + grain * blur * harshness * dice.uniform(0, 0.35) ** 2
    return (images * dice.uniform(0.6, 1.8).clamp(min=1)).clamp(0, 1)
