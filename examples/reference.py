"""Write the API reference from the docstrings: `python -m examples.reference`."""

import inspect
from pathlib import Path

import mechkit
import mechkit.extend
import mechkit.testing

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """# API reference

`python -m examples.reference` writes this page from the docstrings. The source has the types.
Images are tensors `(B, C, H, W)`, and parameters `(B, P)`.
"""


def signature(thing):
    """Names and plain defaults, which read the same in every release of Python and torch."""
    shown = []
    for p in inspect.signature(thing).parameters.values():
        is_plain = p.default is p.empty or isinstance(p.default, str | int | float | None)
        if p.name != "self":
            shown.append(p.replace(annotation=p.empty, default=p.default if is_plain else ...))
    return str(inspect.Signature(shown)).replace("=Ellipsis", "=...")


def described(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if text.startswith(f"{thing.__name__}(") else text  # a named tuple's own


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mechkit")


def members(kind):
    """A line for each public method and property."""
    for name in dir(kind):
        own = inspect.getattr_static(kind, name)
        function = getattr(own, "fget", None) or getattr(own, "__func__", own)
        is_public = not name.startswith("_") or name == "__call__"
        if is_public and inspect.isfunction(function) and is_ours(function):
            call = "" if isinstance(own, property) else signature(getattr(kind, name))
            text = " ".join(described(function).split())
            yield f"- `{name}{call}`" + f": {text}" * bool(text)


def entry(name, thing):
    if not inspect.isclass(thing):
        return [f"### {name}", f"`{name}{signature(thing)}`", described(thing)]
    is_made = is_ours(thing.__init__) or hasattr(thing, "_fields")
    is_made = is_made and not inspect.isabstract(thing)
    notes = described(thing.__init__) if is_ours(thing.__init__) else ""
    return [
        f"### {name}",
        f"`{name}{signature(thing)}`" if is_made else "",
        described(thing),
        "" if notes.startswith("Method generated") else notes,
        "\n".join(members(thing)),
    ]


def page():
    parts, seen = [HEAD.strip()], set()
    for module in (mechkit, mechkit.extend, mechkit.testing):
        things = {
            n: getattr(module, n) for n in sorted(set(module.__all__) - seen, key=str.swapcase)
        }
        seen |= things.keys()
        ours = {
            name: thing
            for name, thing in things.items()
            if (inspect.isclass(thing) or inspect.isroutine(thing)) and is_ours(thing)
        }
        parts.append(f"## {module.__name__}")
        if others := [f"`{name}`" for name in things if name not in ours]:
            parts.append(f"Constants and types: {', '.join(others)}.")
        parts += [part for name, thing in ours.items() for part in entry(name, thing) if part]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
