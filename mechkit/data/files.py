"""Image files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from mechkit.data.pixels import Array, as_batch, check_size, to_image, white_level
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.runtime import PathLike, replacing

_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
_WRITABLE = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")
# HEIC and AVIF are listed so that such a photograph gets an `unreadable` row, not silence.
IMAGE_SUFFIXES = (*_WRITABLE, ".jfif", ".gif", ".pbm", ".pgm", ".ppm", ".heic", ".avif")


def read_image(path: PathLike) -> Tensor:
    """An image file as a float tensor (C, H, W) in [0, 1], upright, with 1 or 3 channels."""
    name = str(path)
    try:
        # Pillow misreads some rotated TIFFs when it opens them by path.
        with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            check_size((image.height, image.width), name)
            array = from_pillow(image, name)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"{name} is far over the size limit. Shrink it.") from None
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise UnreadableImageError(
            f"Cannot read {name}: {cause}. Save it again as PNG, JPEG, TIFF, WebP or BMP."
        ) from None
    return to_image(as_batch(array, name)[0], white_level(array, name), name)


def from_pillow(image: Image.Image, name: str) -> Array:
    """The pixels of an image, which is turned upright in place, at their full depth."""
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise UnreadableImageError(f"{name} holds several pages. Save each as its own file.")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return np.asarray(image).astype("uint16")
    if image.mode in ("I", "F"):
        return np.asarray(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def to_pillow(image: Tensor) -> Image.Image:
    """An image (C, H, W) with 8 bits a channel."""
    array = image.detach().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).squeeze(2)
    return Image.fromarray(array.cpu().numpy())


def write_image(image: Tensor, path: PathLike) -> None:
    """Save an image (C, H, W) with 8 bits a channel, in the format that the suffix names."""
    if Path(path).suffix.lower() not in _WRITABLE:
        raise MechkitError(f"Cannot write {path}. End the name with {', '.join(_WRITABLE)}.")
    with replacing(path) as scratch:
        to_pillow(image).save(scratch, quality=95)
