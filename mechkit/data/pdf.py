"""PDF files, a page at a time."""

import atexit
import contextlib
import functools
import io
import math
import threading
import uuid
from collections.abc import Callable
from typing import BinaryIO

import pypdfium2

from mechkit.data.limits import check_pages, check_size
from mechkit.data.picture import Calibration, Picture

DPI = 200
_POINTS_AN_INCH = 72
_HAIR = 1 - 1e-5
_RUN = 64
_PDFIUM = threading.Lock()  # it allows one thread at a time, even for different documents


class _Reader:
    """Finding a page takes as long as the document is, so it is kept open for a run of pages.

    It is then closed, since pdfium holds on to whatever it has read.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._closing = contextlib.ExitStack()
        atexit.register(self._close)

    def read(self, run: object, index: int, file: BinaryIO, name: str) -> Picture:
        with _PDFIUM:
            if run != self._key:
                self._close()
                content = file.getvalue() if isinstance(file, io.BytesIO) else file.name
                self._document = self._closing.enter_context(pypdfium2.PdfDocument(content))
                self._document.init_forms()  # or what was typed into a form would not be drawn
                self._key = run
            try:
                with contextlib.closing(self._document[index]) as page:
                    return _render(page, name)
            finally:
                if index == len(self._document) - 1:
                    self._close()

    def _close(self) -> None:
        self._key = None
        self._closing.close()


_READER = _Reader()


def pdf_pages(file: BinaryIO, name: str) -> list[Callable[[BinaryIO, str], Picture]]:
    with _PDFIUM, pypdfium2.PdfDocument(file) as document:
        count = len(document)
    check_pages(count, name)
    listing = uuid.uuid4()
    return [functools.partial(_read, (listing, index // _RUN), index) for index in range(count)]


def _read(run: object, index: int, file: BinaryIO, name: str) -> Picture:
    return _READER.read(run, index, file, name)


def _render(page: pypdfium2.PdfPage, name: str) -> Picture:
    scale, (width, height) = _scale(page), page.get_size()
    check_size((round(height * scale), round(width * scale)), name)
    # Sizes are rounded up, and an error in the last digit must not add a row.
    with contextlib.closing(page.render(scale * _HAIR, rev_byteorder=True)) as bitmap:
        values = bitmap.to_numpy()[..., :3].copy()
    dpi = round(scale * _POINTS_AN_INCH, 2)
    return Picture.from_array(values, name, calibration=Calibration((dpi, dpi)))


def _scale(page: pypdfium2.PdfPage) -> float:
    """Pixels to a point: a scan's own, and `DPI` for any other page."""
    parts = list(page.get_objects(max_depth=1))
    for image in (part for part in parts if isinstance(part, pypdfium2.PdfImage)):
        left, bottom, right, top = image.get_bounds()
        area = (right - left) * (top - bottom)
        if area > math.prod(page.get_size()) / 2:
            scale = math.sqrt(math.prod(image.get_px_size()) / area)
            # A coarse picture under other content is only its background.
            if len(parts) == 1 or scale * _POINTS_AN_INCH >= DPI / 2:
                _keep_on_its_pixels(image, (left + right) / 2, (bottom + top) / 2)
                return scale
    return DPI / _POINTS_AN_INCH


def _keep_on_its_pixels(image: pypdfium2.PdfImage, x: float, y: float) -> None:
    """pdfium rounds an image's box outwards, and would stretch it over the next row too."""
    shrink = pypdfium2.PdfMatrix().translate(-x, -y).scale(_HAIR, _HAIR).translate(x, y)
    image.transform(shrink)
