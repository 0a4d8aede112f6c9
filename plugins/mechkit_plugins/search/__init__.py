"""The default verifier: embed the query under every pose, and compare with each class at once."""

import torch

from mechkit import Gallery, Grid, MechkitError, References, Tools, Verifier, hookimpl, shape_of
from mechkit_plugins.search.gallery import MAX_POSES, MAX_VIEWS, SearchGallery

_MAX_FEATURE_VALUES = 2**27


class Search(Verifier):
    name = "search"

    def prepare(self, references: References, tools: Tools) -> Gallery:
        embed, mechanism, images = tools.embedding, tools.mechanism, references.images
        if embed is None:
            raise MechkitError("This model has no embedding to search. Use --verifier pairwise.")
        grid = Grid.of(mechanism).fitted(shape_of(images), shape_of(images))
        if mechanism.invertible:
            poses = grid.poses(grid.space.names, MAX_POSES).to(images.device)
            features = embed(images)[None]
        else:
            affordable = _MAX_FEATURE_VALUES // (len(images) * embed(images[:1]).shape[1])
            limit = max(1, min(MAX_VIEWS, affordable))
            poses = grid.poses(grid.space.names, limit).to(images.device)
            rendered = (tools.renderer(images, pose.expand(len(images), -1)) for pose in poses)
            features = torch.stack(list(map(embed, rendered)))
        kept = torch.ones_like(references.classes, dtype=torch.bool)
        return SearchGallery(references, tools, embed, poses, features, kept)


@hookimpl
def mechkit_verifiers() -> list[Verifier]:
    return [Search()]
