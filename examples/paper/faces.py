"""Cartoon faces made of four parts, each with a pose of its own: a 3x3 similarity matrix.

Lengths are in half-sides of the image, from its centre, with y down.
"""

import itertools
import math

import torch
from torch.nn import functional

from mechkit import affine_matrix

SIDE = 48
SIZES = (0.65, 1.3)
# Pen strokes through these points. No part looks the same when turned, so each has a heading.
STROKES = {
    "open eye": [[(-5, -3), (0, -5), (5, -3)], [(-1, 2), (0, 1), (1, 2), (0, 3), (-1, 2)]],
    "winking eye": [[(4, -4), (-4, 0), (4, 4)]],
    "nose": [[(0, -5), (0, 4)], [(-4, 4), (4, 4)]],
    "mouth": [[(-6, -2), (-4, 1), (0, 3), (4, 1), (6, -2), (-6, -2)]],
}
PLACES = [(-0.28, -0.33), (0.28, -0.33), (0.0, -0.02), (0.0, 0.4)]
PART_SIZE = 0.27  # half the side of a part's picture, in a face of size 1


def _picture(strokes):
    lines = [torch.tensor(line).float() for s in strokes for line in itertools.pairwise(s)]
    dots = torch.cat([a.lerp(b, torch.linspace(0, 1, 20)[:, None]) for a, b in lines])
    pixels = torch.cartesian_prod(*2 * [torch.arange(-8.0, 9)]).flip(1)
    return (1.6 - torch.cdist(pixels, dots).amin(1)).clamp(0, 1).view(17, 17)


PICTURES = torch.stack([_picture(strokes) for strokes in STROKES.values()])


def similarity(cos, sin, places):
    """Poses (..., 3, 3) from a heading whose length is the size, and places (..., 2)."""
    return affine_matrix(cos, -sin, sin, cos, *places.unbind(-1))


def place(pictures, poses):
    """Layers (B, K, SIDE, SIDE): each of K pictures, which span -1 to 1, in its pose."""
    centres = (2 * torch.arange(SIDE, device=poses.device) + 1) / SIDE - 1
    x, y, origin = torch.linalg.inv_ex(poses).inverse[..., None, None, :2, :].unbind(-1)
    grid = x * centres[:, None] + (y * centres[:, None, None] + origin)
    layers = functional.grid_sample(
        pictures[:, None], grid.transpose(0, 1).flatten(1, 2), align_corners=False
    )
    return layers.view(len(pictures), -1, SIDE, SIDE).transpose(0, 1)


def paint(poses):
    """Images (B, 1, SIDE, SIDE) of the parts in poses (B, 4, 3, 3)."""
    return place(PICTURES.to(poses), poses).amax(1, keepdim=True)


def random_poses(shape, generator, degrees=180, sizes=SIZES, reach=0.0):
    unit = torch.rand(4, *shape, generator=generator, device=generator.device)
    angle = math.radians(degrees) * (2 * unit[0] - 1)
    size = sizes[0] * (sizes[1] / sizes[0]) ** unit[1]
    places = reach * (2 * unit[2:].movedim(0, -1) - 1)
    return similarity(size * angle.cos(), size * angle.sin(), places)


def strewn(count, generator):
    """Poses (count, 4, 3, 3) of parts thrown down independently."""
    sizes = [PART_SIZE * size for size in (0.9 * SIZES[0], 1.1 * SIZES[1])]
    return random_poses((count, len(PLACES)), generator, sizes=sizes, reach=0.75)


def faces(count, generator, fault=None):
    """Images of faces, no two alike, at any angle; and their poses.

    With the fault `scrambled`, parts change places. With `turned`, one turns by 90° or more.
    """
    device, parts = generator.device, len(PLACES)
    places = torch.tensor(PLACES, device=device).expand(count, -1, -1)
    angles = torch.zeros(count, parts, device=device)
    if fault == "scrambled":
        orders = torch.tensor(list(itertools.permutations(range(parts)))[1:], device=device)
        chosen = torch.randint(len(orders), (count,), generator=generator, device=device)
        places = places[0, orders[chosen]]
    if fault == "turned":
        chosen = torch.randint(parts, (count, 1), generator=generator, device=device)
        turn = torch.rand(count, 1, generator=generator, device=device)
        angles.scatter_(1, chosen, math.pi * (0.5 + turn))
    layout = similarity(PART_SIZE * angles.cos(), PART_SIZE * angles.sin(), places)
    quirks = random_poses((count, parts), generator, 5, (0.95, 1.05), reach=0.08)
    whole = random_poses((count,), generator, reach=0.15)
    return paint(whole[:, None] @ layout @ quirks), whole
