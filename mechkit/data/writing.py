"""Write images, whole or not at all."""

import io
import itertools
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import tifffile
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from mechkit.data.picture import Picture
from mechkit.errors import MechkitError
from mechkit.runtime import PathLike, replacing

_WRITABLE = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")
_UNITS_A_METRE = {"inch": 1 / 0.0254, "centimeter": 100}
_PNG_HEADER = 33  # bytes: the signature and IHDR
_CLASSIC_TIFF = 3 * 2**30  # bytes of pixels that surely fit under 4 GB


def to_pillow(image: Tensor) -> Image.Image:
    """An image (C, H, W) with 8 bits a channel."""
    array = image.detach().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).squeeze(2)
    return Image.fromarray(array.cpu().numpy())


def write_image(image: Tensor, path: PathLike) -> None:
    """Save an image (C, H, W) with 8 bits a channel, in the format that the suffix names."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITABLE:
        raise MechkitError(f"Cannot write {path}. End the name with {', '.join(_WRITABLE)}.")
    # Given a real file, Pillow's encoders take a short write for a whole one.
    encoded = io.BytesIO()
    to_pillow(image).save(encoded, Image.registered_extensions()[suffix], quality=95)
    with replacing(path) as scratch:
        scratch.write_bytes(encoded.getbuffer())


def fits_png(picture: Picture) -> bool:
    """Whether a PNG holds its type, channels and calibration."""
    samples, (resolution, unit, imagej) = picture.samples, picture.calibration
    if "unit=" in imagej or (resolution and (unit == "none" or max(resolution) > 1e7)):
        return False
    if samples.dtype == torch.bool:
        return len(samples) == 1
    is_usual = len(samples) - picture.has_alpha in (1, 3)
    return is_usual and samples.dtype in (torch.uint8, torch.uint16)


def holds(path: PathLike, picture: Picture) -> bool:
    """Whether the format that the suffix names holds the picture as it is."""
    suffix = Path(path).suffix.lower()
    return suffix in (".tif", ".tiff") or (suffix == ".png" and fits_png(picture))


def write_picture(picture: Picture, path: PathLike, software: str = "mechkit") -> None:
    """Save the samples as they are: as a PNG if the suffix says so, and else as a TIFF."""
    if Path(path).suffix.lower() != ".png":
        return write_stack([picture], 1, path, software)
    if not fits_png(picture):
        raise MechkitError(f"A PNG cannot hold this image as it is. End {path} with .tif.")
    encoded = _encode_png(picture)
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(encoded[:_PNG_HEADER])
        _write_png_tags(file, picture, software)
        file.write(encoded[_PNG_HEADER:])
    return None


def _encode_png(picture: Picture) -> bytes:
    values = picture.array()
    if values.dtype != bool:
        return bytes(imagecodecs.png_encode(values.copy(), level=3))
    encoded = io.BytesIO()
    Image.fromarray(values).save(encoded, "PNG")
    return encoded.getvalue()


def _write_png_tags(file: BinaryIO, picture: Picture, software: str) -> None:
    """imagecodecs, which alone writes 16-bit colour, takes no tags."""
    PngImagePlugin.putchunk(file, b"tEXt", b"Software\0" + software.encode())
    resolution, unit, _ = picture.calibration
    if resolution:
        per_metre = (round(value * _UNITS_A_METRE[unit]) for value in resolution)
        PngImagePlugin.putchunk(file, b"pHYs", struct.pack(">IIB", *per_metre, 1))


def write_stack(
    pictures: Iterable[Picture], count: int, path: PathLike, software: str = "mechkit"
) -> None:
    """Save `count` pictures as the pages of a TIFF, holding one at a time."""
    pictures = iter(pictures)
    first = next(pictures)
    is_big = count * first.samples.numel() * first.samples.itemsize > _CLASSIC_TIFF
    description = _imagej_description(first.calibration.imagej, count)
    with replacing(path) as scratch, tifffile.TiffWriter(scratch, bigtiff=is_big) as tiff:
        for picture in itertools.chain([first], pictures):
            channels, (resolution, unit, _) = len(picture.samples), picture.calibration
            colours = 3 if channels - picture.has_alpha >= 3 else 1
            bands = ["unspecified"] * (channels - colours - picture.has_alpha)
            tiff.write(
                picture.array(),
                photometric="rgb" if colours == 3 else "minisblack",
                planarconfig="contig" if channels > 1 else None,
                extrasamples=bands + ["unassalpha"] * picture.has_alpha,
                compression="zlib",
                compressionargs={"level": 1},
                resolution=resolution,
                resolutionunit=unit if resolution else None,
                description=description,
                software=software,
                metadata=None,
            )
            description = None


def _imagej_description(original: str, count: int) -> str | None:
    """ImageJ's calibration, and its layout of the pages if there are still as many."""
    if not original:
        return None
    if f"\nimages={count}\n" not in original:
        layout = re.compile(r"^(images|channels|slices|frames|hyperstack|mode)=.*\n?", re.MULTILINE)
        original = layout.sub("", original).rstrip() + f"\nimages={count}\n"
    return original.encode("ascii", "backslashreplace").decode()
