"""The ways to give images, their order, and the limits on them."""

import io
import os
import threading
import zipfile
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
import torch
from PIL import Image

import mechkit
from mechkit import ArrayImages, MechkitError, open_images
from mechkit.data.batches import map_batches
from mechkit.data.files import FileImages, Item
from mechkit.data.memory import as_picture
from mechkit.learning.model import write_tensors
from tests.helpers import moved, photograph

COLOUR = photograph(48, 64)
CPU = torch.device("cpu")


def save(values, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(name, **options)


class Pairs(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(COLOUR).permute(2, 0, 1) / 255, torch.tensor(1 - index)


class OnlyRead(mechkit.ImageSet):
    name, names, labels = "own", ("own#0",), (None,)

    def read(self, index):
        return torch.tensor(COLOUR).permute(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (lambda path: path.read_bytes(), [None]),
        (lambda path: io.BytesIO(path.read_bytes()), [None]),
        (lambda path: {"x": path, 7: [COLOUR, path.read_bytes()]}, ["x", "7", "7"]),
        (lambda path: Pairs(), ["dog", "cat"]),
        (lambda path: ArrayImages([COLOUR, COLOUR[:20]], [1, 2]), ["1", "2"]),
        (lambda path: OnlyRead(), [None]),
    ],
    ids=["bytes", "file", "dict", "Dataset", "mixed sizes", "own set"],
)
def test_images_in_memory_read_as_by_path(make, labels):
    save(COLOUR, "a.png")
    images = open_images(make(Path("a.png")))
    assert list(images.labels) == labels
    assert images.picture(0).pixels.equal(mechkit.read_image("a.png"))
    assert images.read(0).equal(mechkit.read_image("a.png"))


@pytest.mark.parametrize("name", ["a.png", "a.bmp"])
def test_a_pillow_image_may_be_closed_once_it_is_opened_as_a_set(name):
    save(COLOUR, name)
    with Image.open(name) as image:
        images = open_images(image)
    assert (images.names, images.read(0).equal(mechkit.read_image(name))) == (["array#0"], True)


def test_numbered_names_pair_and_sort_as_numbers(glyphs):
    for n in range(1, 13):
        for name in (f"one/frame{n}.png", f"two/moved_{n:03}.png", f"classes/{n}/a.png"):
            mechkit.write_image(glyphs[n], name)
    pairs = [(r.source, r.target) for r in mechkit.estimate("one", "two", "rotation")]
    assert pairs == [(f"one/frame{n}.png", f"two/moved_{n:03}.png") for n in range(1, 13)]
    assert open_images("classes").classes == [str(n) for n in range(1, 13)]
    assert ArrayImages(glyphs[:3], ["s10", "s2", "s1"]).classes == ["s1", "s2", "s10"]


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], None], ids=["numbers", "text", "neither"])
def test_the_references_show_the_order_of_a_classifiers_outputs(order):
    known = mechkit.open_images("glyphs:train")
    firsts = known.select([known.labels.index(label) for label in known.classes[:3]]).stack(28)
    references = ArrayImages(firsts, ["1", "2", "10"])

    def classifier(images):
        return -torch.cdist(images.flatten(1), firsts[order or [1, 0, 0]].flatten(1))

    def labels():
        found = mechkit.classify(firsts, references, "rotation", classifier=classifier, threshold=0)
        return [result.label for result in found]

    if order:
        assert labels() == ["1", "2", "10"]
    else:
        with pytest.raises(MechkitError, match=r"classes=\["):
            labels()


def test_a_folder_gives_every_format_and_page():
    save(COLOUR, "set/a.pnm")
    save(COLOUR, "set/b.mpo", save_all=True, append_images=[Image.fromarray(COLOUR)])
    save(COLOUR, "set/c.tif", save_all=True, append_images=[Image.fromarray(COLOUR)])
    np.save("set/d.npy", COLOUR)
    images = open_images("set")
    assert images.names == [f"set/{n}" for n in ("a.pnm", "b.mpo", "c.tif#0", "c.tif#1", "d.npy")]
    assert {images.read(index).shape for index in range(5)} == {(3, 48, 64)}


def test_a_subfolder_that_cannot_be_listed_gets_a_warning(caplog, monkeypatch):
    save(COLOUR, "set/a/1.png")
    save(COLOUR, "set/a/locked/2.png")
    scandir = os.scandir

    def guarded(path):  # root could list it whatever its mode
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert open_images("set").names == ["set/a/1.png"]
    assert "set/a/locked: Permission denied" in caplog.text


