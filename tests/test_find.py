"""Copies are pasted by OpenCV, with known matrices."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data

import mechkit
from examples.benchmarks import finding

FACE = skimage.data.camera()[90:170, 190:290]
CORNERS = np.array([[0, 0], [99, 0], [99, 79], [0, 79]], float)


def pose(x, y, angle=0.0, scale=1.0, shape=FACE.shape):
    centre = (np.array(shape[1::-1]) - 1) / 2
    matrix = np.r_[cv2.getRotationMatrix2D(centre.tolist(), angle, scale), [[0, 0, 1]]]
    matrix[:2, 2] += (x, y) - centre
    return matrix


def pasted(copies, shape=(300, 420)):
    """Images on gravel, each by its matrix and through its opacity, if it has one."""
    scene = cv2.resize(skimage.data.gravel()[:200, :280], shape[::-1]) / 2 + 60
    for image, matrix, *opacity in copies:
        cover = np.float32(opacity[0] if opacity else np.ones(image.shape))
        both = np.float32(np.dstack([image * cover, cover]))
        moved, cover = cv2.warpPerspective(both, matrix, shape[::-1]).transpose(2, 0, 1)
        scene = moved + (1 - cover) * scene
    return scene.round().astype("uint8")


def assert_found(rows, matrices, pixels=1.0):
    assert [row.status for row in rows] == ["ok"] * len(matrices)
    for matrix in matrices:
        wanted = cv2.perspectiveTransform(CORNERS[None], matrix)[0]
        assert min(np.abs(row.map_points(CORNERS) - wanted).max() for row in rows) < pixels


def test_copies_that_are_dim_negative_hidden_or_cut_are_all_found():
    poses = [pose(70, 70, 33, 0.6), pose(200, 80, -140), pose(130, 215, 5, 1.3), pose(390, 200)]
    scene = pasted(zip([0.3 * FACE + 90, 255 - FACE, FACE, FACE], poses, strict=True))
    scene[150:280, 55:90] = 128
    rows = mechkit.find(FACE, scene)
    assert_found(rows, poses)
    small = min(rows, key=lambda row: row.x)
    assert (small.x, small.y) == pytest.approx((70, 70), abs=0.3)
    wanted = {"angle": 33, "scale": 0.6, "dx": 70 - 209.5, "dy": 70 - 149.5}
    assert {name: small.params[name] for name in wanted} == pytest.approx(wanted, abs=0.3)
    assert (small.params["shear"], small.params["aspect"]) == (0, 1)
    assert_found(
        mechkit.find(FACE, scene, ranges={"scale": (0.9, 1.1), "dx": (-99, 99)}), poses[1:2]
    )


def test_a_copy_in_perspective_gets_a_homography():
    seen = np.float32(CORNERS + np.array([[3, 5], [-2, -4], [2, 5], [-2, -4]]) + (150, 100))
    matrix = cv2.getPerspectiveTransform(np.float32(CORNERS), seen)
    assert_found(mechkit.find(FACE, pasted([(FACE, matrix)])), [matrix])


def test_what_is_transparent_in_a_template_is_not_compared():
    opacity = cv2.circle(np.zeros_like(FACE), (50, 40), 33, 1, -1)
    stripes = np.uint8(np.indices(FACE.shape).sum(0) // 6 % 2 * 255)
    template = np.dstack([np.where(opacity, FACE, stripes), 255 * opacity])
    matrix = pose(200, 150, 70)
    assert_found(mechkit.find(template, pasted([(FACE, matrix, opacity)])), [matrix])


def test_copies_on_the_seams_of_tiles_are_found_once():
    poses = [pose(x, 60, x, 0.5) for x in range(60, 1400, 80)]
    assert_found(mechkit.find(FACE, pasted([(FACE, p) for p in poses], (120, 1440))), poses, 1.5)


@pytest.mark.parametrize("model", ["rotation", "pixels:swirl+affine"])
@pytest.mark.usefixtures("third_party")
def test_other_mechanisms_are_placed_anywhere(model):
    [row] = mechkit.find(FACE, pasted([(FACE, pose(160, 70, 40))], (160, 240)), model)
    assert (row.x, row.y) == pytest.approx((160, 70), abs=0.5)


def test_symmetric_and_nested_symbols_get_one_row_each(cli):
    Path("symbols").mkdir()
    ring = cv2.circle(np.full((56, 56), 255, "uint8"), (28, 28), 23, 0, 2, cv2.LINE_AA)
    cv2.imwrite("symbols/ring.png", ring)
    page = np.full((160, 330), 255, "uint8")
    page[50:106, 250:306] = ring
    for kind, x in (("lamp", 60), ("motor", 160)):
        cv2.imwrite(f"symbols/{kind}.png", finding.symbol(kind))
        finding.draw(page, kind, x, 80, 25, 1.2)
    cv2.line(page, (0, 60), (330, 100), 0, 2, cv2.LINE_AA)
    cv2.imwrite("page.png", page)
    cv2.imwrite("other.png", skimage.data.text())
    cv2.imwrite("blank.png", 0 * page)
    Path("cut.png").write_text("no image")
    scenes = "page.png", "other.png", "blank.png", "cut.png"
    rows = cli.rows("find", "symbols", *scenes, "--overlay", "out", "--csv", "rows.csv")
    found = sorted(rows[:3], key=lambda row: row["x"])
    assert [row["label"] for row in found] == ["lamp", "motor", "ring"]
    assert [row["status"] for row in rows] == [*["ok"] * 3, "no_match", "blank", "unreadable"]
    assert len(Path("rows.csv").read_text().splitlines()) == 7
    assert np.ptp(cv2.imread("out/page-found.png"), axis=2).any()
    assert not np.ptp(cv2.imread("out/other-found.png"), axis=2).any()


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (0 * FACE, {}, "one flat grey"),
        (np.tile(FACE[:8], 2), {}, "aspect ratio limit"),
        (FACE, {"ranges": {"scale": (0.05, 0.1)}}, "under the limit"),
        (FACE, {"ranges": {"size": (1, 2)}}, "size"),
        (FACE, {"model": "pixels:affine+brightness"}, "more than move points"),
    ],
)
def test_mistakes_are_refused(template, options, message):
    with pytest.raises(mechkit.MechkitError, match=message):
        mechkit.find(template, FACE, **options)


def test_real_parts_are_all_found_and_nothing_else(data_folder):
    parts = list(finding.real_parts(data_folder / "real/parts"))
    assert finding.tally(finding.by_mechkit, parts, (2, 2))[:2] == ["40 of 40", 0]
