"""References that are prepared once, their index, and pretrained embeddings."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mechkit
from examples.benchmarks import symbols
from mechkit import MechkitError, Recognizer
from mechkit.extend import EmbeddingSource
from mechkit.learning.model import read_tensors, write_tensors
from mechkit.recognition import attempts
from mechkit_plugins.correlation import Correlation
from mechkit_plugins.search import Search
from tests.helpers import photograph, share_right, transformed

PINNED = Path(__file__).parent / "indexes" / "version1.index"
FONTS = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif"


def printed(characters):
    return {c: [symbols.reference(c, font) for font in FONTS] for c in characters}


def summary(results):
    return [(r.label, r.status, round(r.score, 3)) for r in results]


@pytest.fixture(scope="module")
def scans():
    rng = np.random.default_rng(0)
    return [symbols.scan(c, rng) for c in "FRG4"]


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer(printed("FRG"))


def test_adding_and_removing_answer_as_building_does(recognizer, scans):
    grown = Recognizer(printed("4R"))
    grown.add(printed("G"))
    grown.add(printed("F")["F"], "F")
    assert [r.label for r in grown(scans)] == list("FRG4")
    grown.remove("4")
    assert (grown.classes, len(grown)) == (list("FGR"), 9)
    assert summary(grown(scans)) == summary(recognizer(scans))


@pytest.mark.parametrize(
    ("labels", "message"), [("Q", "Unknown class 'Q'"), ("FRG", "every class")]
)
def test_a_refused_removal_changes_nothing(recognizer, labels, message):
    with pytest.raises(MechkitError, match=message):
        recognizer.remove(*labels)
    assert len(recognizer) == 9


def test_the_order_of_the_references_changes_nothing(glyphs):
    references, queries = mechkit.open_images("glyphs:train"), transformed("rotation", glyphs)[0]
    backwards = references.select(range(len(references))[::-1])
    first, second = (Recognizer(own, "rotation")(queries) for own in (references, backwards))
    assert [r.to_dict() for r in first] == [r.to_dict() for r in second]


def test_threads_get_the_answers_of_lone_calls(scans):
    recognizer = Recognizer({c: symbols.reference(c) for c in "FRG"})
    queries = 2 * [*scans, photograph()]  # the photograph makes one of them prepare an attempt
    with ThreadPoolExecutor(4) as pool:
        together = [result for [result] in pool.map(recognizer, queries)]
    assert summary(together) == summary(recognizer(query)[0] for query in queries)


def test_an_index_needs_neither_its_images_nor_its_model_nor_new_trials(cli, scans, monkeypatch):
    for label, pages in printed("FRG").items():
        Path("symbols", label).mkdir(parents=True)
        for n, page in enumerate(pages):
            Image.fromarray(page).save(f"symbols/{label}/{n}.png")
    Image.fromarray(scans[1]).save("scan.png")
    mechkit.load_model("affine").save("model")
    options = "--model", "model", "--range", "angle=-180:180"
    before = cli.rows("classify", "scan.png", "--references", "symbols", *options)
    [row] = cli.rows("index", "symbols", "--out", "index", *options)
    assert row == {"index": "index", "references": 9, "classes": list("FGR")}
    shutil.rmtree("symbols")
    Path("model").unlink()
    monkeypatch.delattr(attempts, "_calibrated")
    assert cli.rows("classify", "scan.png", "--references", "index", "--report", "r.html") == before
    assert before[0]["label"] == "R"
    assert Path("r.html").read_text().count("<img") >= 5


@pytest.mark.parametrize("path", sorted(PINNED.parent.iterdir()), ids=lambda path: path.stem)
def test_the_pinned_indexes_still_answer(scans, path):
    results = Recognizer.load(path)(scans)
    assert [(r.label, r.status) for r in results[:3]] == [(c, "ok") for c in "FRG"]
    assert results[3].status == "no_match"


def rewritten(**changes):
    def damage(path):
        tensors, header = read_tensors(path)
        write_tensors(path, tensors, header | changes)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short.*mechkit index"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "checksum.*mechkit index"),
        (lambda path: path.write_text("hello"), "not a mechkit index"),
        (lambda path: mechkit.load_model("rotation").save(path), "not a mechkit index"),
        (rewritten(labels=["F"]), "parts do not agree"),
        (rewritten(index_version=99), "newer mechkit"),
        (Path.unlink, "does not exist"),
    ],
)
def test_a_damaged_index_gets_a_clear_error(damage, message):
    damage(path := Path(shutil.copy(PINNED, "index")))
    with pytest.raises(MechkitError, match=message):
        Recognizer.load(path)


def test_an_index_is_no_model_and_no_output(cli):
    shutil.copy(PINNED, "index")
    with pytest.raises(MechkitError, match="is an index"):
        mechkit.load_model("index")
    refusal = cli("classify", "glyphs", "--references", "index", "--csv", "index", exit_code=2)
    assert "overwrite an input" in refusal.stderr


@pytest.mark.parametrize("verifier", [Search, Correlation])
def test_a_range_in_pixels_prepares_once_for_all_sizes(verifier, monkeypatch):
    prepare, calls = verifier.prepare, []
    monkeypatch.setattr(verifier, "prepare", lambda *given: calls.append(1) or prepare(*given))
    whole = photograph(128, 128)
    known = {"a": whole[:64, 32:96], "b": whole[64:, 64:]}
    if verifier is Search:
        known = {"a": symbols.reference("F"), "b": symbols.reference("G")}
    queries = [Image.fromarray(known["b"]).resize((side, side)) for side in range(60, 120, 5)]
    results = mechkit.classify(queries, known, ranges={"dx": (-10, 10), "angle": (-20, 20)})
    assert ({r.label for r in results}, calls) == ({"b"}, [1])


def tagged(images):
    """An embedding that knows what mechkit cannot: the class is the tone of the centre."""
    tones = images[:, 0, 54:58, 54:58].mean((1, 2))
    return torch.nn.functional.normalize((-200 * (tones[:, None] - torch.arange(5) / 4) ** 2).exp())


def test_the_references_decide_how_far_an_embedding_is_believed(glyphs):
    generator = torch.Generator().manual_seed(0)
    noise, labels = torch.rand(100, 1, 28, 28, generator=generator), np.arange(100) % 5
    noise[:, :, 13:15, 13:15] = torch.from_numpy(labels / 4).view(-1, 1, 1, 1)
    known = mechkit.ArrayImages(noise[:60], labels[:60])
    results = mechkit.classify(noise[60:], known, "rotation", embedding=tagged)
    assert share_right(results, labels[60:].astype(str)) > 0.9

    def useless(images):
        return torch.nn.functional.normalize(torch.randn(len(images), 8, generator=generator))

    results = mechkit.classify(glyphs, "glyphs:train", "rotation", embedding=useless)
    assert share_right(results, mechkit.open_images("glyphs:test").labels) > 0.95


def test_a_plugins_embedding_is_named_in_the_index_and_sees_each_reference_once(scans):
    seen = []

    def spy(images):
        seen.append(len(images))
        return torch.nn.functional.normalize(images.mean(1).flatten(1)[:, ::50])

    mechkit.register(EmbeddingSource("spy", lambda text, device: {"small": spy}[text]))
    mechkit.index({c: symbols.reference(c) for c in "FR"}, "index", embedding="spy:small")
    loaded = Recognizer.load("index")
    loaded.add(symbols.reference("G"), "G")
    assert seen == [2, 1]
    assert loaded(scans[2])[0].label == "G"
    assert seen == [2, 1, 2]


def test_a_backbone_opens_from_a_folder(cli, scans):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(**sizes, intermediate_size=8)).save_pretrained(
        "vit"
    )
    Path("vit/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
    known = {c: symbols.reference(c) for c in "FRG"}
    assert [r.label for r in mechkit.classify(scans[:3], known, embedding="vit")] == list("FRG")
    Path("empty").mkdir()
    refusal = cli("index", "glyphs", "--out", "index", "--embedding", "empty", exit_code=2)
    assert "Cannot load the embedding 'empty'" in refusal.stderr


def test_dinov2_knows_what_cifar_shows(data_folder):
    pytest.importorskip("transformers")
    known, queries = "cifar10:train", mechkit.open_images("cifar10:test").thinned(40)
    options = {"model": "rotation", "per_class": 4, "ranges": {"angle": (0, 0)}}
    try:
        results = mechkit.classify(queries, known, embedding="facebook/dinov2-small", **options)
    except MechkitError as error:
        if "Cannot load the embedding" not in str(error):
            raise
        pytest.skip("needs facebook/dinov2-small, from the hub or its cache")
    without = share_right(mechkit.classify(queries, known, **options), queries.labels)
    assert share_right(results, queries.labels) > without + 0.15
