"""InterpretNet's verifier: estimate, reconstruct and match against every reference in turn."""

import attrs
import torch
from torch import Tensor

from mechkit import Evidence, Gallery, References, Tools, Verifier, hookimpl

_PAIRS_AT_ONCE = 1024


@attrs.frozen
class _PairwiseGallery:
    references: References
    tools: Tools
    kept: Tensor

    def keeping(self, kept: Tensor) -> Gallery:
        return attrs.evolve(self, kept=kept)

    def verify(self, queries: Tensor, hypotheses: Tensor) -> Evidence:
        _, classes, class_count = self.references
        members = classes == torch.arange(class_count, device=classes.device)[:, None]
        found = []
        for rows in torch.arange(len(queries)).split(max(1, 16 * _PAIRS_AT_ONCE // len(classes))):
            tested = hypotheses[rows][:, classes] & self.kept
            scores = queries.new_zeros(tested.shape)
            params = queries.new_zeros(*tested.shape, len(self.tools.mechanism.space))
            for pairs in tested.nonzero().split(_PAIRS_AT_ONCE):
                query, reference = pairs.unbind(1)
                match = self._match(self.references.images[reference], queries[rows][query])
                params[query, reference], scores[query, reference] = match
            best = scores[:, None].where(members & self.kept, -1).max(2)
            found.append(
                (
                    best.indices,
                    params.take_along_dim(best.indices[..., None], 1),
                    best.values.clamp(min=0),
                )
            )
        return Evidence(*map(torch.cat, zip(*found, strict=True)))

    def _match(self, references: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        tools = self.tools
        if tools.estimator is None:
            params = tools.mechanism.space.identity(queries.device).expand(len(queries), -1)
            return params, tools.identifier(references, queries)
        params = tools.estimator(references, queries).params[:, 0]
        return params, tools.identifier(tools.renderer(references, params), queries)


class Pairwise(Verifier):
    """Takes any estimator and identifier. With no estimator, it matches references as they are."""

    name = "pairwise"
    calibration_trials = 30

    def prepare(self, references: References, tools: Tools) -> Gallery:
        kept = torch.ones_like(references.classes, dtype=torch.bool)
        return _PairwiseGallery(references, tools, kept)


@hookimpl
def mechkit_verifiers() -> list[Verifier]:
    return [Pairwise()]
