from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw

import mechkit
from examples.benchmarks import pairs, symbols
from mechkit import MatrixMechanism, MechkitError, Parameter, estimate
from tests.helpers import moved, params_of, photograph, transformed

TRUTH = {"angle": 140, "scale": 1.6, "dx": 9, "dy": -6}


def one(source, target, *model, **options):
    [result] = estimate(source, target, *model, **options)
    return result


def assert_found(result, tolerance=0.3, **wanted):
    assert result.status == "ok"
    for name, value in wanted.items():
        slack = tolerance / 30 if name in ("scale", "gain") else tolerance
        assert result.params[name] == pytest.approx(value, abs=slack), name


@pytest.mark.usefixtures("third_party")
@pytest.mark.parametrize(
    "name",
    [
        *("rotation", "scale", "translation", "affine", "shear", "brightness", "affine+brightness"),
        *("affine+shear", "translation+rotation", "swirl", "blur", "rotation+swirl", "affine+blur"),
    ],
)
def test_recovers_any_mechanism(name, glyphs):
    targets, truth = transformed(name, glyphs[:30])
    results = estimate(glyphs[:30], targets, f"pixels:{name}")
    spans = torch.tensor([p.high - p.low for p in mechkit.get_mechanism(name).space])
    assert ((params_of(results) - truth).abs() / spans).quantile(0.9, dim=0).max() < 0.005
    assert np.mean([result.status == "ok" for result in results]) >= 0.9
    assert (results[0].matrix is None) == (name in ("brightness", "blur") or "swirl" in name)


def test_solves_noisy_digits_from_another_resampler(digits):
    rng = np.random.default_rng(0)
    noisy = pairs.noisy(pairs.warped_pairs(digits[0][:200, 0].numpy(), pairs.AFFINE, rng), 0.1, rng)
    results = estimate(noisy.sources, noisy.targets, "affine")
    assert pairs.solved(np.stack([r.matrix for r in results]), noisy).mean() >= 0.985


def test_gain_is_not_biased_by_clipping_or_by_the_resampler(digits):
    warped = pairs.warped_pairs(digits[0][:50, 0].numpy(), pairs.AFFINE, np.random.default_rng(0))
    results = estimate(
        warped.sources, (1.4 * warped.targets).clip(0, 1), "pixels:affine+brightness"
    )
    assert params_of(results)[:, 4].median() == pytest.approx(1.4, abs=0.03)


def test_units_and_direction():
    y, x = np.mgrid[:32, :48]
    source, target = (
        np.exp(-((x - cx) ** 2 / 20 + (y - cy) ** 2 / 8)) for cx, cy in ((20, 16), (23, 14))
    )
    forward, backward = (
        one(source, target, "pixels:translation"),
        one(target, source, "pixels:translation"),
    )
    assert_found(forward, 0.02, dx=3, dy=-2)
    assert np.allclose(backward.matrix, forward.inverse, atol=0.02)
    assert np.allclose(forward.map_points([[20, 16]]), [[23, 14]], atol=0.02)
    assert np.allclose(forward.map_points([23, 14], inverse=True), [20, 16], atol=0.02)


@pytest.mark.parametrize("angle", [45, 90, -135, 179])
def test_an_l_shape_escapes_local_optima(angle):
    shape = np.zeros((48, 48), "uint8")
    shape[10:38, 14:20] = shape[32:38, 14:34] = 255
    assert_found(one(shape, moved(shape, angle)), angle=angle, scale=1)


def test_no_resampler_leaves_a_trace_that_matters(glyphs):
    large = Image.fromarray(photograph(256, 256))
    small = large.resize((64, 64), Image.Resampling.LANCZOS)
    ways = [
        (90, small.transpose(Image.Transpose.ROTATE_90)),
        (33, small.rotate(33, Image.Resampling.BICUBIC)),
        (33, large.rotate(33, Image.Resampling.BICUBIC).resize((64, 64), Image.Resampling.LANCZOS)),
    ]
    for angle, target in ways:
        assert_found(one(small, target, "rotation"), 0.1, angle=angle)


@pytest.mark.parametrize("shape", [(16, 16), (96, 128), (60, 300), (1200, 1600)])
def test_any_size_and_shape(shape):
    image = photograph(*shape)
    truth = {"angle": 12, "scale": 1.1, "dx": shape[0] / 20, "dy": -shape[0] / 30}
    assert_found(one(image, moved(image, **truth)), 0.5 if shape[0] < 20 else 0.1, **truth)


