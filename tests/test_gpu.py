"""Each test runs on a real GPU where there is one, and on a stand-in anywhere."""

import contextlib
import warnings

import numpy as np
import pytest
import torch

import mechkit
from examples.benchmarks import finding, stabilising, symbols
from mechkit import batching, imaging
from mechkit.alignment.scan import Scan
from mechkit.mechanisms import parameters
from tests import stand_in
from tests.helpers import moved, params_of, photograph, share_right, transformed
from tests.test_estimate import text_page

pytestmark = pytest.mark.usefixtures("gpu")
SMALL = {"settings": {"batch": 8}}
MATCHER = {"settings": {"batch": 8, "appearance_steps": 2}}


@contextlib.contextmanager
def counting_waits(most=0):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= most


def forget_tensors():
    for cached in (parameters._columns, batching._constant, imaging._centres, Scan.plan):
        cached.cache_clear()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """A context that may wait for the GPU at most so many times."""
    if request.param == "real":
        yield counting_waits
        return

    @contextlib.contextmanager
    def counting(most=0):
        mode.waits.clear()
        yield
        assert len(mode.waits) <= most, mode.waits

    monkeypatch.setattr(torch, "Generator", stand_in.Generator)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    forget_tensors()
    with stand_in.StandIn() as mode:
        monkeypatch.setattr(torch.cuda, "default_generators", (mode.default_generator,))
        yield counting
    forget_tensors()


def shrunk(images, side):
    return torch.nn.functional.interpolate(images, (side, side), mode="bilinear", antialias=True)


def on_both(call, *arguments, **options):
    return (call(*arguments, **options, device=device) for device in ("cpu", "cuda"))


@pytest.mark.usefixtures("third_party")
@pytest.mark.parametrize("model", ["wide", "pixels:affine+brightness", "pixels:swirl"])
def test_estimates_match_the_cpus(glyphs, model):
    targets, _ = transformed(model.removeprefix("pixels:").replace("wide", "affine"), glyphs[:20])
    cpu, gpu = map(params_of, on_both(mechkit.estimate, glyphs[:20], targets, model))
    assert (cpu - gpu).abs().max() < 0.1


@pytest.mark.parametrize("count", [2, 24])
def test_a_batch_of_easy_pairs_or_queries_seldom_waits(gpu, glyphs, count):
    aligner = mechkit.Aligner("affine", device="cuda")
    recognizer = mechkit.Recognizer("glyphs:train", "rotation", per_class=2, device="cuda")
    targets, queries = (transformed(name, glyphs[:count])[0] for name in ("affine", "rotation"))
    for call in (lambda: aligner(glyphs[:count], targets), lambda: recognizer(queries)):
        call()  # this sends the constants
        with gpu(most=14):
            results = call()
        assert all(result.params for result in results)


def test_hard_pairs_match_the_cpus():
    rng, scene, page = np.random.default_rng(0), photograph(64, 64)[..., 0], text_page(0)
    grainy = (moved(scene, 20, 1.3) / 255 + rng.normal(0, 0.2, scene.shape)).clip(0, 1)
    sources = [scene, photograph(), page, symbols.scan("R", rng, ruled=True)]
    targets = [grainy, moved(photograph(), 50), moved(page, 180), symbols.scan("R", rng)]
    cpu, gpu = on_both(mechkit.estimate, sources, targets, aligned="aligned")
    assert [r.status for r in gpu] == [r.status for r in cpu]
    assert (params_of(cpu) - params_of(gpu)).abs().max() < 0.5


@pytest.mark.usefixtures("third_party")
@pytest.mark.parametrize(
    "options",
    [
        {"model": "affine", "per_class": 4, "report": "report.html"},
        {"model": "pixels:blur", "per_class": 2},
        {"model": "rotation", "verifier": "pairwise", "per_class": 1},
        {"model": "rotation", "classifier": lambda images: images.flatten(1)[:, 400:418]},
        {
            "model": "rotation",
            "classifier": lambda images: images.mean(2)[:, 0],
            "references": None,
        },
    ],
    ids=["search", "no inverse", "pairwise", "classifier", "classifier alone"],
)
def test_labels_match_the_cpus(glyphs, options):
    queries, _ = transformed("rotation", glyphs[:20])
    cpu, gpu = on_both(mechkit.classify, queries, **{"references": "glyphs:train", **options})
    assert share_right(gpu, [result.label for result in cpu]) >= 0.98


def test_labels_of_affine_queries_match_the_cpus(glyphs):
    queries, _ = transformed("affine", glyphs)
    cpu, gpu = on_both(mechkit.classify, queries, "glyphs:train", "affine")
    assert share_right(gpu, [result.label for result in cpu]) >= 0.98


