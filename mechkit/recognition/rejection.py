"""How poor a match may be before the query counts as none of the classes.

No fixed limit suits both clean symbols and handwriting, so the references themselves set it.
"""

import attrs
import torch
from torch import Tensor

from mechkit.interfaces import Gallery, References

_ENOUGH_HELD_OUT = 3
_ENOUGH_TO_BELIEVE = 30
_STEEPNESS = 10.0
_CLEARLY_BETTER = 1.0
_LOOK_ALIKE = -2.2  # a symbol with one stroke more may fit as well as this
_RESAMPLING = -2.6  # even an exact copy may fit no better than this


def misfit(score: Tensor) -> Tensor:
    """The logarithm of what a score leaves unexplained, beyond what resampling alone would."""
    return (1.02 - score).log()


@attrs.frozen
class Rejection:
    limit: float
    """The misfit at which a query is as likely as not to belong to its best class."""

    @classmethod
    def calibrate(cls, gallery: Gallery, references: References, trials: int) -> "Rejection":
        """Try references against the other classes and, held out, against their own.

        A query must fit better than strangers do, unless true members fit as poorly.
        """
        images, classes, class_count = references
        order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))
        order = order.to(classes.device)
        is_own = classes[order, None] == torch.arange(class_count, device=classes.device)
        # Hold out up to a third of each class, and never all of it.
        rank, size = is_own.cumsum(0)[is_own], is_own.sum(0)[classes[order]]
        spare = ((rank % 3 == 2) & (size > 1)).nonzero()[:trials, 0]
        held_out = len(spare) >= _ENOUGH_HELD_OUT
        tried = spare if held_out else torch.arange(min(trials, len(order)), device=order.device)
        queries, is_own = images[order[tried]], is_own[tried]
        if held_out:
            gallery = gallery.keeping(
                torch.ones_like(classes).bool().index_fill(0, order[tried], False)
            )
        hypotheses = torch.ones_like(is_own) if held_out else ~is_own
        misfits = misfit(gallery.verify(queries, hypotheses).score)
        own, strangers = misfits[is_own], misfits.masked_fill(is_own, 0).amin(1)
        limit = min(float(strangers.quantile(0.25)) - _CLEARLY_BETTER, _LOOK_ALIKE)
        if held_out and len(own) >= _ENOUGH_TO_BELIEVE:
            limit = max(limit, float(own.quantile(0.97)))
        elif held_out and (is_right := own < strangers).float().mean() >= 0.7:
            # Among so few, one odd member would let every stranger in.
            limit = max(limit, float(own[is_right].max()))
        return cls(max(limit, _RESAMPLING))

    def known(self, misfits: Tensor) -> Tensor:
        """The probability that queries with these best misfits belong to one of the classes."""
        return (_STEEPNESS * (self.limit - misfits)).sigmoid()
