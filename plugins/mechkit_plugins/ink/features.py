"""Pairs of symbols on plain paper, shown to the search as their ink alone."""

from torch import Tensor

from mechkit.extend import Features
from mechkit_plugins.ink.clutter import without_clutter
from mechkit_plugins.ink.paper import Paper


class Ink(Features):
    name = "ink"
    unbounded = True

    def __call__(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        source = Paper.fit(sources)
        rows = source.has_margin.nonzero()[:, 0]
        source, target = source.select(rows), Paper.fit(targets[rows])
        kept = (target.bare_border >= 0.7).nonzero()[:, 0]
        first, second = (
            without_clutter(paper.select(kept).ink(images[rows[kept]]))
            for paper, images in ((source, sources), (target, targets))
        )
        return rows[kept], first, second
