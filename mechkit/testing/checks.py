"""A named check, and how a property is searched for its smallest counter-example."""

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import attrs
import hypothesis
from hypothesis import strategies as st
from torch import Tensor

Subject = TypeVar("Subject")
T = TypeVar("T")


class CounterExampleError(AssertionError):
    def __init__(self, cause: Exception, example: object) -> None:
        super().__init__(f"{describe(cause)} Smallest counter-example: {example}")
        self.example = example


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}."


def require(condition: bool | Tensor, message: str) -> None:
    """`assert`, which `python -O` cannot switch off."""
    if not condition:
        raise AssertionError(message)


def require_close(found: Tensor, wanted: Tensor, what: str, tolerance: float = 1e-4) -> None:
    require(found.shape == wanted.shape, f"{what}: the shapes are {found.shape}, {wanted.shape}.")
    gap = float((found - wanted).abs().max())
    require(gap <= tolerance, f"{what}: they differ by up to {gap:.3g}.")


def for_all(examples: st.SearchStrategy[T], holds: Callable[[T], None], count: int = 25) -> None:
    """Try `count` examples, the same ones on every run, and shrink the first that fails."""
    tried: list[T] = []

    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    )
    @hypothesis.given(examples)
    def search(example: T) -> None:
        tried[:] = [example]  # Hypothesis ends by replaying the smallest
        holds(example)

    try:
        search()
    except Exception as error:
        if not tried:
            raise
        raise CounterExampleError(error, tried[0]) from error


@attrs.frozen
class Outcome:
    check: str
    status: Literal["passed", "failed", "not declared"]
    message: str | None = None


@attrs.frozen
class Check(Generic[Subject]):
    """Calling it raises `AssertionError` if the subject breaks it."""

    test: Callable[[Subject], None]
    applies: Callable[[Subject], Any]

    @property
    def name(self) -> str:
        return self.test.__name__

    @property
    def summary(self) -> str:
        return self.test.__doc__ or ""

    def __call__(self, subject: Subject) -> None:
        self.test(subject)

    def outcome(self, subject: Subject) -> Outcome:
        try:
            if not self.applies(subject):
                return Outcome(self.name, "not declared")
            self(subject)
        except Exception as error:
            return Outcome(self.name, "failed", f"{self.summary} {describe(error)}")
        return Outcome(self.name, "passed")


class Checks(list[Check[Subject]]):
    def add(
        self, applies: Callable[[Subject], Any] = lambda _: True
    ) -> Callable[[Callable[[Subject], None]], None]:
        """A decorator that lists a function as a check, named after it."""
        return lambda test: self.append(Check(test, applies))
