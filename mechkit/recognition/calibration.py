"""The references, held out in turn, say which evidence to believe and how far members stray.

Every fit starts from a default that it leaves only as far as its trials demand, so one reference
a class, which allows no trial, gets the defaults.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.recognition.decision import Calibration, Case, joined
from mechkit.recognition.proposer import UPRIGHT_WEIGHT

# Log-odds for each unit of a term: on a plain background, and in clutter.
_CUE_WEIGHTS = {
    "fit": (1.5, 2.0),
    "appearance": (1.0, 10.0),
    "layout": (1.0, 7.0),
    "edges": (1.0, 7.0),
    "texture": (14.0, 0.0),
    "colour": (1.5, 1.0),
    "detail": (0.0, 20.0),
    "pretrained": (3.0, 3.0),
}
_FAMILIARITY = [0.25, 0.15, -0.8, -3.37], [0.15, 0.24, -0.5, -3.5]
_FAMILIARITY_SPREAD = [0.3, 0.3, 1.0, 5.0]
_ADMITTED = 0.04, 0.11  # shares of the strangers: the aim, and the most
_DOUBTED = 0.2  # the share of the members that the aim may cost
_FIT_ALONE = 7.0
_RARITY = 0.5
_SPREAD = 2.0  # how far the trials may readily move a weight
_SPREADS = {"rarity": 0.5, "colour": 4.0, "texture": 4.0, "pretrained": 12.0}
_LEAST_SHARE = 0.25  # members that are unlike each other may still be like their own copies
_SHARED = 0.79  # of the other weights, where a classifier has a say too
_UNTRIED_ERROR = 0.15, 0.35

_FOLDS = 3
_ENOUGH_HELD_OUT = 3
_ENOUGH_TO_BELIEVE = 30
_RIVALS = 32
_CLEARLY_BETTER = 1.0
_LOOK_ALIKE = -2.2  # a symbol with one stroke more may fit as well as this
_RESAMPLING = -2.6  # even an exact copy may fit no better than this
_SPECK = 0.48  # a blemish


class Trials(NamedTuple):
    """References tried as queries: without themselves, and without their whole class."""

    members: Case
    strangers: Case
    truth: Tensor

    @classmethod
    def of(cls, parts: Sequence["Trials"]) -> "Trials":
        def join(cases: Sequence[Case]) -> Case:
            terms, *columns = zip(*cases, strict=True)
            on_cpu = {name: term.cpu() for name, term in joined(terms).items()}
            return Case(on_cpu, *(torch.cat(column).cpu() for column in columns))

        members, strangers, truth = zip(*parts, strict=True)
        return cls(join(members), join(strangers), torch.cat(truth).cpu())

    @property
    def rival_misfits(self) -> Tensor:
        return self.strangers.misfits.where(self.strangers.hypotheses, 0).amin(1)

    @property
    def is_recognised(self) -> Tensor:
        return self.members.misfits.gather(1, self.truth[:, None])[:, 0] < self.rival_misfits

    @property
    def are_telling(self) -> bool:
        """A few that mostly fail show only that members are unlike each other."""
        guesses = torch.stack(list(self.members.terms.values())).argmax(2)
        best = (guesses == self.truth).float().mean(1).max()
        return len(self.truth) >= _ENOUGH_TO_BELIEVE or bool(best >= 0.7)


def folds(classes: Tensor, trials: int, thorough: bool) -> Iterator[Tensor]:
    """Rows to hold out together: as many of each class, and never over half of one."""
    order = classes.argsort(stable=True)
    sizes = classes.bincount()
    rank = torch.empty_like(classes)
    rank[order] = torch.arange(len(classes)) - (sizes.cumsum(0) - sizes)[classes[order]]
    order = rank.argsort(stable=True)
    for fold in range(_FOLDS if thorough else 1):
        rows = order[((rank % _FOLDS == fold) & (sizes[classes] > 1))[order]][:trials]
        if len(rows) < _ENOUGH_HELD_OUT:
            return
        trials -= len(rows)
        yield rows


def calibrated(terms: Collection[str], in_clutter: bool, trials: Trials | None) -> Calibration:
    """Weights for these terms."""
    weights = {name: pair[in_clutter] for name, pair in _CUE_WEIGHTS.items() if name in terms}
    familiarity = _FAMILIARITY[in_clutter] if len(weights) > 1 else None
    if weights.keys() <= {"fit", "pretrained"}:
        weights["fit"] = _FIT_ALONE
    weights["rarity"], error = _RARITY, _UNTRIED_ERROR[in_clutter]
    if trials:
        weights, error = _fitted(weights, trials)
    if "classifier" in terms:
        weights = _with_classifier(weights, error)
    calibration = Calibration(weights, familiarity=familiarity)
    return _with_familiarity(calibration, trials) if trials else calibration


def _fitted(default: dict[str, float], trials: Trials) -> tuple[dict[str, float], float]:
    """The weights that best explain the trials, and the share that they still get wrong."""
    terms = torch.stack([trials.members.terms[name] for name in default], 2)
    # The truth comes first, then its likeliest rivals.
    logits = (terms @ terms.new_tensor([*default.values()])).scatter(
        1, trials.truth[:, None], math.inf
    )
    terms = terms.take_along_dim(logits.topk(min(_RIVALS, logits.shape[1])).indices[..., None], 1)
    spread = [_SPREADS.get(name, _SPREAD) for name in default]
    weights = _logistic(terms, [*default.values()], spread, _LEAST_SHARE)
    is_wrong = (terms @ terms.new_tensor(weights)).argmax(1) > 0
    return dict(zip(default, weights, strict=True)), float(is_wrong.float().mean())


def _with_classifier(weights: dict[str, float], error: float) -> dict[str, float]:
    """The more the rest errs, the less say it has, and the less its poses are worth undoing.

    The trials cannot fit this: they are upright, and the classifier may have learned them.
    """
    as_it_is = min(1.0, (2 * error) ** 2)
    shrunk = {name: _SHARED * (1 - error) * weight for name, weight in weights.items()}
    return shrunk | {"classifier": 1 - as_it_is, "upright": UPRIGHT_WEIGHT * as_it_is}


def _with_familiarity(fitted: Calibration, trials: Trials) -> Calibration:
    """Logistic regression that tells recognised members from strangers."""
    members, strangers, truth = trials
    if fitted.familiarity is None or not strangers.hypotheses.any():
        return fitted
    winners = [fitted.logits(*case[:2]).argmax(1, keepdim=True) for case in (members, strangers)]
    own, others = map(fitted.signs, (members, strangers), winners)
    own = own[winners[0][:, 0] == truth]
    signs = torch.cat([own, -others])
    either = torch.stack([signs, torch.zeros_like(signs)], 1)
    familiarity = _logistic(either, fitted.familiarity, _FAMILIARITY_SPREAD, None)
    if len(own) >= _ENOUGH_TO_BELIEVE:  # to admit a stranger is worse than to doubt a member
        ours, theirs = (x @ x.new_tensor(familiarity) for x in (own, others))
        strict, lenient = (theirs.quantile(1 - share) for share in _ADMITTED)
        familiarity[-1] -= max(0, float(ours.quantile(_DOUBTED).clamp(lenient, strict)))
    return attrs.evolve(fitted, familiarity=familiarity)


def _logistic(
    terms: Tensor, prior: list[float], spread: list[float], least: float | None
) -> list[float]:
    """Multinomial logistic regression for `terms` (N, K, T) whose first class is the right one.

    It has a Gaussian prior, and is solved by projected Newton steps with a line search.
    No weight falls under the share `least` of its prior.
    """
    gaps = (terms - terms[:, :1]).double()
    weights = start = gaps.new_tensor(prior)
    floor = start - math.inf if least is None else least * start
    stiffness, lengths = gaps.new_tensor(spread) ** -2, 0.5 ** torch.arange(8.0)[:, None]
    for _ in range(12):
        shares = (gaps @ weights).softmax(1)[..., None]
        means = (shares * gaps).sum(1)
        slope = means.sum(0) + stiffness * (weights - start)
        curvature = ((shares * gaps).mT @ gaps).sum(0) - means.T @ means
        free = (weights > floor) | (slope < 0)
        normal = curvature * (free & free[:, None]) + stiffness.diag()
        tried = weights - functional.pad(lengths, (0, 0, 0, 1)) * normal.inverse().mv(slope * free)
        tried = tried.clamp(min=floor)
        losses = (gaps @ tried.T).logsumexp(1).sum(0) + (tried - start).square() @ stiffness / 2
        weights = tried[losses.argmin()]
    return weights.tolist()


def with_limits(
    calibration: Calibration, strangers: Tensor, trials: Trials | None, sees_blemishes: bool
) -> Calibration:
    """A query must fit better than `strangers` do, unless true members fit as poorly.

    Where blemishes show, they tell a stranger from the same thing in another hand.
    """
    misfit_limit = min(float(strangers.quantile(0.25)) - _CLEARLY_BETTER, _LOOK_ALIKE)
    limits = torch.tensor([max(misfit_limit, _RESAMPLING), _SPECK])
    if trials:
        columns = torch.stack([trials.members.misfits, 1.3 * trials.members.blemishes], 2)
        own = columns[torch.arange(len(columns)), trials.truth]
        if len(own) >= _ENOUGH_TO_BELIEVE:
            limits = limits.maximum(own.quantile(0.97, 0))
        elif trials.is_recognised.float().mean() >= 0.7:
            # Among so few, one odd member would let every stranger in.
            limits = limits.maximum(own[trials.is_recognised].amax(0))
    misfit_limit, blemish_limit = limits.tolist()
    return attrs.evolve(
        calibration,
        misfit_limit=None if sees_blemishes else misfit_limit,
        blemish_limit=blemish_limit if sees_blemishes else None,
    )
