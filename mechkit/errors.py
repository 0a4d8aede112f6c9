"""The errors that a user can mend."""

import difflib
from collections.abc import Collection


class MechkitError(ValueError):
    """A mistake in the input. The message gives the cause and the remedy."""


class UnreadableImageError(MechkitError):
    """One image could not be read. A batch reports it and goes on."""


def unknown_name(kind: str, name: str, known: Collection[str], note: str = "") -> MechkitError:
    """The error for a name that is not among `known`, suggesting the nearest."""
    nearest = difflib.get_close_matches(name, known, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = ", ".join(sorted(known)) or "(none)"
    return MechkitError(f"Unknown {kind} {name!r}.{guess} Choose from: {choices}. {note}".strip())


def printable(text: str) -> str:
    """A file name may hold escape codes or stray bytes; a terminal must not act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
