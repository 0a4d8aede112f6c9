import pytest
import torch

import mechkit
from tests.helpers import params_of, share_right, transformed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model", ["wide", "pixels:affine+brightness"])
def test_estimates_match_the_cpus(glyphs, model):
    targets, _ = transformed("affine", glyphs)
    cpu, gpu = (
        params_of(mechkit.estimate(glyphs, targets, model, device=d)) for d in ("cpu", "cuda")
    )
    assert (cpu - gpu).abs().max() < 0.1


def test_labels_match_the_cpus(glyphs):
    queries, _ = transformed("affine", glyphs)
    cpu, gpu = (
        mechkit.classify(queries, "glyphs:train", "affine", device=d) for d in ("cpu", "cuda")
    )
    assert share_right(gpu, [result.label for result in cpu]) >= 0.98


@pytest.mark.parametrize("learner", ["matcher", "cnn-pair", "capsule"])
def test_a_training_step_never_waits_for_the_gpu(learner):
    def on_step(stage, step, loss):
        torch.cuda.set_sync_debug_mode("error" if step == 1 else "default")

    try:
        run = mechkit.train("rotation", learner=learner, steps=4, device="cuda", on_step=on_step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.model.device.type == "cuda"