def test_scans_and_photographs_are_recognised():
    rng, whole = np.random.default_rng(0), photograph(192, 192)
    pages = mechkit.ArrayImages(np.stack([symbols.reference(c) for c in "FRG"]), list("FRG"))
    tiles = mechkit.ArrayImages(np.stack([whole[:96, :96], whole[96:, 96:]]), ["top", "bottom"])
    [scan] = mechkit.classify(symbols.scan("R", rng, ruled=True), pages, device="cuda")
    [tile] = mechkit.classify(moved(whole[:96, :96], 70, 1.3), tiles, device="cuda")
    assert (scan.label, tile.label) == ("R", "top")


@pytest.mark.parametrize(
    ("name", "learner", "data", "options"),
    [
        ("affine", "matcher", "noise", MATCHER),
        ("affine+brightness", "matcher", "glyphs", MATCHER),
        ("rotation", "cnn-pair", "bernoulli", {}),
        ("translation", "capsule", "noise", SMALL),
        ("affine", "capsule", "noise", SMALL),
        ("brightness", "capsule", "noise", SMALL),
        ("translation", "cnn-pair", "bernoulli", {"settings": {"schedule": "long"}}),
        ("viewpoint", "capsule", "cars", SMALL | {"size": 24}),
    ],
)
def test_a_training_step_never_waits(gpu, name, learner, data, options):
    with contextlib.ExitStack() as watch:

        def on_step(stage, step, loss):
            watch.close()
            if step == 0:
                watch.enter_context(gpu())

        model = mechkit.train(
            name, data, learner=learner, steps=2, device="cuda", on_step=on_step, **options
        ).model
    assert model.device.type == "cuda"
    model.save("model.safetensors")
    assert mechkit.load_model("model.safetensors", "cpu").device.type == "cpu"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.ones(3)[there.long()],
        lambda there: there.numpy(),
        lambda there: torch.rand(3, device=there.device, generator=torch.Generator()),
        lambda there: there.sum().item(),
        lambda there: there[there > 0],
        lambda there: there.new_tensor([1.0]),
        lambda there: there.long() @ there.long(),
        lambda there: shrunk(there.new_ones(1, 1, 950, 950), 10),
    ],
)
def test_a_misplaced_tensor_or_a_wait_is_noticed(gpu, mistake):
    there = torch.ones(3, device="cuda")
    with pytest.raises((AssertionError, RuntimeError, TypeError)), gpu():
        mistake(there)


def test_any_batch_can_be_shrunk_by_any_factor():
    ramp = torch.linspace(0, 1, 2000, device="cuda").expand(1, 1, 2000, -1)
    assert mechkit.resize(ramp[:0], (8, 8)).shape == (0, 1, 8, 8)
    assert mechkit.resize(ramp, (8, 8)).cpu().allclose(shrunk(ramp.cpu(), 8), atol=1e-3)


def test_a_stack_is_placed_as_on_the_cpu():
    frames, _ = stabilising.simulate(count=3, side=64)
    for to in ("first", "previous"):
        cpu, gpu = map(params_of, on_both(mechkit.stabilize, frames, to=to))
        assert (cpu - gpu).abs().max() < 0.05


def test_copies_are_found_as_on_the_cpu():
    scene, _ = finding.drawing(0, 2, (150, 200), ["diode"])
    cpu, gpu = map(params_of, on_both(mechkit.find, finding.symbol("diode"), scene))
    assert len(cpu) == 2
    assert (cpu - gpu).abs().max() < 0.2


def test_tensors_stay_on_their_device(gpu):
    scene = torch.tensor(photograph(80, 100), device="cuda").permute(2, 0, 1) / 255
    source, target = scene[:, 8:72, 8:88], scene[:, 5:69, 12:92]
    images = mechkit.open_images(torch.stack([source, target]))
    with gpu():
        assert images.picture(1).pixels.is_cuda
    [result] = mechkit.estimate(source, target, "affine", device="cuda")
    warped, valid = result.warp(target)
    assert warped.is_cuda
    assert warped[:, valid].equal(source[:, valid])


def test_a_seed_repeats_dropout_and_leaves_the_callers_generator_alone():
    def trained():
        layer = torch.nn.Linear(1, 64, bias=False).to("cuda")
        torch.nn.init.zeros_(layer.weight)

        def loss(generator):
            assert torch.backends.cudnn.deterministic
            return torch.nn.functional.dropout(layer.weight).sum()

        stage = mechkit.Stage("layer", layer, loss, 2, torch.optim.SGD)
        mechkit.run_stages([stage], layer.weight.device, seed=5)
        return layer.weight.tolist()

    first = trained()
    torch.rand(9, device="cuda")
    state = torch.cuda.default_generators[0].get_state()
    assert trained() == first
    assert torch.cuda.default_generators[0].get_state().equal(state)
