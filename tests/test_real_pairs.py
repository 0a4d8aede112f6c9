"""Pairs as cameras and scanners make them. OpenCV and SciPy do the transforming."""

import json

import attrs
import cv2
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from scipy import ndimage

import mechkit
from examples.benchmarks import real
from mechkit import estimate
from mechkit.alignment.matching import own_tilt
from mechkit.alignment.prepare import Prepared
from mechkit.extend import EstimatorSource, Features
from mechkit_plugins.matcher.local import LocalNetwork
from tests.helpers import moved

GREY = cv2.cvtColor(skimage.data.astronaut(), cv2.COLOR_RGB2GRAY)
SCENE = cv2.resize(GREY, (320, 320), interpolation=cv2.INTER_AREA)
CORNERS = np.float32([[0, 0], [319, 0], [319, 319], [0, 319]])
KEYSTONE = cv2.getPerspectiveTransform(
    CORNERS, np.float32([[14, 6], [310, 0], [325, 330], [0, 312]])
)


def shift(dx, dy):
    return np.array([[1, 0, dx], [0, 1, dy], [0, 0, 1.0]])


def warped(image, matrix):
    return cv2.warpPerspective(image, matrix, image.shape[::-1], flags=cv2.INTER_CUBIC)


def miss(source, target, matrix, *model, **options):
    """The mean error of an answer, which must be `ok`."""
    [result] = estimate(source, target, *model, **options)
    assert (result.status, result.reason) == ("ok", None)
    return real.error(
        {"H": matrix}, source[..., 0] if source.ndim > 2 else source, target, result.matrix
    )


def test_a_keystone_is_measured_and_a_narrower_model_owns_up_to_it():
    target = warped(SCENE, KEYSTONE)
    assert miss(SCENE, target, KEYSTONE) < 0.1
    [narrow] = estimate(SCENE, target, "wide")
    assert narrow.status == "approximate"
    assert "unexplained" in narrow.reason
    assert narrow.error_px == pytest.approx(
        real.error({"H": KEYSTONE}, SCENE, target, narrow.matrix), rel=0.5
    )


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"dx": 7.3}, {"dx"}),
        ({"angle": 31}, {"angle"}),
        ({"scale": 0.8, "dy": -4}, {"scale", "dy"}),
    ],
)
def test_what_the_images_do_not_show_stays_exactly_at_its_identity(change, kept):
    [result] = estimate(SCENE, moved(SCENE, **change))
    space = mechkit.load_model("planar").mechanism.space
    assert {p.name for p in space if result.params[p.name] != p.identity} == kept


def other_sensor(image):
    """Tones that rise and fall twice over, with another blur and grain."""
    folded = cv2.GaussianBlur(np.cos(image / 255 * 12), None, 1.5)
    return np.uint8(
        (folded + np.random.default_rng(0).normal(0, 0.08, image.shape)).clip(-1, 1) * 127 + 128
    )


def test_learned_features_align_another_sensor_where_pixels_and_untrained_ones_fail():
    matrix = np.vstack([cv2.getRotationMatrix2D((160, 160), 130, 1.2), [0, 0, 1]])
    target = warped(other_sensor(SCENE), matrix)
    assert miss(SCENE, target, matrix) < 1
    [untrained], [pixels] = (estimate(SCENE, target, model) for model in real.without_learning())
    assert untrained.status == pixels.status == "no_match"
    assert real.error({"H": matrix}, SCENE, target, untrained.matrix) > 5


@pytest.mark.parametrize(("tilt", "turn"), [(3.5, 35), (7, 0)])
def test_a_steep_view_is_aligned_either_way(tilt, turn):
    scene = cv2.resize(GREY, (640, 640))
    narrow = cv2.resize(scene, (round(640 / tilt), 640), interpolation=cv2.INTER_AREA)
    ratio = narrow.shape[1] / 640
    squeeze = np.array([[ratio, 0, (ratio - 1) / 2], [0, 1, 0], [0, 0, 1]])
    place = np.vstack([cv2.getRotationMatrix2D((320, 320), turn, 1), [0, 0, 1]]) @ shift(240, 0)
    target = cv2.warpPerspective(narrow, place, (640, 640), borderValue=90)
    assert miss(scene, target, place @ squeeze) < 0.5
    assert miss(target, scene, np.linalg.inv(place @ squeeze)) < 2


def test_an_images_own_tilt_is_found_from_its_edges():
    matrix = np.diag([1 / 3, 1, 1])
    turn = np.vstack([cv2.getRotationMatrix2D((250, 250), 30, 1), [0, 0, 1]])
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(500, 1500)), None, 9)
    image = cv2.warpPerspective(noise, turn @ matrix, (500, 500), borderMode=cv2.BORDER_REFLECT)
    ratio, direction = own_tilt(Prepared.of(torch.tensor(image).float()[None, None]).grey)
    assert 2.5 < ratio < 5
    assert direction % 180 == pytest.approx(120, abs=3)


def test_opposite_polarity_is_as_exact():
    assert miss(SCENE, 255 - warped(SCENE, KEYSTONE), KEYSTONE) < 0.1


