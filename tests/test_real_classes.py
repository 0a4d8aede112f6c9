"""Things as cameras show them: look-alikes, clutter, pages, and classes that are unknown."""

import itertools

import cv2
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import mechkit
from examples.benchmarks import symbols
from mechkit import ArrayImages, classify
from tests.helpers import moved, share_right, transformed

UPRIGHT = {"angle": (-20, 20)}


def outcomes(results):
    return [(r.label, r.status) for r in results]


def sign(text, rim=(200, 20, 20)):
    """A number in a ring, as a cut-out (160, 160, 4)."""
    image = np.zeros((160, 160, 4), "uint8")
    cv2.circle(image, (80, 80), 66, (*rim, 255), -1, cv2.LINE_AA)
    cv2.circle(image, (80, 80), 52, (255, 255, 255, 255), -1, cv2.LINE_AA)
    ink = np.hstack([symbols.symbol(c, "DejaVuSans-Bold", 72)[:, 18:54] for c in text])
    image[44:116, 44:116, :3] = 255 * (1 - ink[..., None])
    return image


def on_white(cut_out):
    return np.asarray(
        Image.alpha_composite(Image.new("RGBA", (160, 160), "white"), Image.fromarray(cut_out))
    )[..., :3]


def scenery(rng, side=160):
    whole = getattr(skimage.data, rng.choice(["astronaut", "coffee", "chelsea"]))()
    top, left = (rng.integers(length - side) for length in whole.shape[:2])
    return whole[top : top + side, left : left + side]


def photographed(cut_out, rng):
    """On clutter, at a slant, small, dim, grainy and with a corner hidden."""
    square = np.float32([[0, 0], [160, 0], [160, 160], [0, 160]])
    slant = cv2.getPerspectiveTransform(square, np.float32(square + rng.uniform(-12, 12, (4, 2))))
    layer = cv2.warpPerspective(cut_out, slant, (160, 160)) / 255
    image = layer[..., :3] * layer[..., 3:] + scenery(rng) / 255 * (1 - layer[..., 3:])
    image[:50, :60] = scenery(rng)[:50, :60] / 255
    image = rng.uniform(0.15, 0.5) * cv2.resize(image, (56, 56), interpolation=cv2.INTER_AREA)
    return (image + rng.normal(0, 0.008, image.shape)).clip(0, 1)


def turned(image, angle):
    """Mirrored at its edges, so that parts of its neighbours show."""
    matrix = cv2.getRotationMatrix2D((80, 80), angle, 0.92)
    return cv2.warpAffine(image, matrix, (160, 160), borderMode=cv2.BORDER_REFLECT)


@pytest.mark.parametrize("known", [["30", "50", "70", "80"], ["30"]])
def test_symbols_in_a_shared_frame_are_told_by_what_differs(known):
    texts = ["30", "50", "70", "80", "20", "60"]
    queries = [turned(on_white(sign(text)), 47 * n - 110) for n, text in enumerate(texts)]
    results = classify(queries, {text: on_white(sign(text)) for text in known})
    assert [r.label if r.status == "ok" else None for r in results] == [
        text if text in known else None for text in texts
    ]
    assert all((r.reason is None) == (r.status == "ok") for r in results)


def test_cut_outs_are_references_for_photographs():
    rng, texts = np.random.default_rng(0), ["30", "50", "70", "80", "14", "26"]
    recognizer = mechkit.Recognizer({text: sign(text) for text in texts}, ranges=UPRIGHT)
    results = recognizer([photographed(sign(text), rng) for text in 2 * texts])
    assert share_right(results, 2 * texts) == 1
    assert np.mean([r.status == "ok" for r in results]) >= 0.75
    assert "ok" not in {r.status for r in recognizer([scenery(rng, 64) for _ in range(2)])}


def test_colour_tells_photographed_classes_apart():
    rng, rims = np.random.default_rng(0), {"red": (200, 20, 20), "blue": (20, 20, 200)}
    shots = {
        name: [photographed(sign("30", rim), rng) for _ in range(9)] for name, rim in rims.items()
    }
    results = classify(
        shots["red"][5:] + shots["blue"][5:], {k: v[:5] for k, v in shots.items()}, ranges=UPRIGHT
    )
    assert [r.label for r in results] == 4 * ["red"] + 4 * ["blue"]


