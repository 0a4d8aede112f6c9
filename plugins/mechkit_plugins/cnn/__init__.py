"""The networks of InterpretNet (Kang, Jia and He, 2023), as learners."""

from typing import Any

from mechkit import Learner, hookimpl
from mechkit_plugins.cnn.learner import CnnPair, CnnSingle, Siamese


@hookimpl
def mechkit_learners() -> list[Learner[Any]]:
    return [CnnPair(), Siamese(), CnnSingle()]
