"""Whatever is written in a supported type and format is read back the same."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pypdfium2
import pytest
import tifffile
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image, ImageOps

import mechkit
from mechkit import open_images, read_image
from mechkit.data.memory import as_picture
from mechkit.data.picture import Calibration, Picture
from mechkit.data.writing import fits_png, write_picture, write_stack
from tests.helpers import photograph

COLOUR = photograph(40, 56)
GREY = COLOUR[..., 1]
DEEP = COLOUR.astype("uint16") * 251 + 7
TYPES = ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
seeded = settings(
    max_examples=12, derandomize=True, database=None, deadline=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip


def images(dtype, channels=(1, 2, 3, 4)):
    shapes = st.tuples(st.integers(8, 12), st.integers(8, 12), st.sampled_from(channels))
    return arrays.arrays(dtype, shapes.map(lambda shape: shape[:2] if shape[2] == 1 else shape))


def assert_holds(picture, values):
    np.testing.assert_array_equal(picture.array(), values, strict=True)
    assert picture.pixels.isfinite().all()
    assert 0 <= picture.tensor().min() <= picture.tensor().max() <= 1


@pytest.mark.parametrize("dtype", TYPES)
@seeded
@given(st.data(), st.sampled_from("<>"), st.sampled_from([None, "zlib", "lzw"]), st.booleans())
def test_a_tiff_is_read_as_written(dtype, data, byteorder, compression, is_planar):
    values = data.draw(images(dtype, [1] if dtype == "bool" else [1, 3, 4]))
    is_planar &= values.ndim == 3
    tifffile.imwrite(
        "a.tif",
        np.moveaxis(values, 2, 0) if is_planar else values,
        photometric="rgb" if values.ndim == 3 else "minisblack",
        planarconfig="separate" if is_planar else None,
        byteorder=byteorder,
        compression=None if dtype == "bool" else compression,
    )
    assert_holds(as_picture("a.tif"), values)


@pytest.mark.parametrize("dtype", TYPES)
@seeded
@given(st.data(), st.sampled_from("<>"), st.sampled_from("CF"))
def test_numpy_files_are_read_as_written(dtype, data, byteorder, order):
    values = data.draw(images(dtype))
    stack = np.stack([values[::-1], values]).astype(values.dtype.newbyteorder(byteorder), order)
    np.save("a.npy", stack)
    np.savez("a.npz", images=stack)
    for given_as in ("a.npy", "a.npz", stack, Path("a.npy").read_bytes()):
        assert_holds(open_images(given_as).picture(1), values)


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels"),
    [
        *(("png", "bool", [1]), ("png", "u1", [1, 2, 3, 4]), ("png", "u2", [1])),
        *(("bmp", "u1", [1, 3]), ("webp", "u1", [3]), ("pfm", "f4", [1])),
        *(("pnm", "bool", [1]), ("pnm", "u1", [1, 3]), ("pnm", "u2", [1])),
    ],
)
@seeded
@given(st.data())
def test_what_pillow_saves_is_read_as_written(suffix, dtype, channels, data):
    values = data.draw(images(dtype, channels))
    Image.fromarray(values).save(f"a.{suffix}", lossless=True)
    assert_holds(as_picture(f"a.{suffix}"), values)


@pytest.mark.parametrize("dtype", TYPES)
@seeded
@given(st.data(), st.sampled_from([None, (300, 150)]))
def test_a_picture_is_written_as_it_came(dtype, data, dpi):
    values = data.draw(images(dtype, [1] if dtype == "bool" else [1, 2, 3, 4]))
    picture = Picture.from_array(values, "a", calibration=Calibration(dpi))
    assert fits_png(picture) == (dtype in ("bool", "u1", "u2"))
    for name in ("a.png", "a.tif") if fits_png(picture) else ("a.tif",):
        write_picture(picture, name)
        again = as_picture(name)
        assert_holds(again, values)
        assert again.calibration.resolution == (dpi and pytest.approx(dpi, abs=0.02))


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_thumbnail(is_first):
    file, pages = io.BytesIO(), [(COLOUR, 0), (COLOUR[::4, ::4], 1)]
    with tifffile.TiffWriter(file) as writer:
        for values, kind in pages[::-1] if is_first else pages:
            writer.write(values, subfiletype=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda: with_thumbnail(True), COLOUR),
        (lambda: with_thumbnail(False), COLOUR),
        (lambda: tiff(~DEEP[..., 0], photometric="miniswhite"), DEEP[..., 0]),
        (lambda: tiff(GREY < 99, photometric="miniswhite"), GREY >= 99),
        (lambda: saved(Image.fromarray(GREY > 99), "TIFF", compression="group4"), GREY > 99),
        (lambda: imagecodecs.png_encode(DEEP), DEEP),
        (lambda: b"P6 56 40 65535\n" + DEEP.astype(">u2").tobytes(), DEEP),
    ],
    ids=["thumbnail first", "thumbnail last", "white is 0", "1 bit", "fax", "deep PNG", "deep PPM"],
)
def test_other_layouts_give_the_picture(make, values):
    images = open_images(make())
    assert len(images) == 1
    assert_holds(images.picture(0), values)


@pytest.mark.parametrize(
    ("kind", "options"), [("AVIF", {"quality": 95}), ("TIFF", {"compression": "jpeg"}), ("PDF", {})]
)
def test_lossy_formats_keep_their_size_and_look(kind, options):
    values = as_picture(saved(Image.fromarray(COLOUR), kind, **options)).array()
    assert np.abs(values - COLOUR.astype(int)).mean() < 10


def test_a_heic_photograph_is_read():
    # Red, with a blue left half. No library here can encode HEVC, so the file is kept.
    pixels = read_image(Path(__file__).parent / "images" / "halves.heic")
    assert pixels.shape == (3, 48, 64)
    assert pixels[:, 24, [8, 56]].T.round().tolist() == [[0, 0, 1], [1, 0, 0]]


def test_a_fourth_band_is_not_opacity_and_is_written_back():
    bands = np.dstack([DEEP, np.zeros_like(DEEP[..., 0])])
    picture = as_picture(tiff(bands, photometric="rgb", extrasamples=["unspecified"]))
    assert picture.mask is None
    assert picture.pixels.equal(as_picture(DEEP).pixels)
    write_picture(picture, "a.tif")
    assert_holds(as_picture("a.tif"), bands)
    assert not as_picture("a.tif").has_alpha


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_orientation_is_obeyed_by_path_and_through_pillow(name, orientation):
    stored = Image.fromarray(GREY)
    stored.getexif()[0x0112] = orientation
    stored.save(name, exif=stored.getexif())
    with Image.open(name) as opened:
        for given_as in (name, opened, stored):
            assert_holds(as_picture(given_as), np.asarray(ImageOps.exif_transpose(stored)))


def test_a_mistyped_exif_tag_does_not_hide_the_orientation():
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    values = as_picture(saved(Image.fromarray(np.rot90(GREY)), "JPEG", exif=exif)).array()
    assert np.abs(values - GREY.astype(int)).mean() < 10


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x * 1.5,
        lambda x: 270 + x / 5,
        lambda x: (x - x.mean()) / x.std(),
        lambda x: x * 1e-9,
        lambda x: x / 200 - 0.1,
        lambda x: (x * 9 - 1000).astype("int16"),
        lambda x: (x + 2**31).astype("uint32"),
        lambda x: (x // 64).astype("uint16"),
    ],
    ids=["382", "kelvin", "standardised", "tiny", "overshoot", "signed", "32 bits", "few counts"],
)
def test_no_range_of_values_is_clipped_or_blank(convert):
    values = convert(GREY.astype(float))
    for pixels in (as_picture(values).pixels, open_images(values).read(0)):
        assert np.corrcoef(pixels.flatten(), values.flatten())[0, 1] == pytest.approx(1, abs=1e-6)
    assert mechkit.estimate(GREY, values, "affine")[0].status == "ok"


def test_nan_and_transparency_are_masked_unless_they_draw_the_picture():
    inside = np.zeros(GREY.shape, bool)
    inside[5:30, 8:50] = True
    for values in (np.where(inside, GREY, np.nan), np.dstack([COLOUR, np.uint8(255 * inside)])):
        picture = as_picture(values)
        assert (picture.mask[0].numpy() == inside).all()
        assert picture.pixels.isfinite().all()
    flat = np.dstack([np.full_like(COLOUR, 30), np.uint8(255 * inside)])
    for values in (np.where(inside, 0.1, np.nan), flat):
        picture = as_picture(values)
        assert picture.mask is None
        assert ((picture.pixels[0] < 0.5).numpy() == inside).all()


FRAMES = np.stack([np.roll(DEEP[..., 0], shift, 1) for shift in range(5)])


@pytest.mark.parametrize(
    "options", [{}, {"bigtiff": True}, {"imagej": True, "truncate": True}, {"ome": True}]
)
def test_a_stack_is_a_set_of_numbered_frames(options):
    tifffile.imwrite("stack.tif", FRAMES, **options)
    frames = open_images("stack.tif")
    assert frames.names == [f"stack.tif#{index}" for index in range(5)]
    for index in (3, 0, 4):
        assert_holds(frames.picture(index), FRAMES[index])
    assert_holds(open_images("stack.tif#3").picture(0), FRAMES[3])


def test_a_stack_with_a_palette_gives_each_frame_in_its_colours():
    frames, palette = (FRAMES >> 8).astype("uint8"), np.outer([256, 0, 0], np.arange(256))
    content = tiff(frames, imagej=True, truncate=True, colormap=palette.astype("uint16"))
    assert_holds(open_images(content).picture(3), frames[3, ..., None] * np.uint8([1, 0, 0]))


def test_pdf_pages_are_read_at_a_scans_own_resolution_or_at_200_dpi():
    first, second = (Image.fromarray(values) for values in (GREY > 99, GREY.T > 99))
    first.save("scan.pdf", resolution=300, save_all=True, append_images=[second])
    with pypdfium2.PdfDocument("scan.pdf") as document:
        document.new_page(72, 144)
        document.save("mixed.pdf")
    pages = open_images("mixed.pdf")
    assert pages.read(1)[0].equal(torch.tensor(GREY.T > 99).float())
    assert pages.picture(1).calibration.resolution == (300, 300)
    assert (pages.names[2], pages.picture(2).shape) == ("mixed.pdf#2", (400, 200))
    scans = open_images("scan.pdf")
    shapes = [own.picture(n).shape for own, n in ((pages, 0), (scans, 1), (pages, 2), (scans, 0))]
    assert shapes == [(40, 56), (56, 40), (400, 200), (40, 56)]


def test_a_written_stack_keeps_imagejs_calibration():
    metadata = {"axes": "TYX", "unit": "um", "finterval": 0.25}
    tifffile.imwrite("in.tif", FRAMES, imagej=True, resolution=(4, 4), metadata=metadata)
    frames = open_images("in.tif")
    write_stack(map(frames.picture, range(5)), 5, "out.tif")
    with tifffile.TiffFile("out.tif") as written:
        np.testing.assert_array_equal(written.asarray(), FRAMES, strict=True)
        assert (written.series[0].axes, written.pages[4].resolution) == ("TYX", (4, 4))
        assert written.imagej_metadata.items() >= {"unit": "um", "finterval": 0.25}.items()
    write_picture(frames.picture(2), "one.tif")
    assert_holds(as_picture("one.tif"), FRAMES[2])
    assert not fits_png(as_picture("one.tif"))
