"""Local measurements on a canvas: how far each small part of the source is from its place."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.canvas import Canvas
from mechkit.alignment.matches import Matches
from mechkit.cells import CELL, CONTRAST
from mechkit.imaging import TINY, shape_of
from mechkit.interfaces import LocalFeatures
from mechkit.mechanisms.points import lattice
from mechkit.runtime import fast_type

_BLOCKS = 24  # about this many matches a side
_DENSE = 2**18  # pixels
_OVERSHOOT = 1.25  # maps on one grid of cells agree a little too well at no shift
_FAINT = 0.02  # of the mean energy of the edges


class Tracks(NamedTuple):
    """Matches, and (N,) how far each can be believed."""

    matches: Matches
    texture: Tensor
    """From 0 to 1: how surely both images show something there."""
    likeness: Tensor
    """The correlation at the best shift."""
    prominence: Tensor
    """How far that is above the other shifts."""
    extent: float
    sharpness: Tensor
    """The least that the mean correlation falls, two cells from the pose."""


def _places(shape: tuple[int, int], block: int, like: Tensor) -> Tensor:
    """The centres (2, N) of blocks of this many pixels, from the corner."""
    height, width = shape[0] * block, shape[1] * block
    x, y = lattice(shape, (height, width), like)[0]
    return torch.stack([x + width / 2, y + height / 2])


def _texture(energy: Tensor, valid: Tensor) -> Tensor:
    """From each image's edge energy (2, N) in its blocks."""
    usual = (energy * valid).sum(1, keepdim=True) / (valid.sum() + TINY)
    return (energy / (energy + _FAINT * usual + TINY)).amin(0) * valid


def _cost_volume(source: Tensor, target: Tensor, radius: int) -> Tensor:
    """Correlations (S, S, H, W) of maps (D, H, W) at each shift, the same from either side."""
    (height, width), span = shape_of(target), 2 * radius + 1
    rows, others = (maps.to(fast_type(maps.device)).permute(1, 2, 0) for maps in (target, source))
    y, x = (
        torch.arange(-radius, n + radius, device=rows.device).clamp(0, n - 1)
        for n in (height, width)
    )
    others, bands = others[y][:, x], []
    for dy in range(span):  # whole rows by a matrix product, of which a band is kept
        products = rows @ others[dy : dy + height].mT
        bands.append(
            products.as_strided((span, height, width), (1, products.stride(0), width + span))
        )
    volume = torch.stack(bands).float()
    padded = functional.pad(volume, (radius,) * 4, "replicate").contiguous()
    down, across, row, _ = padded.stride()
    strides, start = (down - row, across - 1, row, 1), 2 * radius * (row + 1)
    return (volume + padded.as_strided(volume.shape, strides, start)) / 2


