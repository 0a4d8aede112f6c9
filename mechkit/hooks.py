"""The hooks that a plugin may implement. Each returns a list of named objects."""

from collections.abc import Iterable
from typing import Any

import pluggy

from mechkit.interfaces import (
    BackgroundModel,
    DataSource,
    EmbeddingSource,
    EstimatorSource,
    Features,
    Learner,
    Verifier,
)
from mechkit.mechanisms.base import Transformation

hookspec = pluggy.HookspecMarker("mechkit")
hookimpl = pluggy.HookimplMarker("mechkit")


@hookspec
def mechkit_mechanisms() -> Iterable[Transformation]:  # type: ignore[empty-body]
    """Mechanisms, and any other transformations that can be trained on."""


@hookspec
def mechkit_learners() -> Iterable[Learner[Any]]:  # type: ignore[empty-body]
    """Learners, with their default settings."""


@hookspec
def mechkit_verifiers() -> Iterable[Verifier]:  # type: ignore[empty-body]
    """Verifiers for the recognition engine."""


@hookspec
def mechkit_data_sources() -> Iterable[DataSource]:  # type: ignore[empty-body]
    """Named collections of images."""


@hookspec
def mechkit_embeddings() -> Iterable[EmbeddingSource]:  # type: ignore[empty-body]
    """Pretrained embeddings for recognition."""


@hookspec
def mechkit_backgrounds() -> Iterable[BackgroundModel]:  # type: ignore[empty-body]
    """Ways to take the plain ground from under what is to be recognised."""


@hookspec
def mechkit_features() -> Iterable[Features]:  # type: ignore[empty-body]
    """Ways to show pairs to the search."""


@hookspec
def mechkit_estimators() -> Iterable[EstimatorSource]:  # type: ignore[empty-body]
    """More proposers of poses."""