def test_unequal_sizes_are_reported_in_the_targets_pixels():
    source = photograph(120, 160)
    target = cv2.resize(moved(source, 25, 0.9, 4, -3), (480, 360), interpolation=cv2.INTER_CUBIC)
    assert_found(one(source, target), angle=25, scale=2.7, dx=12, dy=-9)


def test_a_canvas_that_grew_to_hold_the_turn_is_no_zoom():
    source = Image.fromarray(photograph())
    assert_found(
        one(source, source.rotate(40, Image.Resampling.BICUBIC, expand=True), "rotation"), angle=40
    )


def test_uneven_light_and_a_tone_curve_do_not_matter():
    image = photograph(200, 200)
    target = (moved(image, **TRUTH) / 255) ** 1.8 * np.linspace(0.05, 0.3, 200)[:, None]
    assert_found(one(image, target), **TRUTH)


def test_hue_alone_is_enough():
    pattern = photograph()[..., 0]
    source, target = (
        np.stack([p, 255 - p, 0 * p + 90], 2) for p in (pattern, moved(pattern, 30, 1.5))
    )
    assert_found(one(source, target), angle=30, scale=1.5)


def test_a_scan_with_specks_and_a_ruled_line_aligns_with_its_clean_symbol():
    clean = symbols.reference("R")
    page = moved(clean, -70, 0.8, 10, 5) * np.linspace(0.6, 0.9, 160)
    page[70:72], page[10:12, 10:12], page[140:142, 30:32] = 40, 20, 20
    assert_found(one(clean, page.astype("uint8")), 0.5, angle=-70, scale=0.8, dx=10, dy=5)


def test_noise_matches_itself_and_no_other():
    first, second = np.random.default_rng(0).random((2, 48, 48))
    same, other = estimate(first, [first, second])
    assert (same.status, other.status) == ("ok", "no_match")
    assert same.score > 0.99
    assert other.score < 0.1


def test_a_blank_is_flagged_and_the_rest_are_answered(glyphs):
    targets = glyphs[:3].clone()
    targets[1] = 0
    results = estimate(glyphs[:3], targets)
    assert [result.status for result in results] == ["ok", "blank", "ok"]
    assert (results[1].params, results[1].score, results[1].matrix) == (None, None, None)


@pytest.mark.parametrize("side", [28, 64, 96, 160])
@pytest.mark.parametrize("character", "OHX+")
def test_a_symmetric_shape_has_no_sure_pose(character, side):
    shape = np.minimum(symbols.reference(character), symbols.reference(character)[::-1, ::-1])
    shape = cv2.resize(shape, (side, side), interpolation=cv2.INTER_AREA)
    assert one(shape, moved(shape, 25)).status == "ambiguous"


@pytest.mark.parametrize("pitch", [16, 25, 50])
def test_graph_paper_has_no_sure_pose(pitch):
    paper = np.full((400, 400), 255, "uint8")
    paper[5::pitch] = paper[:, 5::pitch] = 60
    result = one(paper[:-10, :-10], paper[2:-8, 3:-7])
    assert result.status == "ambiguous"
    assert result.params["scale"] == pytest.approx(1, abs=0.001)


def text_page(seed):
    rng, page = np.random.default_rng(seed), Image.new("L", (620, 877), 255)
    for y in range(60, 817, 18):
        words = ("".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(15))
        ImageDraw.Draw(page).text((60, y), " ".join(words)[:82], fill=0, font_size=13)
    return np.asarray(page)


@pytest.mark.parametrize(("seed", "angle"), [(0, 180), (1, 180), (2, 90), (3, 2)])
def test_a_page_of_text_aligns_with_itself_and_with_no_other(seed, angle):
    page = text_page(seed)
    same, other = estimate(page, [moved(page, angle, 1, 20, -15), text_page(seed + 10)])
    assert_found(same, 0.05, dx=20, dy=-15)
    assert abs(same.params["angle"]) == pytest.approx(angle, abs=0.1)
    assert other.status == "no_match"


def test_pages_on_a_dark_lid_are_matched_by_their_text_and_not_their_outline():
    page, other = (np.pad(text_page(seed), 90, constant_values=25) for seed in (4, 5))
    same, blurred = moved(page, 3, 1, 12, -9), cv2.GaussianBlur(moved(page, 4), None, 2.5)
    results = estimate(page, [same, blurred, moved(other, 3, 1, 12, -9)])
    assert [result.status for result in results] == ["ok", "ok", "no_match"]


