"""The command line: a thin shell over the public calls, which it imports only when they run."""

from mechkit.cli.commands import main

__all__ = ["main"]
