import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import mechkit
from examples.store import EMBEDDING_ALONE
from mechkit import MechkitError
from mechkit.alignment.identifier import MEASURES
from mechkit.learning import checkpoint
from mechkit.learning.model import BUNDLED, read_tensors, write_tensors
from mechkit_plugins.matcher import things
from tests.helpers import moved, photograph, share_right, transformed

QUICK = {"steps": 6, "settings": {"batch": 16}, "device": "cpu"}
MECHANISMS = [
    "rotation",
    "scale",
    "translation",
    "affine",
    "shear",
    "brightness",
    "affine+brightness",
]
RELEASED = sorted((Path(__file__).parent / "models").glob("*.safetensors"))


def stop_at(name, number):
    def on_step(stage, step, loss):
        if (stage.name, step) == (name, number):
            raise KeyboardInterrupt

    return on_step


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_every_mechanism_trains_and_reports_its_errors(cli, mechanism):
    [row] = cli.rows("train", mechanism, "--steps", 3, "--setting", "batch=16")
    assert mechkit.load_model(f"{mechanism}.safetensors").mechanism.name == mechanism
    assert [evaluation["data"] for evaluation in row["evaluations"]] == ["noise", "glyphs"]
    names = mechkit.get_mechanism(mechanism).space.names
    assert all(
        tuple(e["parameter"] for e in each["errors"]) == names for each in row["evaluations"]
    )


def test_training_beats_the_untrained_network_and_pixels(digits):
    images, labels = digits
    trained = mechkit.train("rotation", steps=150, settings=EMBEDDING_ALONE).model
    untrained = mechkit.Model.untrained(trained.task, trained.learner, "cpu")
    queries, _ = transformed("rotation", images)
    ours, *others = (
        share_right(mechkit.classify(queries, "mnist:train", model, per_class=10), labels)
        for model in (trained, untrained, "pixels:rotation")
    )
    assert ours > max(others) + 0.03


def test_the_seed_decides_the_file():
    files = [
        mechkit.train("rotation", out=f"{n}", seed=seed, **QUICK).path
        for n, seed in enumerate((1, 1, 2))
    ]
    first, again, other = (safetensors.torch.load_file(file)["encoder.1.weight"] for file in files)
    assert files[0].read_bytes() == files[1].read_bytes()
    assert first.equal(again)
    assert not first.equal(other)


@pytest.mark.parametrize("stage", ["embedding", "local features", "identifier of poses"])
def test_a_resumed_run_ends_exactly_like_an_unbroken_one(monkeypatch, stage):
    monkeypatch.setattr(
        checkpoint.Checkpoint, "_due", property(lambda _: 0, lambda *_: None), raising=False
    )
    whole = mechkit.train("rotation", out="whole", **QUICK).path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        mechkit.train("rotation", out="parts", on_step=stop_at(stage, 3), **QUICK)
    with pytest.raises(MechkitError, match="had other options"):
        mechkit.train("rotation", out="parts", resume=True, seed=5, **QUICK)

    steps = []
    mechkit.train(
        "rotation",
        out="parts",
        resume=True,
        on_step=lambda s, n, _: steps.append((s.name, n)),
        **QUICK,
    )
    assert steps[0] == (stage, 3)
    assert Path("parts").read_bytes() == whole
    assert sorted(path.name for path in Path().iterdir()) == ["parts", "whole"]


