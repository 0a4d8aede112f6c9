"""Property tests for mechanisms, and contract checks for the other parts that plugins supply."""

from mechkit.testing import strategies
from mechkit.testing.checks import Check, Outcome
from mechkit.testing.contracts import AsEstimator, AsIdentifier
from mechkit.testing.laws import LAWS
from mechkit.testing.runner import (
    check_estimator,
    check_identifier,
    check_learner,
    check_mechanism,
    check_verifier,
    parametrize_with_checks,
    run_checks,
)

__all__ = [
    "LAWS",
    "AsEstimator",
    "AsIdentifier",
    "Check",
    "Outcome",
    "check_estimator",
    "check_identifier",
    "check_learner",
    "check_mechanism",
    "check_verifier",
    "parametrize_with_checks",
    "run_checks",
    "strategies",
]
