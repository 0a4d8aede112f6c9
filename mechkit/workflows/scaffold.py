"""Write the package of a new plugin."""

import re
from pathlib import Path

from mechkit.errors import MechkitError
from mechkit.host import DISTRIBUTION, plugins
from mechkit.reports.templates import fill
from mechkit.runtime import PathLike


def new_plugin(name: str, out: PathLike | None = None) -> Path:
    """Write an installable package with a working mechanism into `out`, by default `./NAME`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name):
        raise MechkitError(
            f"Cannot name a plugin {name!r}. Use a letter, then letters, digits, - or _."
        )
    if any(name in p.provides.get("mechanism", ()) for p in plugins() if p.origin == DISTRIBUTION):
        raise MechkitError(f"mechkit has its own mechanism called {name!r}. Choose another name.")
    folder = Path(out or name)
    words = re.split("[_-]", name.lower())
    module = "_".join(["mechkit", *words, "plugin"])
    class_name = "".join(map(str.capitalize, [*words, "mechanism"]))
    files = {
        folder / "pyproject.toml": "pyproject.toml",
        folder / "README.md": "README.md",
        folder / f"{module}.py": "mechanism.py",
        folder / "tests" / f"test_{'_'.join(words)}.py": "test.py",
    }
    if taken := [path for path in files if path.exists()]:
        raise MechkitError(f"{taken[0]} exists already. Choose another folder with --out.")
    for path, template in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        text = fill(template, name=name, module=module, class_name=class_name)
        path.write_text(text, encoding="utf-8")
    return folder