def track_cells(canvas: Canvas, features: LocalFeatures, radius: int) -> Tracks:
    """Correlate local features within `radius` cells, and fit a paraboloid to each peak."""
    source, target = features(CONTRAST * canvas.images)
    pool = max(1, round((target[0].numel()) ** 0.5 / _BLOCKS))
    volume = functional.avg_pool2d(_cost_volume(source, target, radius), pool)
    span, shape = len(volume), shape_of(volume)
    small = functional.avg_pool2d(canvas.images, 2)
    slopes = functional.pad(small.diff(dim=3).square(), (0, 1))
    slopes += functional.pad(small.diff(dim=2).square(), (0, 0, 0, 1))
    # Both images end where the canvas does, which their outermost cells would agree on.
    valid = functional.pad(canvas.valid[..., CELL:-CELL, CELL:-CELL], (CELL,) * 4)
    valid = (2 * functional.avg_pool2d(valid, CELL * pool).flatten() - 1).clamp(min=0)
    texture = _texture(functional.avg_pool2d(slopes, 2 * pool).flatten(1), valid)

    volume = volume.flatten(2).flatten(0, 1).T
    offsets = lattice((span, span), (span, span), volume)[0]
    peak = (volume - 0.003 * offsets.square().sum(0)).argmax(1)  # of a ridge, the nearest point
    y, x = (index.clamp(1, span - 2) for index in (peak // span, peak % span))
    around = torch.arange(-1, 2, device=peak.device)
    near = volume.gather(1, (y * span + x)[:, None] + (around[:, None] * span + around).flatten())
    nw, north, ne, west, centre, east, sw, south, se = near.T
    xx, yy = ((2 * centre - a - b).clamp(min=1e-4) for a, b in ((west, east), (north, south)))
    limit = 0.95 * (xx * yy).sqrt()
    xy = ((ne + sw - nw - se) / 4).clamp(-limit, limit)
    gx, gy = (east - west) / 2, (south - north) / 2
    fraction = torch.stack([yy * gx - xy * gy, xx * gy - xy * gx]) / (xx * yy - xy * xy)
    shifts = CELL * (offsets[:, y * span + x] + (_OVERSHOOT * fraction).clamp(-1, 1))
    texture_in_reach = texture * (y * span + x == peak)
    weight = texture_in_reach * ((xx + yy) / (1.1 - centre)).sqrt()
    places, curvature = _places(shape, CELL * pool, volume), torch.stack([xx, xy, yy])
    matches = canvas.matches(places, shifts, curvature, weight, 0.5 * CELL)
    surface = texture @ volume / (texture.sum() + 1)
    reach = offsets.abs().amax(0)
    sharpness = surface.where(reach <= 1, -1).max() - surface.where(reach >= 2, -1).max()
    return Tracks(matches, texture, centre, centre - volume.mean(1), canvas.extent, sharpness)


def track_patches(canvas: Canvas) -> Tracks:
    """One Lucas-Kanade step in each block, with a gain of its own that may be negative."""
    height, width = canvas.shape
    # On a large canvas, every second row and column tells as much.
    skip = 1 + (height * width > _DENSE)
    count = max(7, round((height * width) ** 0.5 / (1.7 * _BLOCKS * skip)))
    block, images = count * skip, canvas.images[:, 0]
    shape = (height - 3) // block, (width - 3) // block
    # Central differences give steps of the right length on a bilinear image.
    sums = images[:, 1:] + images[:, :-1]
    sums = sums[..., 1:] + sums[..., :-1]

    def blocks_from(y: int, x: int) -> Tensor:
        own = sums[:, y : y + shape[0] * block : skip, x : x + shape[1] * block : skip]
        return own.view(2, shape[0], count, shape[1], count)

    planes = images.new_empty(6, shape[0], count, shape[1], count)
    torch.mul(blocks_from(1, 1), 2, out=planes[:2])
    torch.sub(blocks_from(1, 2), blocks_from(1, 0), out=planes[2:4])
    torch.sub(blocks_from(2, 1), blocks_from(0, 1), out=planes[4:])
    blocks = planes.permute(1, 3, 0, 2, 4).reshape(-1, 6, count * count)
    blocks -= blocks.mean(2, keepdim=True)
    gram = blocks @ blocks.mT
    energy = torch.stack([gram[:, 0, 0], gram[:, 1, 1]]) + TINY
    likeness = gram[:, 0, 1] * energy.prod(0).rsqrt()
    # Both patches get unit energy and one polarity. Their mean slope converges fastest.
    a, b = energy.rsqrt()
    a, o = a * likeness.sign(), torch.zeros_like(a)
    mix = torch.stack([-a, b, o, o, o, o, o, o, a / 2, b / 2, o, o, o, o, o, o, a / 2, b / 2], 1)
    mix = mix.view(-1, 3, 6)
    (error, gx, gy), (_, xx, xy), (_, _, yy) = (mix @ gram @ mix.mT).permute(1, 2, 0)
    damping = 1e-2 * (xx + yy) + TINY
    wide, tall = xx + damping, yy + damping
    shifts = torch.stack([tall * gx - xy * gy, wide * gy - xy * gx]) / (wide * tall - xy * xy)
    left = (error - shifts[0] * gx - shifts[1] * gy).clamp(0, 2)
    valid = (functional.avg_pool2d(canvas.valid[..., 1:-2, 1:-2], block) > 0.99).flatten()
    texture, likeness = _texture(energy, valid), 1 - left / 2
    weight = texture * (xx + yy) / (left + 0.02) * (2 * likeness - 1).clamp(min=0).square()
    places = _places(shape, block, images) + 2 - skip / 2
    matches = canvas.matches(places, shifts, torch.stack([xx, xy, yy]), weight, 1.0)
    boldness = (energy / (energy + energy.mean(1, keepdim=True))).amin(0) * valid
    return Tracks(matches, texture, likeness, boldness, canvas.extent, likeness.new_zeros(()))
