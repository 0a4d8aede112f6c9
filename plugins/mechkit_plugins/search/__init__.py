"""The default verifier: embed the query in its likely poses, and compare it with every class."""

import math

import torch
from torch import Tensor

from mechkit import (
    Embedding,
    Gallery,
    Grid,
    MechkitError,
    References,
    Tools,
    Verifier,
    hookimpl,
    restyle,
    shape_of,
)
from mechkit_plugins.search.gallery import SearchGallery
from mechkit_plugins.search.survey import MOST_VIEWS

_MOST_POSES = 2048
_FEW = 64
_ALIKE = 0.95
_MOST_FEATURE_VALUES = 2**27
_VARIANTS_OF_A_CLASS = 256
_WEIGHT_OF_VARIANTS = 16  # of a class's together, in references
_SMALL_CLASS = 32
_MOST_VARIANTS = 4096


def _with_variants(references: References, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The images, then restyled copies of those in small classes; their owners; their weights."""
    images, classes, class_count = references
    allowed = min(most, _MOST_VARIANTS // class_count)
    sizes = classes.bincount()[classes]
    copies = allowed // sizes
    copies = copies.where((copies > 1) & (sizes <= _SMALL_CLASS), 0)
    own = torch.arange(len(images), device=images.device)
    copied = own.repeat_interleave(copies)
    if len(copied):  # drawn on the CPU, to be the same on any device
        variants = restyle(images[copied].cpu(), torch.Generator().manual_seed(0))
        images = torch.cat([images, variants.to(images.device)])
    weights = torch.cat(
        [torch.ones_like(own), (copies * sizes)[copied] / _WEIGHT_OF_VARIANTS]
    ).rsqrt()
    return images, torch.cat([own, copied]), weights[:, None]


def _has_look_alikes(references: References, embed: Embedding) -> bool:
    """Whether classes differ so little that a variant, or a pose off the grid, would hide it."""
    features, classes = embed(references.images[: 2 * _FEW]), references.classes[: 2 * _FEW]
    likeness = features @ features.T
    return bool((likeness * (classes[:, None] != classes)).amax(1).median() > _ALIKE)


class Search(Verifier):
    name = "search"

    def suitability(self, tools: Tools, count: int, in_clutter: bool) -> float:
        grid = Grid.of(tools.mechanism)
        # So many poses are covered only thinly, and a few references can each be aligned in full.
        is_thin = math.prod(grid.counts(grid.space.names)) > _MOST_POSES and count <= _FEW
        return 1 if tools.embedding and not is_thin else -1

    def prepare(self, references: References, tools: Tools) -> Gallery:
        embed, mechanism = tools.embedding, tools.mechanism
        if embed is None:
            raise MechkitError("This model has no embedding to search. Use --verifier pairwise.")
        is_close = mechanism.invertible and _has_look_alikes(references, embed)
        images, owners, weights = _with_variants(
            references, 0 if is_close else _VARIANTS_OF_A_CLASS
        )
        grid = Grid.of(mechanism).fitted(shape_of(images), shape_of(images))
        if mechanism.invertible:
            features = embed(images)[None]
            poses = grid.poses(grid.space.names, _MOST_POSES).to(images.device)
            if is_close and 2 * len(poses) < MOST_VIEWS:
                wide = [
                    n for n, steps in zip(grid.space.names, grid.steps, strict=True) if steps > 1
                ]
                poses = grid.poses(wide, MOST_VIEWS, density=2.5).to(images.device)
        else:
            affordable = _MOST_FEATURE_VALUES // (len(images) * embed(images[:1]).shape[1])
            limit = max(1, min(MOST_VIEWS, affordable))
            poses = grid.poses(grid.space.names, limit).to(images.device)
            rendered = (tools.renderer(images, pose.expand(len(images), -1)) for pose in poses)
            features = torch.stack(list(map(embed, rendered)))
        kept = torch.ones_like(references.classes, dtype=torch.bool)
        return SearchGallery(references, tools, embed, poses, features.mul_(weights), owners, kept)


@hookimpl
def mechkit_verifiers() -> list[Verifier]:
    return [Search()]
