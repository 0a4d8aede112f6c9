"""Stacks are drawn by OpenCV, with known drift."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile

import mechkit
from examples.benchmarks.stabilising import errors, scene_of, simulate
from mechkit.workflows import stabilize as workflow

SIDE = 112


def stack(count=8, **options):
    return simulate(count=count, side=SIDE, **options)


def worst(rows, truth):
    assert {row.status for row in rows} == {"ok"}
    return errors([row.matrix for row in rows], truth, SIDE).max()


def changed(rows):
    still = rows[0].params
    return {name for row in rows for name, value in row.params.items() if value != still[name]}


def test_a_calibrated_stack_comes_out_still_and_in_its_own_type(cli):
    frames, truth = stack(22)  # more than are sampled
    metadata = {"unit": "um", "finterval": 0.5, "axes": "TYX"}
    tifffile.imwrite("in.tif", frames, imagej=True, resolution=(4, 4), metadata=metadata)
    rows = cli.rows("stabilize", "in.tif", "--out", "out.tif", "--plot", "drift.png")
    assert (rows[3]["source"], rows[3]["target"]) == ("in.tif#0", "in.tif#3")
    assert errors([row["matrix"] for row in rows], truth, SIDE).max() < 0.1
    assert {(row["status"], row["params"]["angle"], row["params"]["scale"]) for row in rows} == {
        ("ok", 0, 1)
    }
    with tifffile.TiffFile("out.tif") as tiff:
        out = tiff.asarray()
        assert tiff.imagej_metadata["finterval"] == 0.5
        assert tiff.pages.first.resolution == (4, 4)
    assert (out.dtype, out.shape) == (frames.dtype, frames.shape)
    assert np.array_equal(out[0], frames[0])
    middle = np.s_[:, 25:-25, 25:-25]
    assert out[middle].std(0).mean() < frames[middle].std(0).mean() / 3
    assert cv2.imread("drift.png").std() > 0


@pytest.mark.parametrize(
    "options",
    [
        {"photons": 5},
        {"name": "astronaut", "photons": 100, "bleaching": 0.1},
        {"name": "immunohistochemistry", "photons": 300, "dust": 8, "stop": True, "step": 2.5},
        {"name": "beads", "photons": 60, "pattern": 1},
    ],
    ids=["dim", "bleaching", "dust and a field stop", "fixed pattern"],
)
def test_poor_frames_are_placed(options):
    frames, truth = stack(12, **options)
    rows = mechkit.stabilize(frames)
    assert worst(rows, truth) < 0.5
    assert changed(rows) == {"dx", "dy"}


@pytest.mark.parametrize("to", ["mean", "first", "previous"])
def test_a_turning_stack_reports_only_what_changes(to):
    frames, truth = stack(6, turn=3)
    rows = mechkit.stabilize(frames, to=to)
    assert worst(rows, truth) < 0.2
    assert changed(rows) == {"angle", "dx", "dy"}


def test_a_frame_that_is_knocked_far_round_is_found():
    frames, truth = stack(5)
    frames[3], truth[3] = (
        np.rot90(frames[3]),
        [[0, 1, 0], [-1, 0, SIDE - 1]] @ np.r_[truth[3], [[0, 0, 1]]],
    )
    assert worst(mechkit.stabilize(frames), truth) < 0.2


def test_a_still_scene_does_not_follow_what_crosses_it():
    frames, truth = stack(6, step=0)
    for index, frame in enumerate(frames):
        cv2.circle(frame, (20 + 9 * index, 70), 9, 2500, -1)
    assert worst(mechkit.stabilize(frames), truth) < 0.1


@pytest.mark.parametrize("to", ["mean", "previous"])
def test_frames_that_cannot_be_placed_are_flagged_and_kept(to):
    frames, truth = stack(8)
    frames[0] = 500 + 1000 * scene_of("coins", SIDE)[:SIDE, :SIDE]
    frames[3] = 0
    Path("frames").mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(f"frames/{index}.png", frame[:50] if index == 5 else frame)
    Path("frames/6.png").write_text("no image")
    rows = mechkit.stabilize("frames", "out.tif", to=to)
    flagged = {n: row.status for n, row in enumerate(rows) if row.status != "ok"}
    assert flagged == {0: "no_match", 3: "blank", 5: "no_match", 6: "unreadable"}
    good = [1, 2, 4, 7]
    from_first = truth[good] - [[0, 0, truth[1, 0, 2]], [0, 0, truth[1, 1, 2]]]
    assert worst([rows[n] for n in good], from_first) < 0.15
    assert Path(rows[4].source).name == "1.png"
    with tifffile.TiffFile("out.tif") as tiff:
        pages = [page.asarray() for page in tiff.pages]
    assert len(pages) == 8
    assert np.array_equal(pages[0], frames[0])
    assert np.array_equal(pages[5], frames[5, :50])


def test_the_channels_of_a_hyperstack_move_together():
    (red, truth), (green, _) = stack(4), stack(4, name="beads")
    both = np.stack([red, green], 1)
    tifffile.imwrite("in.tif", both, imagej=True, metadata={"axes": "TCYX"})
    assert worst(mechkit.stabilize("in.tif", "out.tif"), truth.repeat(2, 0)) < 0.1
    assert tifffile.imread("out.tif").shape == both.shape


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_run_that_stops_while_writing_leaves_the_old_file(fault, monkeypatch):
    def two_pages(stack, results):
        yield from [stack.model] * 2
        raise fault

    monkeypatch.setattr(workflow, "_steadied", two_pages)
    Path("out.tif").write_text("old")
    with pytest.raises(fault):
        mechkit.stabilize(stack(3)[0], "out.tif")
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("out.tif", "old")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.tif --out in.tif", "overwrite an input"),
        ("in.tif --out out.png", "End the name with .tif"),
        ("in.tif#0 --out out.tif", "holds one image"),
        ("in.tif --out out.tif --plot drift.txt", "Cannot draw"),
        ("in.tif --out out.tif --model pixels:affine+brightness", "more than move points"),
    ],
)
def test_mistakes_are_refused(cli, arguments, message):
    tifffile.imwrite("in.tif", stack(2)[0])
    assert message in cli("stabilize", *arguments.split(), exit_code=2).output


def test_real_fluorescence_frames_agree_with_stackreg(data_folder):
    folder = data_folder / "real/stacks/pc12"
    shifts = json.loads((folder / "turboreg_shifts.json").read_text())
    truth = [[[1, 0, -shift["dx"]], [0, 1, -shift["dy"]]] for shift in shifts]
    assert worst(mechkit.stabilize(folder / "pc12-unreg.tif"), truth) < 0.5
