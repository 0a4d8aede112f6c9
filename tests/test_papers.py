import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import mechkit
from examples.paper import faces, part_whole, published
from examples.paper.parts import part_capsules
from mechkit import Model, Task, get_mechanism
from mechkit.host import get_transformation
from mechkit.learning.checkpoint import Checkpoint
from mechkit.learning.model import configured
from mechkit_plugins.capsule.estimator import PoseEstimator
from mechkit_plugins.cars import scenes
from mechkit_plugins.cnn.pairs import PaperPairs
from tests.helpers import params_of, transformed

FORMAT_1 = Path(__file__).parent / "models" / "brightness" / "format1.safetensors"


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


def test_stratified_batches_cover_each_range_evenly_and_independently(glyphs):
    draw = PaperPairs(Task(get_mechanism("translation"), 28, 1), mechkit.ArrayImages(glyphs), True)
    generator = torch.Generator().manual_seed(0)
    batches = torch.stack([draw(64, generator).params for _ in range(10)])
    assert (batches.sort(1).values - torch.linspace(-5, 5, 64)[:, None]).abs().max() < 0.5
    assert batches.flatten(0, 1).T.corrcoef()[0, 1].abs() < 0.15


def test_a_resumed_long_schedule_ends_like_an_unbroken_one(monkeypatch):
    monkeypatch.setattr(Checkpoint, "_due", property(lambda _: 0, lambda *_: None), raising=False)
    options = {"learner": "cnn-single", "steps": 4, "settings": {"schedule": "long"}}

    def stop(stage, step, loss):
        if step == 2:
            raise KeyboardInterrupt

    whole = mechkit.train("rotation", "glyphs", out="whole", **options).path
    with pytest.raises(KeyboardInterrupt):
        mechkit.train("rotation", "glyphs", out="parts", on_step=stop, **options)
    parts = mechkit.train("rotation", "glyphs", out="parts", resume=True, **options).path
    assert parts.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("schedule", ["short", "long"])
def test_cnn_pair_learns_shifts_and_mixes_with_the_matcher(glyphs, schedule):
    settings = {"identifier": False, "schedule": schedule}
    model = mechkit.train(
        "translation", "glyphs:train", learner="cnn-pair", steps=100, settings=settings
    ).model
    targets, truth = transformed("translation", glyphs)
    trained, blank = (
        (own.roles.estimator(glyphs, targets).params[:, 0] - truth).abs().median()
        for own in (model, published.untrained(model))
    )
    assert trained < 0.8 < blank
    assert (params_of(mechkit.estimate(glyphs, targets, model)) - truth).abs().median() < 0.8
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
    model = mechkit.load_model("m", "cpu")
    both = model, published.untrained(model)
    trained, blank = (
        (PoseEstimator(own.network, own.task.space)(glyphs, targets) - truth).abs().median()
        for own in both
    )
    assert trained < 1 < blank
    trained, blank = (mechkit.evaluate(own, "glyphs").reconstruction_error for own in both)
    assert trained < (glyphs - targets).square().mean() / 3 < blank
    assert mechkit.classify(targets[0], "glyphs:test", "m", report="r.html")[0].label == "2"

    mechkit.write_image(glyphs[0], "a.png")
    cli("apply", "translation", "a.png", "--set", "dx=4", "--model", "m", "--out", "b.png")
    assert not mechkit.read_image("b.png").allclose(glyphs[0].roll(4, 2), atol=0.01)
    assert mechkit.estimate("a.png", "b.png", "pixels:translation")[0].params[
        "dx"
    ] == pytest.approx(4, abs=0.5)


def test_a_capsules_number_learns_to_follow_the_gain_and_its_presence_does_not(glyphs):
    model = mechkit.train(
        "brightness", "glyphs:train", learner="capsule", steps=1200, settings={"batch": 32}, out="m"
    ).model
    sources = glyphs / 1.5  # so that nothing clips
    targets, gains = transformed("brightness", sources)

    def error(network):
        ratios = network.recognise(targets).pose / network.recognise(sources).pose
        return (ratios.flatten(1).median(1).values / gains[:, 0] - 1).abs().median()

    network = mechkit.load_model("m", "cpu").network
    assert error(network) < 0.03
    assert error(published.untrained(model).network) > 0.1
    before, after = (network.recognise(images).presence for images in (sources, targets))
    assert (before - after).abs().mean() < before.std(0).mean() / 4


def test_a_format_1_brightness_file_gives_what_it_gave_even_when_saved_again():
    """Never remake this file: mechkit 0.1 wrote it, and its answers."""
    wanted = json.loads(FORMAT_1.with_suffix(".json").read_text())
    waves = 0.6 * (torch.arange(8 * 256.0).view(8, 1, 16, 16) ** 1.1 / 7).sin().clamp(min=0)
    gains = torch.linspace(0.6, 1.4, 8)[:, None]
    mechkit.load_model(FORMAT_1, "cpu").save("again")
    for model in (mechkit.load_model(path, "cpu") for path in (FORMAT_1, "again")):
        capsules = model.network.recognise(waves.expand(-1, 3, -1, -1))
        found = {
            "rendered": model.roles.renderer(waves, gains)[:, 0, 8, 8],
            "numbers": capsules.pose[:, 0],
            "presence": capsules.presence[:, 0],
            "gains": model.roles.estimator(waves, model.mechanism(waves, gains)).params,
        }
        for name, values in found.items():
            assert values.flatten().tolist() == pytest.approx(wanted[name], abs=1e-3)


class TruePoses:
    """Stands in for perfect capsules, each with a frame of its own on its part."""

    frames = faces.random_poses((4,), torch.Generator().manual_seed(1), reach=0.3)

    def recognise(self, poses):
        return poses @ self.frames


def test_parts_that_agree_make_a_face_at_any_angle_and_size(monkeypatch):
    monkeypatch.setattr(faces, "paint", lambda poses: poses)
    generator = torch.Generator().manual_seed(0)
    whole = part_whole.Whole(TruePoses(), *faces.faces(300, generator))
    parts, truth = faces.faces(300, generator)
    pose, miss = whole(parts)
    assert (miss <= whole.limit).float().mean() > 0.95
    assert (pose - truth).abs().max() < 0.15
    for fault in ("scrambled", "turned"):
        assert (whole(faces.faces(300, generator, fault)[0])[1] > whole.limit).all()


def test_part_capsules_start_to_learn_where_the_parts_are():
    truth = faces.strewn(200, torch.Generator().manual_seed(1))
    trained, blank = (
        (part_capsules(steps, "cpu").recognise(faces.paint(truth)) - truth)[..., 2]
        .norm(dim=2)
        .median(0)
        .values.min()
        for steps in (250, 0)
    )
    assert trained < 0.2 < blank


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
