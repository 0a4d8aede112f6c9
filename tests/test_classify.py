from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mechkit
from examples.benchmarks import symbols
from mechkit import ArrayImages, Classifier, MechkitError, classify
from mechkit_plugins.classifier import train_classifier
from tests.helpers import moved, photograph, share_right, transformed

KNOWN = "EFLPRGJ4"


@pytest.fixture(scope="module")
def alphabet():
    """Upright test glyphs, their labels, and a classifier that saw only upright ones."""
    test = mechkit.open_images("glyphs:test")
    return (
        test.stack(28),
        test.labels,
        train_classifier(mechkit.open_images("glyphs"), 60, device="cpu"),
    )


@pytest.fixture(scope="module")
def references():
    return ArrayImages(np.stack([symbols.reference(c) for c in KNOWN]), list(KNOWN))


def test_rotated_digits(digits):
    images, labels = digits
    results = classify(transformed("rotation", images)[0], "mnist:train", "rotation")
    sure = [
        (result, label)
        for result, label in zip(results, labels, strict=True)
        if result.status == "ok"
    ]
    assert share_right(results, labels) >= 0.96
    assert len(sure) >= 0.88 * len(results)
    assert share_right(*zip(*sure, strict=True)) >= 0.98


@pytest.mark.usefixtures("third_party")
@pytest.mark.parametrize("verifier", ["search", "pairwise"])
@pytest.mark.parametrize(
    "name", ["rotation", "affine+brightness", "swirl", "blur", "affine+blur", "rotation+swirl"]
)
def test_evidence_rebuilds_the_query_for_any_mechanism(name, verifier, glyphs):
    upright = torch.nn.functional.pad(glyphs[:10], (6, 6, 6, 6))
    queries, _ = transformed(name, upright)
    results = classify(
        queries, ArrayImages(upright, range(10)), f"pixels:{name}", verifier=verifier
    )
    assert sum(result.reference == f"array#{n}" for n, result in enumerate(results)) >= 9
    params = torch.tensor([list(result.params.values()) for result in results])
    rebuilt = mechkit.get_mechanism(name)(upright, params)
    assert (
        (rebuilt - queries).square().sum((1, 2, 3)) / queries.square().sum((1, 2, 3))
    ).median() < 0.02


def test_evidence_is_in_the_pixels_of_the_files(references):
    query = moved(
        np.pad(symbols.reference("R"), ((40, 40), (90, 90)), constant_values=255), 130, 0.6, 50, -20
    )
    [result] = classify(query, references)
    assert (result.label, result.status, result.decided_by) == ("R", "ok", "verifier")
    assert list(result.params.values()) == pytest.approx([130, 0.6, 50, -20], abs=0.7, rel=0.01)
    assert result.map_points([79.5, 79.5]) == pytest.approx([169.5 + 50, 119.5 - 20], abs=0.7)
    assert result.matches[1].label != "R"


@pytest.mark.parametrize("ruled", [False, True])
def test_scanned_symbols(references, ruled):
    rng = np.random.default_rng(0)
    results = classify([symbols.scan(c, rng, ruled) for c in 4 * KNOWN], references)
    assert share_right(results, 4 * KNOWN) == 1
    assert np.mean([result.status == "ok" for result in results]) >= 0.9


def test_strangers_and_blanks_are_not_ok_but_a_symmetric_symbol_is():
    rng = np.random.default_rng(0)
    known = ArrayImages(np.stack([symbols.reference(c) for c in "OXF"]), list("OXF"))
    queries = [*(symbols.scan(c, rng) for c in "O&Ж"), np.full((50, 50), 200, "uint8")]
    assert [r.status for r in classify(queries, known)] == ["ok", "no_match", "no_match", "blank"]


def test_a_stroke_more_makes_a_stranger_however_unlike_the_classes_are():
    rng = np.random.default_rng(0)
    known = ArrayImages(np.stack([symbols.reference(c) for c in "OAXT"]), list("OAXT"))
    results = classify([symbols.scan(c, rng) for c in "OQQQÖ"], known)
    assert [r.status for r in results] == ["ok"] + 4 * ["no_match"]


