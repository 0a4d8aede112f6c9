"""Image files of any format, on disk or as bytes."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from PIL import Image, UnidentifiedImageError
from torch import Tensor

from mechkit.data.limits import MAX_PIXELS
from mechkit.data.npy import npy_pages
from mechkit.data.pdf import pdf_pages
from mechkit.data.photos import read_photo
from mechkit.data.picture import Picture
from mechkit.data.sets import PictureSet
from mechkit.data.tiff import tiff_pages
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.runtime import PathLike

Source: TypeAlias = Path | bytes
Page: TypeAlias = Callable[[BinaryIO, str], Picture]
"""Reads one picture, given the open file and a name for messages."""

PAGED_SUFFIXES = (".tif", ".tiff", ".btf", ".pdf", ".npy")
PHOTO_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".dib", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".avif", ".heic", ".heif", ".hif"),
)
_PAGED = {
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), tiff_pages),
    b"%PDF": pdf_pages,
    b"\x93NUM": npy_pages,
}


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Name the image in any error: a damaged one can make a decoder raise almost anything."""
    try:
        yield
    except MechkitError as error:
        raise UnreadableImageError(str(error)) from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(
            f"{name} is far over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it."
        ) from None
    except Exception as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise UnreadableImageError(
            f"Cannot read {name}: {str(cause).rstrip('.') or type(error).__name__}. Check the "
            "file, or save it again as PNG, JPEG or TIFF."
        ) from None


def _open(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _pages(file: BinaryIO, name: str) -> list[Page]:
    """The format is told by the content: bytes have no suffix, and a suffix may be wrong."""
    paged = _PAGED.get(file.read(4))
    file.seek(0)
    return paged(file, name) if paged else [read_photo]


def _only_page(file: BinaryIO, name: str) -> Picture:
    pages = _pages(file, name)
    if len(pages) != 1:
        raise UnreadableImageError(
            f"{name} holds {len(pages)} images, and not one. Read several pages with open_images."
        )
    return pages[0](file, name)


def read_picture(source: Source, name: str, page: Page = _only_page) -> Picture:
    with explained(name), _open(source) as file:
        return page(file, name)


def read_image(path: PathLike) -> Tensor:
    """An image file as a float tensor (C, H, W) in [0, 1], upright, with 1 or 3 channels."""
    return read_picture(source_at(Path(path)), str(path)).tensor()


def source_at(path: Path) -> Source:
    """A pipe can be read only once, so it is kept as bytes."""
    return path.read_bytes() if path.is_fifo() else path


class Item(NamedTuple):
    name: str
    label: str | None
    source: Source
    page: Page = _only_page


def items_in(source: Source, name: str, label: str | None) -> list[Item]:
    """A file's pictures. If it is damaged, there is one, which says so when it is read."""
    if isinstance(source, Path) and source.suffix.lower() in PHOTO_SUFFIXES:
        return [Item(name, label, source)]
    pages: list[Page] = []
    with contextlib.suppress(UnreadableImageError), explained(name), _open(source) as file:
        pages = _pages(file, name)
    if len(pages) < 2:
        return [Item(name, label, source, *pages)]
    return [Item(f"{name}#{index}", label, source, page) for index, page in enumerate(pages)]


class FileImages(PictureSet):
    """Files and their pages, each decoded when it is asked for."""

    reads_ahead = True

    def __init__(self, name: str, items: Sequence[Item]) -> None:
        super().__init__()
        self.name, self.items = name, items
        self.names = [item.name for item in items]
        self.labels = [item.label for item in items]
        self.files = list({item.source: 0 for item in items if isinstance(item.source, Path)})

    def picture(self, index: int) -> Picture:
        item = self.items[index]
        return read_picture(item.source, item.name, item.page)
