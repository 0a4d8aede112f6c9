"""The paper that a collection of symbols lies on, and the ink of each image on it."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from mechkit.extend import TINY, Foreground, mean_side, reduced, shape_of
from mechkit_plugins.ink.clutter import cleanings
from mechkit_plugins.ink.paper import Paper

_WORKING_SIDE = 256
_ENOUGH_INK = 250  # pixels, for a symbol's shape to show
_LARGEST_SIDE = 1536
_MOST_OUTLINE = 40  # sides of the image


def _tones(image: Tensor) -> Tensor:
    """Grey (H, W), stretched from 0 to 1."""
    grey = image[0].mean(0)
    return (grey - grey.min()) / (grey.max() - grey.min()).clamp(min=TINY)


def _inked(strokes: Tensor, least: float) -> Tensor:
    return strokes.amax(1) > least * strokes.amax((1, 2, 3))[:, None, None]


def is_plain(images: Tensor) -> Tensor:
    """A spotless ground is paper. So is a grainy one that surrounds and outweighs its ink."""
    small = reduced(images, 64)
    paper = Paper.fit(small)
    is_spotless = paper.roughness < 0.003
    inked = _inked(paper.ink(small).abs(), 0.1).float().mean((1, 2))
    return is_spotless | ((paper.bare_border > 0.95) & (inked < 0.25))


def _is_page(image: Tensor) -> bool:
    """Whether it holds too many marks to be one symbol."""
    tones = _tones(reduced(image, _WORKING_SIDE))
    edges = (tones.diff(dim=0).abs() > 0.2).sum() + (tones.diff(dim=1).abs() > 0.2).sum()
    return min(tones.shape) > 128 and bool(edges > _MOST_OUTLINE * mean_side(shape_of(tones)))


@attrs.frozen(eq=False)
class Sheet:
    colour: Tensor
    """(C, 1, 1)"""
    polarity: float
    """1 where the ink is lighter than the paper, and -1 where it is darker."""

    @classmethod
    def of(cls, references: Sequence[Tensor]) -> "Sheet | None":
        """The usual paper of references, each (1, C, H, W), or None if they are scenes."""
        if sum(map(_is_page, references)) > len(references) / 2:
            return None
        references = [reduced(image, 64) for image in references]
        papers, tones = list(map(Paper.fit, references)), list(map(_tones, references))
        is_two_tone = torch.stack([((t - 0.5).abs() > 0.3).float().mean() > 0.75 for t in tones])
        if (torch.cat([paper.is_plain for paper in papers]) | is_two_tone).float().mean() < 0.7:
            return None
        sure = [paper for paper in papers if paper.has_margin]
        if len(sure) < 0.3 * len(papers):
            # Cropped to their ink, they are taken as dark on light unless mostly edged in dark.
            edges = torch.stack([torch.cat([t[0], t[-1], t[:, 0], t[:, -1]]).mean() for t in tones])
            sure = [Paper.flat(image, 1 if edges.mean() < 0.28 else -1) for image in references]
        colour = torch.cat([paper.surface((1, 1)) for paper in sure]).median(0).values
        return cls(
            colour.clamp(0, 1), float(torch.cat([paper.polarity for paper in sure]).median())
        )

    def restore(self, foregrounds: Tensor) -> Tensor:
        paper = self.colour
        return paper + foregrounds * torch.where(paper.mean() < 0.5, 1 - paper, -paper)

    def remove(
        self, images: Tensor, alternatives: bool, side: float = _WORKING_SIDE
    ) -> list[list[Foreground]]:
        """For each image, the ways to read its ink, the likeliest first."""
        pixels = reduced(images, side)
        paper = Paper.fit(pixels)
        strokes = paper.strokes(pixels)
        ways = cleanings(strokes, alternatives)

        # Where ink or a rotation's fill covers the border, the fit takes that for the paper.
        inked = _inked(strokes, 0.3)
        is_crowded = ~paper.has_margin | (inked.float().mean((1, 2)) > 0.35)
        darkest, lightest = pixels.mean(1).flatten(1).aminmax(dim=1)
        tone = (paper.surface((1, 1)).mean((1, 2, 3)) - darkest) / (lightest - darkest + TINY)
        is_rough = ~paper.has_margin & ((paper.roughness > 0.05) | ((tone - 0.5).abs() < 0.2))
        is_doubtful = (
            is_rough | (paper.bare_border < 0.6) | (is_crowded & (paper.polarity != self.polarity))
        )
        for row in is_doubtful.cpu().nonzero()[:, 0].tolist():
            image = pixels[row, None]
            [flat] = cleanings(Paper.flat(image, self.polarity).strokes(image), alternatives)
            ways[row] = flat + ways[row] if alternatives else flat

        # A small symbol on a large page needs a closer look.
        if side < min(_LARGEST_SIDE, mean_side(shape_of(images))):
            for row in (inked.sum((1, 2)) < _ENOUGH_INK).nonzero()[:, 0].tolist():
                [ways[row]] = self.remove(images[row, None], alternatives, 2.5 * side)
        return ways