def test_a_killed_run_leaves_the_earlier_model_and_resumes(cli):
    earlier = mechkit.train("rotation", out="rotation.safetensors", **QUICK).path.read_bytes()
    arguments = [
        "train",
        "rotation",
        "--steps",
        "40",
        "--setting",
        "batch=16",
        "--setting",
        "feature_steps=4",
    ]
    with subprocess.Popen([sys.executable, "-m", "mechkit", *arguments]) as process:
        while not any(Path().glob("rotation*.checkpoint")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert Path("rotation.safetensors").read_bytes() == earlier
    cli(*arguments, "--resume")
    assert mechkit.load_model("rotation.safetensors").learner.steps == 40


def test_a_diverging_run_writes_no_model():
    with pytest.raises(MechkitError, match="NaN"):
        mechkit.train("rotation", out="m", steps=6, settings={"batch": 8, "learning_rate": 1e30})
    assert not Path("m").exists()


def test_the_file_keeps_ranges_size_and_settings():
    model = mechkit.train("affine", size=32, ranges={"dx": (-8, 8)}, out="m", **QUICK).model
    loaded = mechkit.load_model("m", "cpu")
    assert loaded.describe() == model.describe()
    assert loaded.task.space.parameters[2].high == pytest.approx(8)
    images = torch.rand(3, 1, 32, 32)
    assert loaded.roles.embedding(images).equal(model.roles.embedding(images))


def test_own_images_are_split_so_that_the_table_is_of_unseen_ones(glyphs):
    seen, unseen = mechkit.ArrayImages(glyphs).hold_out()
    assert len(unseen) == 7
    assert not set(seen.names) & set(unseen.names)
    assert [e.data for e in mechkit.train("rotation", glyphs, **QUICK).evaluations] == [
        "array",
        "glyphs",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: safetensors.torch.save({"x": torch.ones(1)}), "not a mechkit model"),
    ],
)
def test_a_damaged_model_gets_a_cause_and_a_remedy(damage, message):
    Path("m").write_bytes(damage((BUNDLED / "wide.safetensors").read_bytes()))
    with pytest.raises(MechkitError, match=f"{message}.*mechkit train"):
        mechkit.load_model("m")


def test_a_model_from_the_future_asks_for_an_upgrade():
    tensors, header = read_tensors(BUNDLED / "wide.safetensors")
    write_tensors("m", tensors, header | {"format_version": 99})
    with pytest.raises(MechkitError, match="Upgrade"):
        mechkit.load_model("m")


def fingerprint(model):
    waves = (torch.arange(8 * 784.0).view(8, 1, 28, 28) ** 1.1 / 7).sin().clamp(min=0)
    if model.roles.appearance:
        return model.roles.appearance(waves)[0, 1800:1816]
    if model.roles.features:
        judged = model.search().identifier(torch.ones(1, 1 + len(MEASURES)))[0] / 10
        return torch.cat([model.roles.features(waves[..., :24, :24])[0, :16, 3, 3], judged])
    if model.roles.embedding:
        return model.roles.embedding(waves)[0, :16]
    if model.roles.renderer:
        return model.roles.renderer(waves, torch.ones(8, 2))[0, 0, 8]
    return model.roles.estimator(waves, waves.roll(2, 3)).params.flatten()


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_released_model_files_open_and_answer_as_they_did(path):
    """Never remake these files: a change that breaks one needs a migration."""
    wanted = torch.tensor(json.loads(path.with_suffix(".json").read_text()))
    assert (fingerprint(mechkit.load_model(path, "cpu")) - wanted).norm() < 0.1 * wanted.norm()


def test_a_format_1_file_has_no_local_features_and_still_aligns_a_photograph():
    model = mechkit.load_model(RELEASED[0].with_name("format1-matcher.safetensors"))
    assert model.roles.features is None
    [result] = mechkit.estimate(photograph(), moved(photograph(), dx=7), model)
    assert (result.status, round(result.params["dx"])) == ("ok", 7)


def test_training_teaches_local_features_to_match_across_sensors():
    mechanism = mechkit.get_mechanism("affine")
    losses = []
    mechkit.train(
        mechanism,
        steps=1,
        settings={"batch": 8, "feature_steps": 60},
        on_step=lambda stage, _, loss: stage.name == "local features" and losses.append(loss),
    )
    assert sum(losses[-5:]) < 0.75 * sum(losses[:5])


def test_training_teaches_the_appearance_of_look_alikes():
    settings = EMBEDDING_ALONE | {"batch": 128, "appearance_steps": 60}
    trained = mechkit.train("rotation", steps=1, settings=settings, device="cpu").model
    generator = torch.Generator().manual_seed(1)
    shots = things.photographed(things.draw_things(128, generator), generator)

    def share_found(model):
        first, second = model.roles.appearance(shots).chunk(2)
        return ((first @ second.T).argmax(1) == torch.arange(128)).float().mean()

    untrained = mechkit.Model.untrained(trained.task, trained.learner, "cpu")
    assert share_found(trained) > share_found(untrained) + 0.15


def test_bundled_models_are_small_and_saw_only_noise():
    for name in ("planar", "rotation", "affine", "wide"):
        model = mechkit.load_model(name)
        assert model.files[0].stat().st_size < 1_500_000
        assert model.training["data"] == "noise"
        assert model.roles.features is not None
