"""The formats that Pillow reads, and Pillow's own images."""

from typing import BinaryIO

import imagecodecs
import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile

from mechkit.data.limits import check_size
from mechkit.data.picture import UNCALIBRATED, Calibration, Picture
from mechkit.data.pixels import Array, upright
from mechkit.errors import UnreadableImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_WITH_PREVIEWS = ("MPO", "HEIF")  # their other frames are previews, depth maps or bursts

pi_heif.register_heif_opener()


def read_photo(file: BinaryIO, name: str) -> Picture:
    with Image.open(file, formats=_FORMATS) as image:
        check_size((image.height, image.width), name)
        if image.format not in _WITH_PREVIEWS and getattr(image, "is_animated", False):
            raise UnreadableImageError(
                f"{name} is an animation of several pages. Save it as a multi-page TIFF."
            )
        return from_pillow(image, name, _deep_colour(image, file))


def from_pillow(image: Image.Image, name: str, values: Array | None = None) -> Picture:
    """The image as displayed. `values` replace its pixels, where Pillow has too few bits."""
    check_size((image.height, image.width), name)
    values = _values(image) if values is None else values
    # `exif_transpose` would also write the tags back, which fails if any is mistyped.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    across, down = map(float, image.info.get("dpi", (0, 0)))
    calibration = Calibration((across, down)) if across > 1 and down > 1 else UNCALIBRATED
    return Picture.from_array(
        upright(values, orientation), name, calibration=calibration.turned(orientation)
    )


def _values(image: Image.Image) -> Array:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return np.array(image).astype("uint16")
    if image.mode in ("I", "F"):
        return np.array(image)
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("1", "L", "LA") else "RGBA"
    else:
        mode = "L" if image.mode in ("1", "L") else "RGB"
    values = np.array(image if image.mode == mode else image.convert(mode))
    return values > 0 if (image.mode, mode) == ("1", "L") else values


def _deep_colour(image: ImageFile.ImageFile, file: BinaryIO) -> Array | None:
    """The values of a PNG or PPM of 16-bit colour, which Pillow would read at 8 bits."""
    if image.format not in ("PNG", "PPM") or image.mode not in ("RGB", "RGBA"):
        return None
    codec, _, offset, arguments = image.tile[0]
    if image.format == "PNG" and str(arguments).endswith(";16B"):
        file.seek(0)
        return np.asarray(imagecodecs.png_decode(file.read()))
    if codec == "ppm" and isinstance(arguments, tuple) and (white := int(arguments[-1])) > 255:
        file.seek(offset)
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        scaled: Array = (values * (65535 / white)).round().astype("uint16")
        return scaled.reshape(image.height, image.width, 3)
    return None
