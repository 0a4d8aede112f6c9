import gzip
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from PIL import Image

import mechkit
from mechkit import MechkitError, UnreadableImageError, open_images, read_image
from mechkit_plugins import datasets
from tests.helpers import photograph

COLOUR = photograph(40, 56)


def as_array(path):
    return read_image(path).permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        *((f"a.{suffix}", "RGB", 1e-6) for suffix in ("png", "PNG", "tif", "bmp")),
        *(("a.jpg", "RGB", 0.03), ("a.webp", "RGB", 0.04), ("a.png", "RGBA", 1e-6)),
        *(
            ("a.png", "P", 0.08),
            ("a.tiff", "P", 0.08),
            ("a.jpeg", "CMYK", 0.03),
            ("a.tif", "CMYK", 1e-6),
        ),
        ("снимок 1 写真.png", "RGB", 1e-6),
    ],
)
def test_every_way_to_save_reads_alike(name, mode, tolerance):
    Image.fromarray(COLOUR).convert(mode).save(name, quality=95)
    assert np.abs(as_array(name) - COLOUR / 255).mean() <= tolerance


@pytest.mark.parametrize(
    ("mode", "suffix"), [("1", "png"), ("1", "tif"), ("L", "bmp"), ("LA", "png"), ("RGB", "png")]
)
def test_grey_is_one_channel_however_it_is_stored(mode, suffix):
    Image.fromarray(255 * np.eye(9, dtype="uint8")).convert(mode).save(f"a.{suffix}")
    assert read_image(f"a.{suffix}").equal(torch.eye(9)[None])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_keep_their_depth(name):
    Image.fromarray(np.tile(np.uint16([0, 256, 32768, 65535]), (8, 2))).save(name)
    assert read_image(name)[0, 0, :4].tolist() == pytest.approx([0, 0.0039, 0.5, 1], abs=1e-4)


@pytest.mark.parametrize("name", ["b.jpg", "b.tif", "b.png", "b.webp"])
def test_orientation_metadata_is_obeyed(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(COLOUR).transpose(Image.Transpose.ROTATE_90).save(name, exif=exif, quality=95)
    assert mechkit.estimate(COLOUR, name)[0].params["angle"] == pytest.approx(0, abs=0.3)


@pytest.mark.parametrize(("ink", "ground"), [(0, 1), (255, 0)])
def test_a_stroke_on_transparency_survives(ink, ground):
    pixels = np.full((9, 9, 4), ink, "uint8")
    pixels[..., 3] = 255 * np.eye(9)
    Image.fromarray(pixels).save("a.png")
    assert read_image("a.png")[0, 0, :2].tolist() == [ink / 255, ground]


def test_files_that_cannot_be_one_image_say_why():
    picture = Image.fromarray(COLOUR)
    picture.save("pages.tif", save_all=True, append_images=[picture])
    picture.save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:900])
    Image.new("1", (9000, 9000)).save("huge.png")
    Image.new("L", (4, 40)).save("thin.png")
    Path("text.png").write_text("not an image")
    causes = {
        "pages.tif": "several pages",
        "cut.jpg": "truncated",
        "huge.png": "80 megapixels",
        "thin.png": "at least 8",
        "text.png": "unknown format",
    }
    for name, cause in causes.items():
        with pytest.raises(UnreadableImageError, match=cause):
            read_image(name)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: x.astype("float32"),
        lambda x: x.astype("int64"),
        lambda x: x.astype("uint16") * 257,
        lambda x: x[None],
        lambda x: torch.tensor(x).permute(2, 0, 1)[None] / 255,
        lambda x: torch.tensor(x).permute(2, 0, 1) / 255,
        Image.fromarray,
    ],
)
def test_arrays_as_people_hold_them_read_alike(convert):
    images = open_images(convert(COLOUR))
    assert len(images) == 1
    assert torch.allclose(images.read(0), torch.tensor(COLOUR).permute(2, 0, 1) / 255, atol=1e-6)


