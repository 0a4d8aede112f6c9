"""Transforming autoencoders (Hinton, Krizhevsky and Wang, 2011), as the `capsule` learner."""

from typing import Any

from mechkit import Learner, hookimpl
from mechkit_plugins.capsule.learner import Capsule


@hookimpl
def mechkit_learners() -> list[Learner[Any]]:
    return [Capsule()]
