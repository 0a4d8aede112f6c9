"""Ink on plain paper, without the paper's shading, specks and ruled lines."""

from mechkit import hookimpl
from mechkit.extend import Features
from mechkit_plugins.ink.features import Ink


@hookimpl
def mechkit_features() -> list[Features]:
    return [Ink()]
