import json
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import mechkit
from mechkit import host
from mechkit.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples"
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that share threads slow each other down
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if "MECHKIT_DATA" in os.environ:  # each test runs in a folder of its own
    os.environ["MECHKIT_DATA"] = str(Path(os.environ["MECHKIT_DATA"]).resolve())


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """An empty working folder, and only the first-party plugins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MECHKIT_PLUGINS", "")
    host.registry.cache_clear()


@pytest.fixture
def third_party():
    for name in ("swirl", "blur"):
        mechkit.register(EXAMPLES / name / f"mechkit_{name}.py")


@pytest.fixture(scope="session")
def data_folder():
    folder = Path(os.environ.get("MECHKIT_DATA", "missing"))
    if not (folder / "mnist").is_dir():
        pytest.skip("needs the data sets in MECHKIT_DATA")
    return folder


@pytest.fixture(scope="session")
def digits(data_folder):
    """Held-out training digits (N, 1, 28, 28), and their labels."""
    images = mechkit.open_images("mnist:train").select(range(59_500, 60_000))
    return images.stack(28), images.labels


@pytest.fixture(scope="session")
def glyphs():
    return mechkit.open_images("glyphs:test").stack(28)


@pytest.fixture
def pair(glyphs):
    """a.png, and b.png turned from it by 30 degrees."""
    mechkit.write_image(glyphs[0], "a.png")
    mechkit.apply("rotation", "a.png", {"angle": 30}, out="b.png")


class Shell:
    def __call__(self, *arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    def rows(self, *arguments):
        return [json.loads(line) for line in self(*arguments, "--json").stdout.splitlines()]


@pytest.fixture
def cli():
    return Shell()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
