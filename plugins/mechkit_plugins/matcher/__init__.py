"""The default learner: a small convolutional embedding, trained contrastively."""

from typing import Any

from mechkit import Learner, hookimpl
from mechkit_plugins.matcher.learner import Matcher


@hookimpl
def mechkit_learners() -> list[Learner[Any]]:
    return [Matcher()]
