"""A call gives the usual answer whatever its caller has set, and changes none of that."""

import contextlib
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mechkit
from tests.helpers import transformed


@contextlib.contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("setting", [doubles, lambda: torch.autocast("cpu"), torch.inference_mode])
def test_torchs_settings_change_no_answer(glyphs, setting):
    sources = glyphs[:2]
    targets, _ = transformed("rotation", sources)

    def answers():
        model = mechkit.train("rotation", steps=1, settings={"batch": 4, "widths": [4] * 4}).model
        robust = mechkit.Robust(lambda images: images.mean((1, 2)))
        return (
            mechkit.estimate(sources, targets, "rotation"),
            mechkit.classify(targets, "glyphs:train", "rotation", per_class=1),
            mechkit.apply("rotation", sources[0], {"angle": 9}).image.tolist(),
            [weights.tolist() for weights in model.network.parameters()],
            robust(targets).argmax(1).tolist(),
        )

    with setting():
        found = answers()
    assert found == answers()


def test_a_callers_frozen_objects_stay_frozen(glyphs):
    gc.freeze()
    try:
        mechkit.estimate(glyphs[0], glyphs[0], "rotation")
        assert gc.get_freeze_count() > 1000
    finally:
        gc.unfreeze()


RANDOM = """
import random, numpy, torch, mechkit
def states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
before = states()
mechkit.estimate("a.png", "b.png")
mechkit.classify("b.png", "glyphs:train", "rotation", per_class=1, report="r.html")
mechkit.train("rotation", steps=1, settings={"batch": 4})
print([a == b for a, b in zip(before, states())])
"""


@pytest.mark.usefixtures("pair")
def test_a_callers_random_states_are_left_alone():
    done = subprocess.run([sys.executable, "-c", RANDOM], capture_output=True, check=True)
    assert done.stdout.strip() == b"[True, True, True]"


TRAINS = """
import torch
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 3))
model(torch.ones(1, 784)).sum().backward()
"""


def test_a_classifier_may_train_as_it_is_imported(glyphs):
    Path("trains.py").write_text(TRAINS)
    [result] = mechkit.classify(glyphs[0], model="rotation", classifier="trains.py:model")
    assert result.label in ("0", "1", "2")


def test_a_device_that_cannot_do_the_work_is_refused_at_once():
    with pytest.raises(mechkit.MechkitError, match="Cannot use device 'meta'"):
        mechkit.pick_device("meta")