def test_npz_items_are_numbered_and_numeric_classes_sort_as_numbers():
    np.savez("set.npz", images=np.zeros((3, 9, 9), "uint8"), labels=[10.0, 2.0, 2.0])
    images = open_images("set.npz")
    assert (images.names[2], images.labels, images.classes) == (
        "set.npz#2",
        ["10", "2", "2"],
        ["2", "10"],
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((2, 9, 9))}, "no array named 'images'"),
        ({"images": np.zeros((2, 9, 9)), "labels": [1]}, "one label for each"),
        ({"images": np.zeros((0, 9, 9))}, "holds no images"),
        ({"images": np.zeros(9)}, "NxHxW"),
        ({"images": np.zeros((50, 784))}, "flattened"),
        ({"images": np.array([{}])}, "plain arrays"),
    ],
)
def test_an_ambiguous_npz_names_the_cause(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(MechkitError, match=message):
        open_images("set.npz")


def test_stray_files_are_not_data(caplog):
    for name in (
        "a/1.png",
        "b/deep/2.PNG",
        ".ipynb_checkpoints/3.png",
        "__MACOSX/a/._1.png",
        "a/._1.png",
    ):
        mechkit.write_image(torch.eye(9)[None], f"set/{name}")
    Path("set/c").mkdir()
    Path("set/a/loop").symlink_to(Path("set").resolve())
    for name in (".DS_Store", "notes.txt", "a/Thumbs.db"):
        Path("set", name).touch()
    assert open_images("set").labels == ["a", "b"]
    assert [record.args[0].name for record in caplog.records] == ["c"]


def test_noise_is_seeded_and_varied():
    first, again = (
        open_images("noise").sample(300, 32, torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert first.equal(again)
    assert first.shape == (300, 3, 32, 32)
    assert 0 <= first.min() < first.max() <= 1
    corners = first[:, :, 0, 0].mean(1)
    for kind in (corners < 0.01, corners > 0.99, first.std(1).amax((1, 2)) > 0.1):
        assert kind.sum() >= 5
    assert open_images("bernoulli").sample(99, 28, torch.Generator()).mean() == pytest.approx(
        0.3, abs=0.01
    )


@pytest.mark.usefixtures("data_folder")
@pytest.mark.parametrize(
    ("name", "shape", "label"),
    [
        ("mnist:test", (1, 28, 28), "7"),
        ("cifar10:test", (3, 32, 32), "3"),
        ("emnist:test", (1, 28, 28), "1"),
    ],
)
def test_public_sets_are_read_from_the_data_folder(name, shape, label):
    images = open_images(name)
    assert (images.read(0).shape, images.labels[0]) == (shape, label)


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.astype("uint8").tobytes())


def test_published_archives_are_unpacked_upright(monkeypatch):
    monkeypatch.setenv("MECHKIT_DATA", ".")
    image = np.arange(784).reshape(28, 28) % 251
    for folder in ("emnist", "cifar10", "fashion-mnist"):
        Path(folder).mkdir()
    Path("fashion-mnist/t10k-images-idx3-ubyte.gz").write_bytes(idx(image[None]))
    Path("fashion-mnist/t10k-labels-idx1-ubyte.gz").write_bytes(idx(np.array([2])))
    with zipfile.ZipFile("emnist/gzip.zip", "w") as archive:
        archive.writestr(
            "gzip/emnist-byclass-test-images-idx3-ubyte.gz", idx(np.stack([image, image.T]))
        )
        archive.writestr("gzip/emnist-byclass-test-labels-idx1-ubyte.gz", idx(np.array([4, 37])))
    with tarfile.open("cifar10/cifar-10-binary.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("cifar-10-batches-bin/test_batch.bin")
        member.size = 3073
        archive.addfile(member, io.BytesIO(bytes([5] + 1024 * [255] + 2048 * [0])))

    for name in ("emnist:byclass", "fashion-mnist:test"):
        assert open_images(name).labels == ["2"]
        assert np.allclose(open_images(name).read(0)[0], image / 255)
    assert open_images("cifar10:test").read(0).mean((1, 2)).tolist() == [1, 0, 0]


@pytest.fixture
def mirrors(monkeypatch):
    """A server on this machine with a cut file, and a whole one that it refuses once."""

    refusals = [503]

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if "good" in self.path and refusals:
                return self.send_error(refusals.pop())
            return super().do_GET()

        def log_message(self, *arguments):
            pass

    for folder, content in (("good", b"whole file"), ("cut", b"whole")):
        Path(folder).mkdir()
        Path(folder, "f.gz").write_bytes(content)
    monkeypatch.setenv("MECHKIT_CACHE", "cache")
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [
            f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("dead", "cut", "good")
        ]
        yield datasets.Remote("sample", urls, {"f.gz": hashlib.md5(b"whole file").hexdigest()})
        server.shutdown()


def test_dead_mirrors_cache_nothing_and_say_where_to_put_the_file(mirrors):
    with pytest.raises(
        MechkitError, match=r"HTTP 404.*wrong checksum.*Put f.gz in DIR/sample/.*MECHKIT_DATA"
    ):
        attrs.evolve(mirrors, mirrors=mirrors.mirrors[:2]).fetch("f.gz")
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]
    assert mirrors.fetch("f.gz").read_bytes() == b"whole file"


def test_a_download_shows_its_progress_on_a_terminal(mirrors, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    mirrors.fetch("f.gz")
    assert "100%" in capsys.readouterr().err