def test_classes_of_unlike_members_do_not_let_strangers_in():
    rng = np.random.default_rng(0)
    known = ArrayImages(np.stack([symbols.reference(c) for c in "AOXT4S"]), list("aabbcc"))
    results = classify([symbols.scan(c, rng) for c in "AT&ЖR%"], known)
    assert [r.status for r in results] == 2 * ["ok"] + 4 * ["no_match"]


def test_classes_that_turn_into_each_other_are_ambiguous():
    rng = np.random.default_rng(0)
    twins = list("69dpnu+\N{MULTIPLICATION SIGN}")
    known = ArrayImages(np.stack([symbols.reference(c) for c in twins]), twins)
    results = classify([symbols.scan(c, rng) for c in "6dpnu" + 12 * "+"], known)
    statuses = [r.status for r in results]
    assert "ok" not in statuses
    assert statuses.count("ambiguous") >= 16  # one has a speck as large as a part


def test_a_nearly_symmetric_symbol_is_found_the_right_way_up():
    known = ArrayImages(np.stack([symbols.reference(c) for c in "S8F"]), list("S8F"))
    angles = np.linspace(-170, 170, 20)
    queries = [moved(symbols.reference(c), a) for c, a in zip(10 * "S8", angles, strict=True)]
    found = [result.params["angle"] for result in classify(queries, known)]
    assert found == pytest.approx(angles, abs=2)


def test_a_symbols_own_long_line_and_dot_are_not_clutter():
    rng = np.random.default_rng(0)
    known = ArrayImages(np.stack([symbols.reference(c) for c in "→>jȷ"]), list("→>jȷ"))
    assert (
        share_right(
            classify([symbols.scan(c, rng) for c in 3 * known.labels], known), 3 * known.labels
        )
        == 1
    )


