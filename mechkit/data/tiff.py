"""TIFF files, a page at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffFile, TiffPage

from mechkit.data.limits import check_pages, check_size
from mechkit.data.photos import from_pillow
from mechkit.data.picture import Calibration, Picture
from mechkit.data.pixels import Array, as_tensor, upright

_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6)
_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "centimeter"}


def tiff_pages(file: BinaryIO, name: str) -> list[Callable[[BinaryIO, str], Picture]]:
    """A reader for each picture. It goes straight to its page, so a long stack stays linear."""
    with TiffFile(file, offset=0) as tiff:
        check_pages(len(tiff.pages), name)
        first = tiff.pages.first
        # Past 4 GB, ImageJ describes only the first frame, and the others follow its data.
        is_described = tiff.is_imagej or tiff.is_shaped or tiff.is_stk
        if len(tiff.pages) == 1 and is_described and tiff.series[0].is_truncated:
            count = tiff.series[0].size // first.size
            check_pages(count, name)
            return [functools.partial(_read, 0, first.offset, frame) for frame in range(count)]
        places = list(_pictures(tiff)) or [(0, first.offset)]
    return [functools.partial(_read, index, offset, 0) for index, offset in places]


def _pictures(tiff: TiffFile) -> Iterator[tuple[int, int]]:
    """The index and offset of each page that is no thumbnail or mask."""
    for index, frame in enumerate(tiff.pages):
        page = frame.aspage()
        for own in [sub.aspage() for sub in page.pages or ()] if page.is_reduced else [page]:
            if not (own.is_reduced or own.is_mask):
                yield index, own.offset


def _read(index: int, offset: int, frame: int, file: BinaryIO, name: str) -> Picture:
    with TiffFile(file, offset=0) as tiff:
        tiff.filehandle.seek(offset)
        page = TiffPage(tiff, index)
        shape = page.imagedepth * page.imagelength, page.imagewidth
        check_size(shape, name, page.samplesperpixel)
        # Pillow converts inks and other colour spaces, and its libtiff decodes any fax.
        if page.photometric > PHOTOMETRIC.PALETTE or page.compression in _FAX:
            with Image.open(file, formats=["TIFF"]) as image:
                image.seek(index)
                if image.getexif().get(ExifTags.Base.NewSubfileType, 0) != page.subfiletype:
                    raise ValueError("only its thumbnail is in a known colour space")
                return from_pillow(image, name)
        page.dataoffsets = tuple(start + frame * page.nbytes for start in page.dataoffsets)
        values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1), 0, -1)
        values = values.reshape(page.imagelength, page.imagewidth, page.samplesperpixel)
        orientation = page.tags.valueof("Orientation")
        calibration = _calibration(page, tiff.pages.first).turned(orientation)
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
    values = upright(_as_displayed(values, page, has_alpha), orientation)
    return Picture.of(as_tensor(values, name).permute(2, 0, 1), None, has_alpha, calibration)


def _as_displayed(values: Array, page: TiffPage, has_alpha: bool) -> Array:
    """Values (H, W, C) that grow with brightness, and are not multiplied by their opacity."""
    kind, colour = values.dtype.kind, values[..., :-1] if has_alpha else values
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = (page.colormap.T >> 8).astype("uint8")
        palette = palette[:, :1] if (palette == palette[:, :1]).all() else palette
        return np.dstack([palette[values[..., 0].astype(int)], values[..., 1:].astype("uint8")])
    if kind == "u" and isinstance(page.bitspersample, int) and page.bitspersample < 8:
        values *= 255 // (2**page.bitspersample - 1)
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        colour[...] = 1 - colour if kind == "f" else ~colour
    if has_alpha and page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
        alpha, full = values[..., -1:], 1 if kind in "bf" else np.iinfo(values.dtype).max
        straight = colour / np.where(alpha > 0, alpha, full) * full
        colour[...] = straight if kind == "f" else straight.round().clip(max=full)
    return values


def _calibration(page: TiffPage, first: TiffPage) -> Calibration:
    imagej = first.imagej_description or ""
    unit = _UNITS.get(tifffile.RESUNIT(page.resolutionunit), "none")
    is_stated = min(page.resolution) > 0 and page.resolution != (1, 1)
    return Calibration(page.resolution if is_stated else None, unit, imagej)
