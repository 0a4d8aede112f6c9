"""Ways to describe a canonical view as a unit vector. The references decide which to believe."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.solver import solve
from mechkit.cells import cell_features, centre_window, edge_histograms
from mechkit.imaging import TINY, pixel_centres, resize, shape_of, smooth, with_channels
from mechkit.interfaces import Tools

NEAR, CLOSE = 64, 128
"""The sides at which views are compared."""

_TONES = 12
_HUES = 5
_RARE = 0.2  # of the mean eigenvalue


class Cue(NamedTuple):
    describe: Callable[[Tools, Tensor], Tensor]
    side: int
    """The most that it can use."""
    is_rigid: bool = False
    """Whether it sees views with their slant left in, as it needs no exact pose."""

    def __call__(self, tools: Tools, views: Tensor) -> Tensor:
        """Vectors (B, V, D) for views (B, V, C, H, W)."""
        side = min(self.side, views.shape[-1])
        described = self.describe(tools, resize(views.flatten(0, 1), (side, side)))
        return functional.normalize(described.reshape(*views.shape[:2], -1), dim=2)


def _centred(maps: Tensor) -> Tensor:
    return maps * centre_window(maps).sqrt()


def _appearance(tools: Tools, views: Tensor) -> Tensor:
    assert tools.appearance
    return tools.appearance(views)


def _layout(tools: Tools, views: Tensor) -> Tensor:
    return _centred(cell_features(tools.features, views))


def _edges(_: Tools, views: Tensor) -> Tensor:
    return _centred(edge_histograms(views))


def _texture(tools: Tools, views: Tensor) -> Tensor:
    """Which local features occur together, and roughly where: second-order pooling.

    Its spectrum is flattened, as in MPN-COV (Li and others, 2017), so rare features count too.
    """
    edges = edge_histograms(views)
    strength, shape = edges.norm(dim=1, keepdim=True), shape_of(edges)
    places = pixel_centres(shape, (2, 2), views.device).unflatten(1, shape)
    tones = resize(views.mean(1, keepdim=True), shape)
    parts = cell_features(tools.features, views), tones, places
    cells = torch.cat([edges, *(part * strength for part in parts)], 1)
    # Busy and central parts tell the most.
    cells = (cells * smooth(strength, shape[0] / 13) * centre_window(edges) ** 0.15).flatten(2)
    products = cells @ cells.mT
    ridge = _RARE * products.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1) + TINY
    return solve(products + ridge * torch.eye(cells.shape[1], device=views.device), products)


def _colour(_: Tools, views: Tensor) -> Tensor:
    """The root of a soft histogram of tone, and of one of hue, so that black counts for nothing."""

    def bins(values: Tensor, count: int) -> Tensor:
        centres = torch.arange(count, device=values.device)
        return (1 - (values.clamp(0, 1)[..., None] * (count - 1) - centres).abs()).clamp(min=0)

    red, green, blue = with_channels(views, 3).flatten(2).unbind(1)
    total, window = red + green + blue + TINY, centre_window(views).flatten().sqrt()
    tones = (bins(total / 3, _TONES) * window[:, None]).sum(1)[:, 1:]
    warmth, greenness = (bins(x / total + 0.5, _HUES) for x in (red - blue, green - total / 3))
    hues = (warmth * (window * total / 3)[..., None]).mT @ greenness
    return torch.cat([tones, hues.flatten(1)], 1).sqrt()


CUES = {
    "appearance": Cue(_appearance, NEAR),
    "layout": Cue(_layout, NEAR),
    "edges": Cue(_edges, NEAR),
    "texture": Cue(_texture, CLOSE, is_rigid=True),
    "colour": Cue(_colour, 32, is_rigid=True),
}


def blemish(views: Tensor, references: Tensor) -> Tensor:
    """How far (M,), up to 1, two foregrounds are from differing as two pens would.

    Another pen or focus differs a little all along a stroke. Another symbol differs much, in one
    place or in most.
    """
    side = references.shape[-1]
    both = torch.stack([images.amax(1) for images in (views, references)], 1)
    full = both.flatten(2).topk(side**2 // 64).values[..., -1:, None]
    first, second = smooth((both / (full + TINY)).clamp(max=1), side / 70).flatten(2).unbind(1)
    gaps = (first - second).abs()
    usual = gaps.where(first.maximum(second) > 0.15, torch.nan).nanmedian(1).values
    return (gaps.amax(1) - 4 * usual.nan_to_num()).abs().clamp(max=1)
