"""The ways in: plain functions, a pytest decorator and, through `run_checks`, `mechkit check`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from mechkit.host import get_mechanism, registry
from mechkit.interfaces import Estimator, Identifier, Learner, Verifier
from mechkit.mechanisms.base import Mechanism
from mechkit.testing import contracts
from mechkit.testing.checks import Check, Outcome
from mechkit.testing.contracts import AsEstimator, AsIdentifier
from mechkit.testing.laws import LAWS

Subject: TypeAlias = Mechanism | AsEstimator | AsIdentifier | Verifier | Learner[Any]


def _checks_for(subject: Subject) -> Sequence[Check[Any]]:
    match subject:
        case Mechanism():
            return LAWS
        case AsEstimator():
            return contracts.ESTIMATOR
        case AsIdentifier():
            return contracts.IDENTIFIER
        case Verifier():
            return contracts.VERIFIER
        case Learner():
            return contracts.LEARNER
    raise TypeError(
        f"Cannot check {subject!r}. Give an instance of a mechanism, verifier or learner, or wrap "
        "a callable in AsEstimator or AsIdentifier."
    )


def _find(subject: str | Subject) -> Subject:
    if not isinstance(subject, str):
        return subject
    for kind in ("learner", "verifier"):
        if subject in registry().names(kind) and subject not in registry().names("mechanism"):
            found: Subject = registry().find(kind, subject)
            return found
    return get_mechanism(subject)


def run_checks(subject: str | Subject) -> list[Outcome]:
    """Run every check, whatever fails. A name may be a mechanism's, a learner's or a verifier's."""
    found = _find(subject)
    return [check.outcome(found) for check in _checks_for(found)]


def _require_all(subject: Subject) -> None:
    failures = [f"{o.check}: {o.message}" for o in run_checks(subject) if o.status == "failed"]
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} failed for {subject!r}:", *failures]))


def check_mechanism(mechanism: str | Mechanism) -> None:
    """Raise one `AssertionError` that lists every law broken, each with a counter-example."""
    _require_all(get_mechanism(mechanism))


def check_estimator(estimator: Estimator, mechanism: str | Mechanism) -> None:
    _require_all(AsEstimator(estimator, mechanism))


def check_identifier(identifier: Identifier) -> None:
    _require_all(AsIdentifier(identifier))


def check_verifier(verifier: Verifier) -> None:
    _require_all(verifier)


def check_learner(learner: Learner[Any]) -> None:
    _require_all(learner)


def parametrize_with_checks(
    subjects: Iterable[str | Subject], expected_failures: Mapping[str, str] | None = None
) -> Any:
    """A pytest decorator for `def test(subject, check): check(subject)`: a case for each check.

    `expected_failures` maps the names of checks that are known to fail to the reason.
    """
    import pytest

    reasons = expected_failures or {}
    return pytest.mark.parametrize(
        ("subject", "check"),
        [
            pytest.param(
                subject,
                check,
                id=f"{getattr(subject, 'name', type(subject).__name__)}-{check.name}",
                marks=[pytest.mark.xfail(reason=reasons[check.name], strict=True)]
                if check.name in reasons
                else [],
            )
            for subject in map(_find, subjects)
            for check in _checks_for(subject)
            if check.applies(subject)
        ],
    )