def test_a_quiet_scene_is_not_taken_for_ink_on_paper():
    crops = pairs.crop_pairs(300, pairs.AFFINE, np.random.default_rng(0), names=("retina",))
    results = estimate(crops.sources, crops.targets, "affine")
    assert pairs.solved(np.stack([r.matrix for r in results]), crops).all()


def test_faint_texture_fixes_a_pose_that_a_lone_edge_leaves_loose(monkeypatch):
    rim = skimage.data.retina()[:700, :700]
    monkeypatch.setattr(skimage.data, "retina", lambda: rim)
    crops = pairs.crop_pairs(400, pairs.AFFINE, np.random.default_rng(0), names=("retina",))
    results = estimate(crops.sources, crops.targets, "affine")
    assert pairs.solved(np.stack([r.matrix for r in results]), crops).mean() >= 0.975


def test_a_pose_outside_the_range_is_not_ok():
    image = photograph()
    assert one(image, moved(image, 100), "rotation").status == "out_of_range"
    assert one(image, moved(image, 170), "rotation").status != "ok"
    assert_found(
        one(image, moved(image, 170), "rotation", ranges={"angle": (-180, 180)}), angle=170
    )


def test_ranges_are_in_the_targets_pixels_and_may_be_fixed():
    image = photograph(200, 200)
    target = moved(image, 0, 1, 70, 0)
    ranges = {"dx": (60, 80), "scale": (1, 1)}
    result = one(image, target, "affine", ranges=ranges)
    assert_found(result, dx=70)
    assert result.params["scale"] == 1
    assert one(image, target, "affine", ranges={"dx": (-10, 10)}).status != "ok"


class Tilt(MatrixMechanism):
    name = "tilt"
    parameters = (Parameter("tilt", -0.02, 0.02, unit="1/pixels"),)

    def matrix(self, params):
        matrices = torch.eye(3).to(params).repeat(len(params), 1, 1)
        matrices[:, 2, 0] = params[:, 0]
        return matrices


class Ripple(mechkit.Mechanism):
    """Its wavelength is fixed in pixels, so it cannot be searched on a reduced image."""

    name = "ripple"
    parameters = (Parameter("height", -3, 3),)

    def apply(self, images, params):
        grid = torch.nn.functional.affine_grid(
            torch.eye(2, 3).expand(len(images), 2, 3), images.shape, False
        )
        wave = params[:, :, None] * (torch.arange(images.shape[2]) / 2).sin()[:, None]
        grid[..., 0] += 2 * wave / images.shape[3]
        return torch.nn.functional.grid_sample(images, grid, align_corners=False)


@pytest.mark.parametrize("mechanism", [Tilt(), Ripple()], ids=repr)
def test_unusual_mechanisms_work_on_large_images(mechanism):
    mechkit.register(mechanism)
    source = mechkit.open_images(photograph(160, 160)).read(0)[None]
    target, truth = transformed(mechanism, source, seed=3)
    assert params_of(estimate(source, target, f"pixels:{mechanism.name}")) == pytest.approx(
        truth, rel=0.01
    )


def test_aligned_targets_lie_on_their_source():
    source = photograph()
    Path("in").mkdir()
    Image.fromarray(moved(source, 20, 0.7)).save("in/shot.png")
    estimate(source, "in", aligned="out")
    difference = np.abs(np.asarray(Image.open("out/shot.png"), float) - source)
    assert difference[20:-20, 20:-20].mean() < 12
    with pytest.raises(MechkitError, match="overwrite an input"):
        estimate(source, "in", aligned="in")


def test_folders_that_would_pair_wrongly_are_refused(glyphs):
    for folder, names in (("one", "abc"), ("two", "bcd")):
        for name in names:
            mechkit.write_image(glyphs[0], f"{folder}/{name}.png")
    with pytest.raises(MechkitError, match="would pair with"):
        estimate("one", "two")
    with pytest.raises(MechkitError, match="as many sources"):
        estimate(glyphs[:2], glyphs[:3])


@pytest.mark.parametrize(("scene", "index"), [("boat", 4), ("leuven", 5)])
def test_real_photographs_align(data_folder, scene, index):
    folder = data_folder / "oxford" / scene
    result = one(folder / "img1.png", folder / f"img{index}.png")
    truth = np.loadtxt(folder / f"H1to{index}p") @ [425, 320, 1]
    assert result.status == "ok"
    assert np.linalg.norm(result.map_points([425, 320]) - truth[:2] / truth[2]) < 3
