import pytest
import torch
from PIL import Image
from torch import nn

import mechkit
from mechkit import Model, Task, get_mechanism
from mechkit.host import get_transformation
from mechkit.learning.model import configured
from mechkit_plugins.cars import scenes
from mechkit_plugins.cnn.pairs import PaperPairs
from tests.helpers import params_of, transformed


def untrained(learner, mechanism, size=28, channels=1, **settings):
    task = Task(get_transformation(mechanism), size, channels)
    return Model.untrained(task, configured(learner, settings), "cpu")


@pytest.mark.parametrize(
    ("mechanism", "channels", "first", "rest"),
    [
        ("translation", 1, [96, 64, 32], 32),
        ("affine", 1, [192, 128, 64], 64),
        ("rotation", 3, [192, 128, 64], 128),
        ("affine", 3, [288, 192, 96], 192),
    ],
)
def test_the_backbone_is_that_of_table_b3(mechanism, channels, first, rest):
    backbone = untrained("cnn-pair", mechanism, 32, colour=channels == 3).network.estimator.backbone
    layers = [layer for layer in backbone if isinstance(layer, nn.Conv2d)]
    assert [layer.out_channels for layer in layers] == first + 9 * [rest]
    assert [layer.kernel_size[0] for layer in layers] == [5, 1, 1, 3, 1, 1, 3, 1, 1, 2, 1, 1]
    assert layers[0].in_channels == 2 * channels


@pytest.mark.parametrize(
    ("data", "steps", "decay"), [("bernoulli", 100_000, 0.5), ("glyphs", 500, 0.6)]
)
def test_the_published_schedule(data, steps, decay):
    model = untrained("cnn-pair", "rotation", schedule="published")
    stages = model.learner.stages(model.network, model.task, mechkit.open_images(data))
    assert [(stage.name, stage.steps) for stage in stages] == [
        ("estimator", steps),
        ("identifier", steps),
    ]
    optimizer = stages[0].optimizer(model.network.parameters())
    assert (type(optimizer), optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (
        torch.optim.Adam,
        0.03,
        5e-4,
    )
    assert [stages[0].schedule(done) for done in (0.09, 0.1, 0.95)] == [1, decay, decay**9]
    assert model.network.estimator.mask[0, 0] == (data != "bernoulli")


def test_noise_pairs_show_no_margin_that_gives_the_scale_away():
    pairs = PaperPairs(Task(get_mechanism("scale"), 28, 1), mechkit.open_images("bernoulli"))(
        200, torch.Generator()
    )
    assert pairs.target[pairs.params[:, 0] < 0.8][..., 0].mean() == pytest.approx(0.3, abs=0.05)


def test_only_cnn_single_ignores_the_source(glyphs):
    for learner in ("cnn-pair", "siamese", "cnn-single"):
        network = untrained(learner, "rotation").network.estimator.train()
        assert network(glyphs[:8], glyphs[8:16]).equal(network(glyphs[16:24], glyphs[8:16])) == (
            learner == "cnn-single"
        )


def test_cnn_pair_learns_shifts_and_mixes_with_the_matcher(glyphs):
    model = mechkit.train(
        "translation", "glyphs:train", learner="cnn-pair", steps=150, settings={"identifier": False}
    ).model
    targets, truth = transformed("translation", glyphs)
    assert (params_of(mechkit.estimate(glyphs, targets, model)) - truth).abs().median() < 0.6
    references = mechkit.ArrayImages(glyphs[:6], range(6))
    results = mechkit.classify(targets[:6], references, model, identifier="affine")
    assert [result.label for result in results] == references.labels


@pytest.mark.parametrize(
    ("mechanism", "size", "channels", "pose", "units"),
    [
        ("translation", 28, 1, (30, 3, 1), [10, 20]),
        ("affine+shear", 28, 1, (25, 3, 3), [40, 40]),
        ("brightness", 28, 1, (30, 1, 1), [10, 20]),
        ("viewpoint", 96, 2, (900, 3, 3), [32, 64, 128]),
        ("lighting", 32, 2, (64, 3, 1), [32, 64, 128]),
    ],
)
def test_capsules_have_the_papers_sizes_and_all_of_them_learn(
    mechanism, size, channels, pose, units
):
    model = untrained("capsule", mechanism, size, channels)
    network, images = model.network, torch.rand(2, channels, size, size)
    assert network.recognise(images).pose.shape[1:] == pose
    assert [
        *(layer.weight.shape[1] for layer in network.recognition),
        network.generation.weight.shape[2],
    ] == units
    generated = network(images, model.task.transformation.sample(2, torch.Generator()))
    (generated - images).square().mean().backward()
    assert all(weights.grad.any() for weights in network.parameters())


def test_capsules_generate_estimate_and_classify(cli, glyphs):
    cli(
        "train",
        "translation",
        "--learner",
        "capsule",
        "--data",
        "glyphs",
        "--steps",
        700,
        "--out",
        "m",
    )
    targets, truth = transformed("translation", glyphs)
    assert (params_of(mechkit.estimate(glyphs, targets, "m")) - truth).abs().median() < 0.25
    assert (
        mechkit.evaluate("m", "glyphs").reconstruction_error
        < (glyphs - targets).square().mean() / 3
    )
    assert mechkit.classify(targets[0], "glyphs:test", "m", report="r.html")[0].label == "2"

    mechkit.write_image(glyphs[0], "a.png")
    cli("apply", "translation", "a.png", "--set", "dx=4", "--model", "m", "--out", "b.png")
    assert not mechkit.read_image("b.png").allclose(glyphs[0].roll(4, 2), atol=0.01)
    assert mechkit.estimate("a.png", "b.png", "pixels:translation")[0].params[
        "dx"
    ] == pytest.approx(4, abs=0.5)


@pytest.fixture
def few_cars(monkeypatch):
    pytest.importorskip("embreex")
    monkeypatch.setattr(scenes, "_CARS", {"train": 4, "test": 3})


@pytest.mark.usefixtures("few_cars")
def test_a_pairs_angles_turn_its_source_into_its_target():
    viewpoint, cars = scenes.Viewpoint(), mechkit.open_images("cars")
    angles = viewpoint.sample(5, torch.Generator())
    assert torch.allclose(scenes._angles(viewpoint.matrix(angles)), angles, atol=1e-3)
    still, rolled = (
        cars.views(0, 48, viewpoint.matrix(torch.tensor([[0, 0, roll]])))[:, :, 3:].float().mean(1)
        / 127
        for roll in (0.0, 20.0)
    )
    assert mechkit.estimate(still, rolled, "rotation")[0].params["angle"] == pytest.approx(
        20, abs=1.5
    )
    assert not cars.read(0).equal(mechkit.open_images("cars:test").read(0))


@pytest.mark.usefixtures("few_cars")
@pytest.mark.parametrize(("change", "value"), [("viewpoint", "yaw=10"), ("lighting", "azimuth=30")])
def test_scene_changes_train_and_generate_stereo_pairs(cli, change, value):
    [row] = cli.rows(
        "train",
        change,
        "--learner",
        "capsule",
        "--data",
        "cars",
        "--size",
        20,
        "--steps",
        3,
        "--out",
        "m",
    )
    assert [evaluation["data"] for evaluation in row["evaluations"]] == ["cars:test"]
    mechkit.write_image(mechkit.open_images("cars").read(0), "car.png")
    cli("apply", change, "car.png", "--set", value, "--model", "m", "--out", "out.png")
    assert Image.open("out.png").size == (192, 96)
    assert (
        "not a function of the image"
        in cli("apply", change, "car.png", "--out", "x.png", exit_code=2).stderr
    )