def test_each_path_on_the_command_line_is_a_target(cli):
    for name in ("a.png", "b.png", "c.png"):
        save(COLOUR, name)
    rows = cli.rows("estimate", "a.png", "c.png", "b.png", "--model", "rotation")
    assert [(row["target"], row["status"]) for row in rows] == [("c.png", "ok"), ("b.png", "ok")]


def test_a_mask_keeps_a_fixed_bar_from_deciding(cli):
    scene = photograph(96, 128) // 4
    source, target = scene.copy(), moved(scene, dx=6)
    source[56:] = target[56:] = np.kron(np.indices((5, 16)).sum(0) ** 2 % 7 * 42, np.ones((8, 8)))[
        ..., None
    ]
    keep = np.zeros((96, 128), "uint8")
    keep[:56] = 1
    for values, name in (
        (source, "a.png"),
        (target, "b.png"),
        (keep, "m.png"),
        (keep[8:], "n.png"),
    ):
        save(values, name)
    command = ["estimate", "a.png", "b.png", "--model", "affine"]
    [row] = cli.rows(*command, "--mask", "m.png", "--target-mask", "m.png")
    assert row["params"]["dx"] == pytest.approx(6, abs=0.5)
    assert "n.png is 128x88 px" in cli(*command, "--mask", "n.png", exit_code=2).stderr


def test_a_users_scale_is_in_true_pixels():
    target = photograph(200, 200)
    [result] = mechkit.estimate(target[60:140, 60:140], target, ranges={"scale": (1, 1)})
    assert result.params["scale"] == 1
    assert result.map_points([0, 0]) == pytest.approx([60, 60], abs=0.2)


def test_a_gain_is_measured_between_images_of_any_range():
    counts = 9.0 * COLOUR[..., 0] + 100
    [result] = mechkit.estimate(counts, 0.7 * counts, "pixels:brightness")
    [usual] = mechkit.estimate(COLOUR / 1, 0.7 * COLOUR / 255, "pixels:brightness")
    assert [result.params["gain"], usual.params["gain"]] == pytest.approx([0.7, 0.7], abs=0.01)


def test_a_sliver_gets_its_own_row():
    sliver = np.resize(COLOUR[..., 0], (8, 100_000))
    images = [COLOUR, sliver, COLOUR]
    results = mechkit.estimate(images, images, "rotation")
    assert [result.status for result in results] == ["ok", "unreadable", "ok"]
    assert "limit of 500:1" in results[1].error


def test_an_image_that_torch_fails_on_does_not_end_the_batch():
    def job(indices, batch):
        return torch.linalg.inv(batch.pixels).isfinite().flatten(1).all(1).tolist()

    images = ArrayImages(torch.eye(8) * torch.tensor([1.0, 1, 0, 1, 1]).view(5, 1, 1, 1))
    rows = list(map_batches([images], job, lambda _, error: str(error)[:22], CPU))
    assert rows == [True, True, "Cannot work on array#2", True, True]


def test_the_next_file_is_decoded_during_the_work_and_a_lone_source_only_once():
    reads, second_is_read = [], threading.Event()
    large = as_picture(np.zeros((1500, 1500), "uint8"))

    def page(file, name):
        reads.append(name)
        if name == "1":
            second_is_read.set()
        return large

    source, targets = (FileImages("", [Item(n, None, b"", page) for n in ns]) for ns in ("s", "01"))
    rows = map_batches([source, targets], lambda *_: [second_is_read.wait(30)], None, CPU)
    assert (list(rows), reads) == ([True, True], ["s", "0", "1"])


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def test_declared_sizes_are_refused_by_name_before_anything_is_unpacked():
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("images.npy", npy_header((10_000, 1000, 1000)))
    with pytest.raises(MechkitError, match="limit of 8 GB"):
        open_images("a.npz")
    with pytest.raises(MechkitError, match="limit of 1,000,000 a file"):
        open_images(npy_header((10**9, 8, 8))).read(0)
    with pypdfium2.PdfDocument.new() as document:
        document.new_page(14_000, 14_000)
        document.save("a.pdf")
    with pytest.raises(MechkitError, match="limit of 80 megapixels"):
        mechkit.read_image("a.pdf")


@pytest.mark.parametrize("change", [{"size": 0}, {"size": 100_000}, {"channels": 10**9}])
def test_a_model_files_sizes_are_limited(change):
    model = mechkit.load_model("rotation")
    write_tensors("m.safetensors", model.network.state_dict(), model.describe() | change)
    with pytest.raises(MechkitError, match="outside the limit of"):
        mechkit.load_model("m.safetensors")
