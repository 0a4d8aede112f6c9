"""Ink on plain paper, without the paper's shading, specks and ruled lines."""

from mechkit import hookimpl
from mechkit.extend import BackgroundModel, Features
from mechkit_plugins.ink.features import Ink
from mechkit_plugins.ink.sheet import Sheet, is_plain


@hookimpl
def mechkit_features() -> list[Features]:
    return [Ink()]


@hookimpl
def mechkit_backgrounds() -> list[BackgroundModel]:
    return [BackgroundModel("paper", Sheet.of, is_plain)]
