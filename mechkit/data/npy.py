"""NumPy's `.npy` files, an image at a time."""

import functools
import io
import mmap
from collections.abc import Callable
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from mechkit.data.limits import check_pages, check_size
from mechkit.data.picture import Picture
from mechkit.data.pixels import Array, as_batch, as_tensor, check_numbers


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @classmethod
    def read(cls, file: IO[bytes]) -> "Header":
        npy = np.lib.format
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        return cls(*read(file), file.tell())


def npy_pages(file: BinaryIO, name: str) -> list[Callable[[BinaryIO, str], Picture]]:
    header = Header.read(file)
    check_numbers(header.dtype, name)
    count = len(as_batch(np.broadcast_to(0, header.shape), name))
    check_pages(count, name)
    return [functools.partial(_read, header, index) for index in range(count)]


def _read(header: Header, index: int, file: BinaryIO, name: str) -> Picture:
    # The map ends with this call, so the frames that were read do not stay in memory.
    content: bytes | mmap.mmap
    if isinstance(file, io.BytesIO):
        content = file.getvalue()
    else:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    whole: Array = np.ndarray(
        header.shape, header.dtype, content, header.offset, order="F" if header.is_fortran else "C"
    )
    image = as_batch(whole, name)[index]
    check_size(image.shape[1:], name, len(image))
    return Picture.of(as_tensor(image, name))