@pytest.mark.parametrize("share", [0.5, 0.3, 0.15])
def test_tiles_are_joined_by_their_overlap(share):
    step = round(260 * (1 - share))
    first, second = GREY[100:360, :260], GREY[108:368, step : step + 260]
    assert miss(first, second, shift(-step, -8)) < 0.2
    assert estimate(first, second)[0].overlap == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("side", [200, 100])
def test_a_part_is_found_in_a_wider_field(side):
    assert miss(GREY[70 : 70 + side, 160 : 160 + side], GREY, shift(160, 70)) < 0.2


@pytest.mark.parametrize("overlay", ["caption", "field stop"])
def test_an_overlay_that_stays_does_not_hold_the_scene_back(overlay):
    pair = [image // 4 + 90 for image in (GREY[:320, :320], GREY[7:327, 11:331])]
    y, x = np.mgrid[-160:160, -160:160]
    for image in pair:
        if overlay == "caption":
            image[270:] = 0
            cv2.putText(image, "20 kV  5 um", (10, 305), 0, 1.2, 255, 3)
        else:
            image[np.hypot(x, y) > 150] = 0
    assert miss(*pair, shift(-11, -7)) < 0.3


def test_dim_stars_are_followed_and_not_the_pattern_of_the_sensor():
    rng = np.random.default_rng(0)
    sky = ndimage.gaussian_filter(1.0 * (rng.random((320, 320)) < 4e-4), 3) * 230
    pattern = rng.normal(0, 1, sky.shape)
    first, second = (
        np.float32(ndimage.shift(sky, by) + pattern + rng.normal(0, 1, sky.shape))
        for by in ((0, 0), (-3.5, 6.2))
    )
    assert miss(first, second, shift(6.2, -3.5)) < 0.6


def test_a_small_symbol_on_a_large_page_is_placed_and_told_from_another():
    pages = [
        cv2.putText(np.full((400, 400), 255, "uint8"), c, (150, 200), 0, 1.5, 0, 3) for c in "RKP"
    ]
    same, *others = estimate(pages[0], [moved(pages[0], 30, 1, 9, 4), *pages[1:]])
    assert [result.status == "ok" for result in (same, *others)] == [True, False, False]
    assert list(same.params.values())[:4] == pytest.approx([30, 1, 9, 4], abs=0.4)


def test_of_two_equal_poses_the_one_in_range_wins_and_a_lone_one_outside_is_reported():
    twofold = np.minimum(SCENE, SCENE[::-1, ::-1])
    for angle in (10, -80):
        [result] = estimate(twofold, moved(twofold, angle), "rotation")
        assert (result.status, round(result.params["angle"])) == ("ok", angle)
    [far] = estimate(SCENE, moved(SCENE, dx=130), "affine")
    assert (far.status, round(far.params["dx"])) == ("out_of_range", 130)


def test_a_thin_strip_is_aligned():
    strip = cv2.resize(GREY, (900, 10), interpolation=cv2.INTER_AREA)
    assert miss(strip, np.roll(strip, 3, 1), shift(3, 0)) < 0.1


def test_a_hot_pixel_is_not_all_the_contrast():
    target = np.float32(warped(SCENE, KEYSTONE))
    target[40, 50] = 1e6
    assert miss(SCENE, target, KEYSTONE) < 0.2


@pytest.mark.parametrize("side", [64, 320])
def test_masked_and_transparent_pixels_are_not_compared(side):
    """Most of the source moves one way, and the part that is left valid moves another."""
    scene = cv2.resize(SCENE, (side, side), interpolation=cv2.INTER_AREA)
    step, valid = side // 16, np.zeros((side, side), "uint8")
    valid[:, : 2 * side // 5] = 255
    target = np.where(valid, warped(scene, shift(0, step)), warped(scene, shift(0, -step)))
    assert estimate(scene, target, "wide")[0].params["dy"] == pytest.approx(-step, abs=0.5)
    assert miss(scene, target, shift(0, step), "wide", mask=valid) < 0.3
    assert miss(scene, target, shift(0, step), "wide", target_mask=valid) < 0.3
    assert miss(np.dstack([scene, valid]), target, shift(0, step), "wide") < 0.3


def lens_and_keystone(x, y):
    u, v, w = np.tensordot(
        np.linalg.inv([[0.9, 0.2, 12], [-0.15, 0.95, -20], [1e-4, -6e-5, 1]]), [x, y, 0 * x + 1], 1
    )
    bulge = 1 + 0.08 * ((u / w) ** 2 + (v / w) ** 2) / (2 * 500**2)
    return u / w * bulge, v / w * bulge


def swirl(x, y):
    turn = np.radians(70) * np.exp(-(x**2 + y**2) / 300**2)
    return x * np.cos(turn) - y * np.sin(turn), x * np.sin(turn) + y * np.cos(turn)


@pytest.mark.usefixtures("third_party")
@pytest.mark.parametrize(
    ("name", "to_source"), [("lens+affine+shear+perspective", lens_and_keystone), ("swirl", swirl)]
)
def test_any_mechanism_is_recovered_at_full_size_and_can_be_undone(name, to_source):
    source = cv2.resize(GREY, (1000, 1000), interpolation=cv2.INTER_CUBIC)
    y, x = np.mgrid[:1000, :1000] - 499.5
    spots = np.float32(np.dstack(to_source(x, y))) + 499.5
    target = cv2.remap(source, spots, None, cv2.INTER_CUBIC)
    planar = mechkit.load_model("planar")
    model = attrs.evolve(
        planar, task=attrs.evolve(planar.task, transformation=mechkit.get_mechanism(name))
    )
    [result] = estimate(source, target, model)
    points, wanted = (
        np.dstack([x, y])[150:850:50, 150:850:50] + 499.5,
        spots[150:850:50, 150:850:50],
    )
    assert result.status == "ok"
    assert np.linalg.norm(result.map_points(wanted) - points, axis=2).max() < 0.5
    assert np.linalg.norm(result.map_points(points, inverse=True) - wanted, axis=2).max() < 0.5
    restored, valid = result.warp(target)
    assert np.abs(restored - 1.0 * source)[valid].mean() < 2


def test_a_mechanism_with_no_inverse_gets_a_numerical_one():
    lens, params = mechkit.get_mechanism("lens"), torch.tensor([[0.2]])
    image = mechkit.open_images(cv2.GaussianBlur(SCENE, None, 2)).read(0)[None]
    changed = lens(image, params)
    assert (lens.unapply(changed, params) - image)[..., 20:-20, 20:-20].abs().max() < 0.03
    assert (changed - image)[..., 20:-20, 20:-20].abs().max() > 0.5


def test_local_features_turn_with_the_image():
    image = torch.rand(1, 1, 40, 56, generator=torch.Generator().manual_seed(0))
    for features in (LocalNetwork().folded(), mechkit.load_model("planar", "cpu").roles.features):
        turned = features(image).rot90(1, (2, 3)).unflatten(1, (-1, 4)).roll(1, 2).flatten(1, 2)
        assert (features(image.rot90(1, (2, 3))) - turned).abs().max() < 0.05


def test_an_aligner_prepares_one_source_once_for_many_targets():
    aligner, targets = mechkit.Aligner(), [moved(SCENE, dx=n) for n in (3, 6, 9)]
    prepared, original = [], Prepared.of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prepared, "of", lambda *given: prepared.append(1) or original(*given))
        results = aligner(Image.fromarray(SCENE), targets)
    assert len(prepared) == 1 + len(targets)
    assert results[1] == estimate(Image.fromarray(SCENE), targets)[1]
    assert [round(result.params["dx"], 1) for result in results] == [3, 6, 9]


def test_plugins_supply_features_and_estimators():
    class Unfolded(Features):
        name = "unfolded"

        def __call__(self, sources, targets):
            return torch.arange(len(sources)), sources, -targets

    def guess(sources, targets):
        return mechkit.Candidates(torch.tensor([[[31.0, -2.0]]]), torch.ones(1, 1))

    small = cv2.resize(GREY, (100, 64), interpolation=cv2.INTER_AREA)
    negative = small[:, :40], 255 - small[:, 2:42]
    far, wide = (small[:40, :44], small[2:42, 31:75][:, :44]), {"dx": (-40, 40)}
    assert estimate(*negative, "affine")[0].status != "ok"
    mechkit.register(Unfolded())
    assert estimate(*negative, "affine")[0].params["dx"] == pytest.approx(-2, abs=0.05)
    assert estimate(*far[::-1], "pixels:translation", ranges=wide)[0].status != "ok"
    mechkit.register(EstimatorSource("guess", lambda mechanism: guess))
    assert estimate(*far[::-1], "pixels:translation", ranges=wide)[0].params["dy"] == pytest.approx(
        2, abs=0.1
    )


def test_the_pairs_that_users_reported_are_solved(data_folder):
    folder = data_folder / "cases"
    for pair in json.loads((folder / "pairs.json").read_text()):
        [result] = estimate(folder / pair["a"], folder / pair["b"])
        shapes = (np.empty(shape) for shape in (result.motion.source, result.motion.target))
        error = real.error(pair, *shapes, result.matrix) * max(1, max(result.motion.target) / 1000)
        assert (result.status, error < pair["px"]) == ("ok", True), pair["name"]


@pytest.mark.usefixtures("data_folder")
@pytest.mark.parametrize(("name", "limit"), [("planar", 3), ("thermal", 5)])
def test_real_pairs_are_solved(name, limit):
    errors, is_ok, _ = zip(*real.measure(real.ours("planar"), name, slice(0, 18, 2)), strict=True)
    assert max(errors) < limit
    assert sum(is_ok) >= len(is_ok) - 2


def test_wide_ranges_do_not_pass_for_a_change_of_tone():
    assert not mechkit.alters_tone(mechkit.load_model("planar").mechanism)
    assert mechkit.alters_tone(mechkit.get_mechanism("affine+brightness"))
