"""What is written keeps its values, and costs no other file."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import mechkit
from mechkit import MechkitError
from mechkit.data.memory import as_picture
from mechkit.data.warping import resample
from mechkit.data.writing import write_picture
from tests.helpers import moved, photograph
from tests.test_inputs import save

resource = pytest.importorskip("resource")

SCENE = photograph(80, 100)
SOURCE, TARGET = SCENE[8:72, 8:88], SCENE[5:69, 12:92]
SHARED = np.s_[:-3, 4:]  # the part of the source that the target shows


def align(*arguments, folder="out", **options):
    return mechkit.estimate(*arguments, "affine", aligned=folder, **options)


@pytest.mark.parametrize(
    ("convert", "name"),
    [
        (lambda x: x[..., 0].astype("uint16") * 16 + 3, "b.png"),
        (lambda x: x.astype("uint16") * 257, "b.png"),
        (lambda x: np.dstack([x, np.full_like(x[..., 0], 255)]), "b.png"),
        (lambda x: x[..., 0].astype("int16") - 900, "b.tif"),
        (lambda x: 270 + x / 7, "b.tif"),
    ],
    ids=["12 bits", "deep colour", "alpha", "signed", "kelvin"],
)
def test_a_frame_shifted_by_whole_pixels_gets_its_own_values_back(convert, name):
    source = convert(SOURCE)
    photometric = "rgb" if source.ndim == 3 else "minisblack"
    tifffile.imwrite("b.tif", convert(TARGET), photometric=photometric, resolution=(300, 300))
    align(source, "b.tif")
    assert [path.name for path in Path("out").iterdir()] == [name]
    aligned = as_picture(f"out/{name}")
    np.testing.assert_array_equal(aligned.array()[SHARED], source[SHARED], strict=True)
    assert aligned.calibration.resolution == pytest.approx((300, 300), abs=0.02)


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[..., :1] / 3,
        lambda x: x[None, ..., 0].astype("int32"),
        lambda x: torch.tensor(x).permute(2, 0, 1).half(),
        Image.fromarray,
    ],
)
def test_warp_returns_an_image_as_it_was_held(hold):
    [result] = mechkit.estimate(SOURCE, TARGET, "affine")
    warped, valid = result.warp(hold(TARGET))
    shown = np.zeros((64, 80), bool)
    shown[SHARED] = True
    assert type(warped) is type(hold(TARGET))
    assert (np.asarray(valid) == shown).all()
    expected = hold(SOURCE * shown[..., None])
    np.testing.assert_array_equal(np.asarray(warped), np.asarray(expected), strict=True)
    with pytest.raises(MechkitError, match="target's size"):
        result.warp(SCENE)


@pytest.mark.usefixtures("third_party")
@pytest.mark.parametrize("name", ["swirl", "swirl+brightness", "rotation+blur"])
def test_warp_undoes_the_movement_of_any_mechanism(name):
    mechanism = mechkit.get_mechanism(name)
    params = mechanism.space.from_unit(torch.full((1, len(mechanism.space)), 0.3))
    source = mechkit.smooth(mechkit.open_images(SOURCE).read(0)[None], 2.0)
    [result] = mechkit.estimate(source, mechanism(source, params), f"pixels:{name}")
    moved_only = mechanism.parts[0](source, params[:, :1])
    warped, valid = result.warp(1000 * moved_only)
    assert valid.float().mean() > 0.7
    assert (warped / 1000 - source)[..., valid].abs().median() < 0.005


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "u4", "i8", "f4", "f8"])
def test_between_pixels_values_are_interpolated_in_their_own_type(dtype):
    ramp = np.tile(np.arange(0, 40, 4, dtype=dtype), (8, 1))
    warped, valid = resample(as_picture(ramp), lambda points: points + 0.75, (8, 10))
    np.testing.assert_allclose(warped.array()[:7, :9], ramp[:7, :9] + 3, atol=1e-4)
    assert (warped.array().dtype, valid.sum()) == (ramp.dtype, 7 * 9)


def test_nan_and_transparency_spread_no_false_values():
    values = np.tile(np.arange(8.0), (8, 1))
    values[:, 4] = np.nan
    half = torch.tensor([0.5, 0])
    warped, valid = resample(as_picture(values), lambda points: points + half, (8, 8))
    expected = [0.5, 1.5, 2.5, np.nan, np.nan, 5.5, 6.5, np.nan]
    np.testing.assert_allclose(warped.array()[3], expected)
    assert valid[3].tolist() == np.isfinite(expected).tolist()
    cut_out = np.full((8, 8, 2), 200, "uint8")
    cut_out[:, 4:] = 0
    warped, _ = resample(as_picture(cut_out), lambda points: points + half, (8, 8))
    assert warped.array()[3, 3].tolist() == [200, 100]


def test_shrinking_does_not_alias():
    stripes = np.tile(np.uint8([0, 200]), (64, 32))
    warped, _ = resample(as_picture(stripes), lambda points: 4 * points + 0.1, (16, 16))
    assert np.abs(warped.array()[:, 1:-1] - 100.0).max() < 8


def test_no_file_beside_an_input_is_replaced():
    save(TARGET, "photos/x.jpg")
    save(SCENE, "photos/x.png")
    before = Path("photos/x.png").read_bytes()
    with pytest.raises(MechkitError, match="folder of its own"):
        align(SOURCE, "photos/x.jpg", folder="photos")
    assert Path("photos/x.png").read_bytes() == before


def test_a_rerun_reads_no_results_and_leaves_none_stale(caplog):
    save(TARGET, "k/a.png")
    tifffile.imwrite("k/b.tif", TARGET[..., 0] / 3)
    first = align(SOURCE, "k", folder="k/out")
    assert align(SOURCE, "k", folder="k/out") == first
    assert sorted(path.name for path in Path("k/out").iterdir()) == ["a.png", "b.tif"]
    assert not caplog.text
    save(0 * TARGET, "k/a.png")
    Path("k/b.tif").write_text("damaged")
    align(SOURCE, "k", folder="k/out")
    assert not list(Path("k/out").iterdir())


def test_a_users_own_file_is_never_taken_for_a_stale_result():
    save(0 * TARGET, "a.png")
    save(SCENE, "out/a.png")
    align(SOURCE, "a.png")
    assert Path("out/a.png").exists()


def test_the_frames_of_a_stack_get_a_file_each():
    np.save("run.1.npy", np.stack([TARGET, moved(SOURCE, 10)]))
    align(SOURCE, "run.1.npy")
    assert sorted(path.name for path in Path("out").iterdir()) == ["run.1-0.png", "run.1-1.png"]


@pytest.mark.parametrize("name", ["b.png", "b.tif"])
def test_apply_keeps_the_depth_of_its_image(name):
    frame = SOURCE[..., 0].astype("uint16") * 16 + 3
    save(frame, "a.png")
    mechkit.apply("translation", "a.png", {"dx": 2}, out=name)
    np.testing.assert_array_equal(as_picture(name).array()[:, 2:], frame[:, :-2], strict=True)


@contextlib.contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["x.jpg", "x.bmp", "x.tif", "x.png", "x.webp"])
def test_a_cut_write_fails_and_keeps_the_old_file(name):
    Path(name).write_text("old")
    picture = as_picture(SCENE)
    with pytest.raises(OSError, match="too large"), full_disk(2000):
        mechkit.write_image(picture.tensor(), name)
    with pytest.raises(OSError, match="too large"), full_disk(2000):
        write_picture(picture, name)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "old")]


@pytest.mark.usefixtures("pair")
def test_an_output_keeps_its_mode_and_its_kind(cli):
    command = ["estimate", "a.png", "b.png", "--model", "rotation", "--csv"]
    Path("locked.csv").touch(0o444)
    refused = cli(*command, "locked.csv", exit_code=2)
    assert ("read-only" in refused.stderr, refused.stdout) == (True, "")
    Path("private.csv").touch(0o600)
    cli(*command, "private.csv")
    assert stat.S_IMODE(Path("private.csv").stat().st_mode) == 0o600
    os.mkfifo("pipe.csv")
    reader = os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)
    cli(*command, "pipe.csv")
    assert os.read(reader, 9999) == Path("private.csv").read_bytes()
    os.close(reader)


def test_any_file_name_stays_text():
    save(SOURCE, "inbox/図1.png")
    Path("inbox/bad\x1b[2J.png").touch()
    done = subprocess.run(
        [sys.executable, "-m", "mechkit", "estimate", "inbox/図1.png", "inbox"],
        env={**os.environ, "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=True,
    )
    assert rb"\u56f31.png  " in done.stdout
    assert rb"bad\x1b[2J.png" in done.stderr
    assert b"\x1b" not in done.stdout + done.stderr
