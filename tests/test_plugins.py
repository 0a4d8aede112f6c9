import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pytest

import mechkit
from mechkit import MechkitError, host
from mechkit.testing import check_mechanism

FADE = """
from mechkit import Mechanism, Parameter, hookimpl

class Fade(Mechanism):
    name = "{name}"
    parameters = (Parameter("amount", 0, 0.5),)

    def apply(self, images, params):
        return images * (1 - params[:, :, None, None])

{decorator}
def {hook}():
    return [Fade()]
"""


def source(name="fade", hook="mechkit_mechanisms", decorator="@hookimpl"):
    return FADE.format(name=name, hook=hook, decorator=decorator)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a module one more entry point."""
    extra = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("MECHKIT_PLUGINS")
    own = [entry for entry in entry_points(group="mechkit") if entry.dist.name == host.DISTRIBUTION]
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [*extra, *own])

    def add(text, attribute=""):
        sys.modules.pop("outside", None)
        Path("outside.py").write_text(text)
        extra.append(EntryPoint("outsider", f"outside{attribute}", "mechkit"))

    return add


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("raise RuntimeError('no licence')", "no licence"),
        ("raise SystemExit('bye')", "bye"),
        (source(hook="mechkit_mechanism"), "unknown hook"),
        (source(decorator=""), "provides nothing"),
        (source(name="rotation"), "clashes with that of rotation (mechkit-vision)"),
        (source(name="a+b"), "needs a `name`"),
        (source().replace("[Fade()]", "[Fade(), 3]"), "must return"),
    ],
)
def test_a_bad_plugin_is_named_and_stops_nothing_else(install, cli, caplog, text, cause):
    install(text)
    failed = [row for row in cli.rows("plugins") if row["error"]]
    assert [(row["name"], row["provides"]) for row in failed] == [("outsider", {})]
    assert cause in failed[0]["error"]
    assert "outsider" in caplog.text
    assert mechkit.get_mechanism("rotation").space.names == ("angle",)
    assert cause in cli("train", "fade", exit_code=2).stderr
    cli("plugins", "--strict", exit_code=1)


def test_a_plugin_found_twice_loads_once(install):
    install(source())
    install(source())
    assert [p.error for p in mechkit.plugins() if p.name == "outsider"] == [None]


def test_an_entry_point_may_name_a_class(install):
    install(source(), ":Fade")
    assert mechkit.get_mechanism("fade").space.names == ("amount",)


def test_the_allow_list_keeps_other_plugins_out(install, monkeypatch):
    install(source())
    monkeypatch.setenv("MECHKIT_PLUGINS", "another")
    assert "outsider" not in [plugin.name for plugin in mechkit.plugins()]


@pytest.mark.usefixtures("pair")
def test_a_single_file_is_enough_and_its_model_names_it_when_missing(cli):
    Path("mine.py").write_text(source())
    cli("--plugin", "mine.py", "train", "fade", "--steps", 2)
    cli("--plugin", "mine.py", "apply", "fade", "a.png", "--set", "amount=0.3", "--out", "c.png")
    [row] = cli.rows(
        "--plugin", "mine.py", "estimate", "a.png", "c.png", "--model", "fade.safetensors"
    )
    assert row["params"]["amount"] == pytest.approx(0.3, abs=0.01)

    host.registry.cache_clear()
    message = cli("estimate", "a.png", "c.png", "--model", "fade.safetensors", exit_code=2).stderr
    assert "'fade'" in message
    assert "--plugin" in message


def test_a_new_plugin_obeys_the_laws_and_replaces_nothing(cli):
    cli("new-plugin", "my-warp", "--out", "package")
    project = tomllib.loads(Path("package/pyproject.toml").read_text())["project"]
    assert project["dependencies"] == ["mechkit-vision"]
    mechkit.register(f"package/{project['entry-points']['mechkit']['my-warp']}.py")
    check_mechanism("my-warp")
    for name in ("my-warp", "../up", "rotation"):
        with pytest.raises(MechkitError):
            mechkit.new_plugin(name, "package" if name == "my-warp" else None)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["classify", "--help"]])
def test_help_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mechkit", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imports
    assert "torch" not in imports
    assert "mechkit_plugins" not in imports
