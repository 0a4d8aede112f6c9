"""Settles close contests. A span knows only its own class; this also knows what tells two apart."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

_SHARPNESS = 1.5
_RIDGE = 0.03
_MOST_REFERENCES = 3000
_LEAST_OF_A_CLASS = 3


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    return (first @ second.T).sub_(1).mul_(_SHARPNESS).exp_()


@attrs.frozen
class Arbiter:
    """Kernel ridge regression from the references' features to their classes."""

    features: Tensor
    weights: Tensor
    """(K, N)"""

    @classmethod
    def of(cls, features: Tensor, members: list[Tensor]) -> "Arbiter | None":
        """None if a class has too few references to learn from."""
        members = [rows[: _MOST_REFERENCES // len(members)] for rows in members]
        if min(map(len, members)) < _LEAST_OF_A_CLASS:
            return None
        features = features[torch.cat(members)]
        classes = torch.cat([torch.full_like(rows, k) for k, rows in enumerate(members)])
        gram = _kernel(features, features)
        gram.diagonal().add_(_RIDGE)
        wanted = functional.one_hot(classes).to(features.dtype)
        return cls(features, torch.cholesky_solve(wanted, torch.linalg.cholesky(gram)).T)

    def __call__(self, views: Tensor, classes: Tensor) -> Tensor:
        """About 1 for each of `views` (M, D) that is of its class in (M,), and 0 for the others."""
        return (_kernel(views, self.features) * self.weights[classes]).sum(1)
