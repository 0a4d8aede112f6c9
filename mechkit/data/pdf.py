"""PDF files, a page at a time."""

import functools
import math
import threading
from collections.abc import Callable
from typing import BinaryIO

import pypdfium2

from mechkit.data.limits import check_pages, check_size
from mechkit.data.picture import Calibration, Picture

DPI = 200
_POINTS_AN_INCH = 72
_HAIR = 1 - 1e-5
_PDFIUM = threading.Lock()  # it allows one thread at a time, even for different documents


def pdf_pages(file: BinaryIO, name: str) -> list[Callable[[BinaryIO, str], Picture]]:
    with _PDFIUM, pypdfium2.PdfDocument(file) as document:
        count = len(document)
    check_pages(count, name)
    return [functools.partial(_read, index) for index in range(count)]


def _read(index: int, file: BinaryIO, name: str) -> Picture:
    with _PDFIUM, pypdfium2.PdfDocument(file) as document:
        document.init_forms()  # or what was typed into a form would not be drawn
        page = document[index]
        scale, (width, height) = _scale(page), page.get_size()
        check_size((round(height * scale), round(width * scale)), name)
        # Sizes are rounded up, and an error in the last digit must not add a row.
        bitmap = page.render(scale * _HAIR, rev_byteorder=True)
        values = bitmap.to_numpy()[..., :3].copy()
        bitmap.close()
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