def test_outlines_are_told_by_their_teeth_from_one_reference_at_any_angle():
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 2000)

    def outline(teeth):
        bulges = sum(0.03 * np.cos(n * angles + rng.uniform(0, 6)) for n in (2, 3, 4))
        radius = 100 * (1 + bulges + 0.04 * np.cos(teeth * angles + rng.uniform(0, 6)))
        points = 150 + np.stack([radius * np.cos(angles), radius * np.sin(angles)], 1)
        return cv2.fillPoly(np.zeros((300, 300), "uint8"), [np.int32(points)], 255)

    kinds = {"smooth": 0, "wavy": 14, "toothed": 40}
    known = {name: outline(teeth) for name, teeth in kinds.items()}
    assert (
        share_right(classify([outline(n) for n in 3 * [*kinds.values()]], known), 3 * [*kinds]) == 1
    )


def test_a_model_of_any_slant_classifies_without_trying_them_all(glyphs):
    results = classify(glyphs[:18], "glyphs:train", "planar", per_class=2)
    assert share_right(results, mechkit.open_images("glyphs:test").labels[:18]) > 0.85
    assert {r.params["tilt_x"] for r in results} == {0}


def test_another_classs_background_does_not_decide():
    rng, letters = np.random.default_rng(1), "AFKR"
    grounds = [0.5 + scenery(rng) / 510 for _ in letters]

    def written(letter, ground):
        return np.uint8(255 * ground * (1 - symbols.symbol(letter, "DejaVuSans-Bold")[..., None]))

    known = {c: written(c, ground) for c, ground in zip(letters, grounds, strict=True)}
    queries = [turned(written(c, grounds[n - 1]), 70 * n) for n, c in enumerate(letters)]
    results = classify(queries, known)
    assert all(r.label == c for r, c in zip(results, letters, strict=True) if r.status == "ok")
    assert share_right(results, letters) >= 0.75


def form(boxes, words):
    """A blank (560, 400), by the seeds of its boxes and of its words."""
    page, layout, text = (
        np.full((560, 400), 255, "uint8"),
        *map(np.random.default_rng, (boxes, words)),
    )

    def write(count, place, size):
        word = "".join(text.choice(list("abcdeghkmnoprstuw "), count))
        cv2.putText(
            page, word, place, cv2.FONT_HERSHEY_SIMPLEX, size, 0, round(2.5 * size), cv2.LINE_AA
        )

    write(20, (35, 45), 0.7)
    for top in range(70, 510, 37):
        edges = np.linspace(35, 365, layout.integers(2, 5)).astype(int).tolist()
        for left, right in itertools.pairwise(edges):
            cv2.rectangle(page, (left, top), (right, top + 30), 0)
            write(12, (left + 4, top + 10), 0.3)
    return page


def filled(page, rng):
    page = page.copy()
    for top in range(70, 510, 37):
        x = np.arange(45, rng.integers(150, 350), 4)
        cv2.polylines(
            page, [np.int32([x, top + rng.uniform(14, 28, len(x))]).T], False, 40, 1, cv2.LINE_AA
        )
    return page


def on_a_desk(page, rng):
    corners = np.float32([[0, 0], [400, 0], [400, 560], [0, 560]])
    matrix = cv2.getPerspectiveTransform(
        corners, np.float32(corners + 50 + rng.uniform(-15, 15, (4, 2)))
    )
    desk = np.uint8(cv2.resize(rng.uniform(40, 90, (66, 50)), (500, 660)))
    return cv2.warpPerspective(
        np.uint8(0.85 * page), matrix, (500, 660), desk, borderMode=cv2.BORDER_TRANSPARENT
    )


