import cv2
import numpy as np
import pytest
import skimage.transform
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mechkit
from examples.benchmarks.pairs import by_the_conventions
from mechkit import MechkitError, get_mechanism
from mechkit.testing import parametrize_with_checks, strategies

MATRICES = ["rotation", "scale", "translation", "affine", "shear", "affine+shear"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


def run(name, images, *values):
    return get_mechanism(name)(images, torch.tensor([values], dtype=torch.float32))


@parametrize_with_checks([*MATRICES, "perspective", "lens", "brightness", "affine+brightness"])
def test_laws(subject, check):
    check(subject)


@pytest.mark.parametrize("name", MATRICES)
@seeded
@given(data=st.data())
def test_agrees_with_opencv_and_scikit_image(name, data):
    mechanism = get_mechanism(name)
    case = data.draw(strategies.cases(mechanism, patterns=["noise"]))
    image, shape = case.images[0].permute(1, 2, 0).numpy(), case.picture.shape
    matrix = by_the_conventions(case.values[0], shape)
    ours = mechanism(case.images, case.params)[0].permute(1, 2, 0).numpy()

    assert np.allclose(mechanism.pixel_matrix(case.params, shape, shape)[0], matrix, atol=1e-3)
    # OpenCV 4 rounds positions to a 32nd of a pixel.
    assert (
        np.abs(ours - cv2.warpAffine(image, matrix[:2], shape[::-1]).reshape(ours.shape)).max()
        < 0.04
    )
    theirs = skimage.transform.warp(image, np.linalg.inv(matrix), order=1, clip=False)
    assert np.abs(ours - theirs).max() < 1e-3


@pytest.mark.parametrize(("name", "values"), [("rotation", [90]), ("affine", [90, 1, 0, 0])])
def test_positive_angles_turn_counter_clockwise(name, values):
    image = torch.zeros(1, 1, 7, 7)
    image[0, 0, 1, 4] = 1
    assert run(name, image, *values)[0, 0, 2, 1] == pytest.approx(1, abs=1e-5)


def test_the_grid_has_no_half_pixel_offset():
    ramp = torch.arange(16.0).view(1, 1, 4, 4)
    assert torch.allclose(run("translation", ramp, 0, 0), ramp, atol=1e-5)
    assert run("translation", ramp, 1, 0)[0, 0, 0].tolist() == pytest.approx([0, 0, 1, 2], abs=1e-5)


def test_half_precision_images_keep_their_dtype_and_accuracy():
    image = torch.rand(1, 1, 512, 512, generator=torch.Generator().manual_seed(0))
    out = run("rotation", image.half(), 17)
    assert out.dtype == torch.float16
    assert (out - run("rotation", image, 17)).abs().max() < 0.01
    with torch.autocast("cpu", torch.bfloat16):
        assert (out - run("rotation", image, 17)).abs().max() < 0.01


@pytest.mark.parametrize("count", range(6))
def test_broadcasting_equals_a_loop(count):
    affine, generator = get_mechanism("affine"), torch.Generator().manual_seed(0)
    images, params = torch.rand(5, 1, 9, 9, generator=generator), affine.sample(5, generator)
    many_params, many_images = (
        affine(images[:1], params[:count]),
        affine(images[:count], params[:1]),
    )
    assert many_params.shape == many_images.shape == (count, 1, 9, 9)
    for i in range(count):
        assert torch.allclose(many_params[i], affine(images[:1], params[i, None])[0], atol=1e-5)
        assert torch.allclose(many_images[i], affine(images[i, None], params[:1])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("scale", 0, "above 0"),
        ("rotation", float("nan"), "NaN"),
        ("rotation", float("inf"), "infinite"),
    ],
)
def test_degenerate_parameters_are_refused(name, value, message):
    with pytest.raises(MechkitError, match=message):
        run(name, torch.rand(1, 1, 8, 8), value)


def test_a_half_pixel_shift_neither_overshoots_nor_wraps():
    square = np.zeros((12, 12), "uint8")
    square[4:8, 4:8] = 255
    mechkit.apply("translation", square, {"dx": 0.5}, out="out.png")
    row = np.asarray(Image.open("out.png"))[5].astype(int)
    assert np.abs(row - [0, 0, 0, 0, 128, 255, 255, 255, 128, 0, 0, 0]).max() <= 1


def test_a_large_image_is_warped_in_strips_without_seams():
    image = torch.rand(1, 1, 1501, 1500)
    assert torch.allclose(
        run("translation", image, 0, 3)[..., 3:, :], image[..., :-3, :], atol=1e-3
    )


def test_gain_multiplies_then_clips():
    image = torch.tensor([0.2, 0.8]).view(1, 1, 1, 2)
    assert run("brightness", image, 1.5).flatten().tolist() == pytest.approx([0.3, 1])


def test_composed_matrices_resample_once():
    image = torch.rand(1, 1, 16, 16)
    assert torch.allclose(run("rotation+rotation", image, 40, -40), image, atol=1e-4)


def test_a_sum_applies_its_parts_in_order():
    image = torch.zeros(1, 1, 9, 9)
    image[0, 0, 4, 4] = 1
    assert run("translation+rotation", image, 3, 0, 90)[0, 0, 1, 4] == pytest.approx(1, abs=1e-4)
    assert run("rotation+translation", image, 90, 3, 0)[0, 0, 4, 7] == pytest.approx(1, abs=1e-4)


@pytest.mark.usefixtures("third_party")
def test_clashing_names_are_qualified_and_ranges_survive_composing():
    assert get_mechanism("rotation+swirl+swirl").space.names == (
        "angle",
        "swirl.angle",
        "swirl2.angle",
    )
    wide = get_mechanism("rotation+scale").with_ranges({"angle": (-180, 180)}) + get_mechanism(
        "blur"
    )
    assert (wide.parameters[0].high, wide.invertible) == (180, False)


def test_pixel_ranges_follow_the_shorter_side():
    space = get_mechanism("affine").space.fitted((56, 90), (112, 200))
    assert [(p.low, p.high) for p in space] == [(-90, 90), (1.4, 2.6), (-20, 20), (-20, 20)]