def cropped(page):
    rows, columns = np.nonzero(page < 200)
    return page[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def as_folder(pages):
    Path("symbols").mkdir()
    for label, page in pages.items():
        Image.fromarray(page).save(f"symbols/{label}.png")
    return "symbols"


@pytest.mark.parametrize("font", ["DejaVuSans", "DejaVuSans-Bold"])
@pytest.mark.parametrize("crop_references", [False, True])
def test_symbols_cropped_to_their_ink_need_no_margin(font, crop_references):
    pages = {c: symbols.reference(c, font) for c in "AEFRB4"}
    tight = {c: cropped(page) for c, page in pages.items()}
    references, queries = (tight, pages) if crop_references else (pages, tight)
    results = classify(list(queries.values()), as_folder(references))
    assert [(r.label, r.status) for r in results] == [(c, "ok") for c in pages]


def test_a_narrow_reference_cropped_to_its_ink_keeps_its_gap():
    pages = {
        str(n): np.uint8(255 - 255 * symbols.symbol(c, side=129)) for n, c in enumerate("i!%+?")
    }
    references = as_folder({label: cropped(page) for label, page in pages.items()})
    assert [r.label for r in classify(list(pages.values()), references)] == list(pages)


@pytest.mark.parametrize(
    "change",
    [
        lambda page: Image.fromarray(page).rotate(20, Image.Resampling.BICUBIC, fillcolor=0),
        lambda page: np.pad(moved(page, 20, 0.4), ((900, 200), (300, 1200)), constant_values=255),
    ],
    ids=["black corners", "a large page"],
)
def test_what_surrounds_a_symbol_is_not_content(references, change):
    results = classify([change(symbols.reference(c)) for c in KNOWN], references)
    assert [(r.label, r.status) for r in results] == [(c, "ok") for c in KNOWN]


def test_thin_strokes_and_small_dots_tell_classes_apart():
    pages = {str(n): symbols.reference(c) for n, c in enumerate("|/1IlT-OO")}
    pages["8"][76:84, 76:84] = 0
    results = classify(list(pages.values()), as_folder(pages))
    assert [r.label for r in results] == list(pages)


def test_a_wider_canvas_is_no_change_of_scale(references):
    wider = np.pad(moved(symbols.reference("R"), 40), ((0, 0), (50, 50)), constant_values=255)
    [result] = classify(wider, references, "rotation")
    assert (result.label, result.status) == ("R", "ok")


class Contrast(mechkit.Mechanism):
    name = "contrast"
    parameters = (mechkit.Parameter("contrast", 0.3, 1, identity=1),)

    def apply(self, images, params):
        return 0.5 + params[:, :, None, None] * (images - 0.5)


def test_a_change_of_tone_is_measured_with_the_paper_in_place(references):
    mechkit.register(Contrast())
    [result] = classify(0.25 + symbols.reference("R") / 510, references, "pixels:contrast")
    assert (result.label, result.params["contrast"]) == ("R", pytest.approx(0.5, abs=0.02))


def test_polarity_and_size_change_nothing(alphabet):
    images, _, _ = alphabet
    queries, _ = transformed("rotation", images)
    plain = classify(queries, "glyphs:train", "rotation")
    large = mechkit.resize(1 - queries, (200, 200))
    assert [r.label for r in classify(1 - queries, "glyphs:train", "rotation")] == [
        r.label for r in plain
    ]
    assert share_right(classify(large, "glyphs:train", "rotation"), [r.label for r in plain]) > 0.95


def test_hue_alone_tells_classes_apart():
    ink = symbols.symbol("F")[..., None]
    colours = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
    pages = [np.uint8(255 + ink * (np.array(colour) - 255)) for colour in colours.values()]
    turned = [
        Image.fromarray(page).rotate(75, Image.Resampling.BICUBIC, fillcolor="white")
        for page in pages
    ]
    results = classify(turned, ArrayImages(np.stack(pages), list(colours)))
    assert [(r.label, r.status) for r in results] == [(name, "ok") for name in colours]


def test_photographs_of_mixed_sizes_are_references_too():
    whole = photograph(512, 512)
    tiles = {"face": whole[20:220, 120:320], "flag": whole[:180, :120], "helmet": whole[340:, 280:]}
    for name, tile in tiles.items():
        Path("tiles").mkdir(exist_ok=True)
        Image.fromarray(tile).save(f"tiles/{name}.png")
    results = classify([moved(tile, 115, 1.4, 8, -5) for tile in tiles.values()], "tiles")
    assert [(r.label, r.status) for r in results] == [(name, "ok") for name in tiles]
    assert [r.params["angle"] for r in results] == pytest.approx([115] * 3, abs=2)
    greys = classify([tile.mean(2) / 255 for tile in tiles.values()], "tiles")
    assert [(r.label, r.status) for r in greys] == [(name, "ok") for name in tiles]


def test_the_engine_rescues_an_upright_classifier(alphabet):
    images, labels, classifier = alphabet
    queries, _ = transformed("rotation", images)
    alone = classify(queries, "glyphs:train", "rotation", classifier=classifier, threshold=0)
    assert {(r.decided_by, r.reference, r.params) for r in alone} == {("classifier", None, None)}
    assert share_right(alone, labels) < 0.6
    assert (
        share_right(classify(queries, "glyphs:train", "rotation", classifier=classifier), labels)
        > 0.95
    )
    first = classify(queries, "glyphs:train", "rotation", classifier=classifier, top_k=1)
    assert [r.label for r in first] == [r.label for r in alone]


def test_an_overconfident_classifier_gets_no_more_say(alphabet):
    images, _, model = alphabet
    queries = transformed("rotation", images)[0] + 0.3 * images.roll(1, 0)

    def scores(factor):
        def classifier(batch):
            return factor * model(batch).tanh()

        results = classify(queries.clamp(max=1), "glyphs:train", "rotation", classifier=classifier)
        return [result.score for result in results]

    assert scores(15) == pytest.approx(scores(28), abs=0.01)


def test_a_classifier_needs_no_references(alphabet):
    images, labels, model = alphabet
    classifier = Classifier(model, size=28, classes=sorted(set(labels)))
    queries = mechkit.resize(transformed("rotation", images)[0], (56, 56))
    results = classify(queries, None, "rotation", classifier=classifier)
    assert share_right(results, labels) > 0.85
    assert (results[0].decided_by, results[0].params) == ("classifier", None)

    robust = mechkit.Robust(classifier, "rotation")
    assert [classifier.classes[k] for k in robust(queries).argmax(1)] == [r.label for r in results]
    assert len(list(robust.parameters())) == len(list(model.parameters()))


def test_undone_views_of_a_scene_have_no_flat_corners():
    corners = []

    def spy(views):
        corners.append(float(views[..., :4, :4].std((2, 3)).min()))
        return views.mean((2, 3))

    mechkit.Robust(spy)(torch.rand(1, 3, 64, 64))
    assert min(corners) > 0.05


def test_a_classifier_gets_its_own_size_preprocessing_and_class_order(alphabet):
    images, labels, model = alphabet

    def backwards(batch):
        assert batch.shape[1:] == (3, 56, 56)
        return model(mechkit.resize(-batch[:, :1], (28, 28))).flip(1).softmax(1)

    classifier = Classifier(backwards, 56, 3, torch.neg, sorted(set(labels), reverse=True))
    results = classify(images, "glyphs:train", "rotation", classifier=classifier, threshold=0)
    assert share_right(results, labels) > 0.95


@pytest.mark.parametrize("references", [None, "glyphs:train"])
def test_small_queries_are_enlarged_for_a_classifier_only_a_few_at_a_time(glyphs, references):
    held = []

    def spy(views):
        held.append(views.untyped_storage().nbytes())
        return views[:, 0, 0, :18]

    classify(glyphs, references, "rotation", classifier=Classifier(spy, size=256, channels=1))
    assert max(held) <= 2**22


def test_a_class_of_one_reference_allows_for_another_hand(digits):
    images, labels = digits
    queries, _ = transformed("rotation", images)
    draws = [classify(queries, "mnist:train", "rotation", per_class=1, seed=n) for n in range(3)]
    assert np.mean([share_right(results, labels) for results in draws]) > 0.84


def test_a_classifier_left_in_training_mode_is_neither_changed_nor_used_so(glyphs):
    model = torch.nn.Sequential(
        torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(784, 3)
    )
    classify(glyphs[:4], None, "rotation", classifier=model)
    assert model.training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"references": None}, "nothing to classify with"),
        ({"references": "noise"}, "no labels"),
        ({"top_k": 3}, "Add --classifier"),
        ({"classifier": lambda x: torch.zeros(len(x), 5)}, "one logit for each class"),
        ({"classifier": torch.nn.Linear(3, 18)}, "State its input"),
        ({"classifier": Classifier(torch.nn.Flatten(), classes="ab")}, "has no class"),
        ({"classifier": "nowhere:model"}, "MODULE:ATTRIBUTE"),
        ({"verifier": "serch"}, "Did you mean 'search'"),
    ],
)
def test_mistakes_are_named(glyphs, options, message):
    with pytest.raises(MechkitError, match=message):
        classify(glyphs[:2], **{"references": "glyphs:test", **options})


def test_references_are_embedded_once_however_many_batches_follow(glyphs, monkeypatch):
    from mechkit_plugins.search import Search

    prepare, calls = Search.prepare, []
    monkeypatch.setattr(
        Search, "prepare", lambda *arguments: calls.append(1) or prepare(*arguments)
    )
    results = classify(glyphs.repeat(9, 1, 1, 1), "glyphs:train", "rotation")
    assert calls == [1]
    assert [r.label for r in results] == 9 * [r.label for r in results[: len(glyphs)]]