def test_filled_pages_are_told_by_their_blanks():
    rng, blanks = (
        np.random.default_rng(0),
        {"first": form(0, 0), "twin": form(0, 1), "third": form(1, 2)},
    )
    pages = [filled(page, rng) for page in (*blanks.values(), form(2, 3))]
    queries = [shot for page in pages for shot in (moved(page, 178), on_a_desk(page, rng))]
    results = classify(queries, blanks)
    assert outcomes(results[:6]) == [(name, "ok") for name in blanks for _ in range(2)]
    assert "ok" not in {r.status for r in results[6:]}


def test_a_dot_makes_a_stranger_but_a_speck_does_not():
    rng, known = np.random.default_rng(0), {c: symbols.reference(c) for c in "ACEO"}
    results = classify([symbols.scan(c, rng) for c in "ACEOȦĊĖȮ"], known)
    assert [r.status for r in results] == 4 * ["ok"] + 4 * ["no_match"]
    assert "no counterpart" in results[4].reason


def test_what_a_ruled_line_hides_is_not_missing():
    rng, known = np.random.default_rng(1), {c: symbols.reference(c) for c in "ΨGVBXΦ"}
    results = classify([symbols.scan(c, rng, ruled=True) for c in 4 * [*known]], known)
    assert outcomes(results) == [(c, "ok") for c in 4 * [*known]]


@pytest.mark.parametrize("case", ["framed", "backgrounds", "pages"])
def test_the_labels_that_users_reported_are_right(data_folder, case):
    folder = data_folder / "cases" / "labels" / case
    queries = mechkit.open_images(folder / "queries")
    for result, label in zip(classify(queries, folder / "references"), queries.labels, strict=True):
        found = result.label if result.status == "ok" else "unknown"
        assert found == label or (case, found) == ("backgrounds", "unknown"), result


def test_of_equally_good_explanations_the_smaller_change_is_the_guess():
    known = {c: symbols.reference(c) for c in "69F"}
    results = classify([moved(known[c], 8) for c in "69"], known)
    assert outcomes(results) == [("6", "ambiguous"), ("9", "ambiguous")]
    assert "'9'" in results[0].reason


def test_more_references_for_some_classes_do_no_harm(data_folder):
    train = mechkit.open_images("mnist:train")
    held_out = train.select(range(57_000, 60_000))
    images, labels = held_out.stack(28), held_out.labels
    rows = [n for n, label in enumerate(labels) if label in "0123456"]
    queries, truth = transformed("rotation", images[rows])[0], np.array(labels)[rows]

    def mistakes(many, start):
        members = [np.flatnonzero(np.array(train.labels) == k) for k in "0123456"]
        chosen = [
            n for k, own in enumerate(members) for n in own[start:][: many if k in (3, 5, 6) else 5]
        ]
        results = classify(queries, train.select(chosen), "rotation")
        wrong = [r for r, label in zip(results, truth, strict=True) if r.label != label]
        return sum(r.status == "ok" for r in wrong)

    unbalanced, even = (sum(mistakes(many, 300 * n) for n in range(2)) for many in (200, 5))
    assert unbalanced <= even


@pytest.mark.parametrize("scale", [0.01, 30])
def test_references_that_show_nothing_leave_a_good_classifier_alone(scale):
    images, labels = (
        torch.rand(150, 1, 28, 28, generator=torch.Generator().manual_seed(0)),
        np.arange(150) % 6,
    )
    images[:, 0, 0, :6] = torch.eye(6)[labels]
    known = ArrayImages(images[:90], labels[:90])
    results = classify(images[90:], known, "rotation", classifier=lambda x: scale * x[:, 0, 0, :6])
    assert share_right(results, labels[90:].astype(str)) == 1


def test_a_classifier_that_fails_on_the_references_gets_little_say(glyphs):
    weights = torch.randn(784, 18, generator=torch.Generator().manual_seed(0))
    classifier = mechkit.Classifier(
        lambda x: 5 * x.flatten(1) @ weights, classes=mechkit.open_images("glyphs").classes
    )
    results = classify(glyphs, "glyphs:train", "rotation", classifier=classifier)
    assert share_right(results, mechkit.open_images("glyphs:test").labels) > 0.95
