"""The manual's code runs, and the manual names all that there is."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from examples import reference
from mechkit import hooks
from mechkit.cli import main
from mechkit.testing import LAWS

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md"))}
BLOCK = re.compile(r"(?:Save this as `(.+)`:\n\n)?```(python|sh)\n((?s:.*?))```")


def follow(page, cli):
    """Do what a page's code blocks say, and return what its commands print."""
    printed = []
    for file, language, code in BLOCK.findall(PAGES[page]):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "__main__"})
        for program, *arguments in map(shlex.split, code.splitlines() if language == "sh" else []):
            if program == "mechkit":
                printed.append(cli(*arguments).stdout)
            else:
                subprocess.run([sys.executable, *arguments], check=True)
    return "".join(printed)


def test_the_tutorial_ends_with_a_classified_image(cli):
    printed = follow("tutorial.md", cli)
    assert float(re.search(r"leaning.png  ok .* lean=(\S+)", printed)[1]) == pytest.approx(
        6, abs=0.05
    )
    assert "leaning.png: 5  ok" in printed


@pytest.mark.parametrize(
    "page", [name for name in PAGES if name != "tutorial.md" and BLOCK.search(PAGES[name])]
)
def test_examples_run(page, cli):
    follow(page, cli)  # a failed command or assertion on the page raises


def test_the_api_reference_is_current():
    assert PAGES["api.md"] == reference.page(), "Run `python -m examples.reference`."


def test_every_option_hook_and_law_is_documented():
    for name, command in main.commands.items():
        flags = [
            (o.secondary_opts or o.opts)[0] for o in command.params if o.param_type_name == "option"
        ]
        assert not [
            word for word in (f"mechkit {name}", *flags) if word not in PAGES["commands.md"]
        ]
    assert all(
        f"`{name}()`" in PAGES["plugins.md"] for name in vars(hooks) if name.startswith("mechkit_")
    )
    assert all(f"`{law.name}`" in PAGES["testing.md"] for law in LAWS)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]
