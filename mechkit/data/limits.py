"""The largest and smallest images and files that are read. Headers are checked before decoding."""

from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.imaging import Shape

MIN_SIDE = 8
MAX_PIXELS = 80_000_000
MAX_ASPECT = 500
MAX_CHANNELS = 16
MAX_PAGES = 1_000_000
MAX_ARRAY_BYTES = 8 * 10**9


def check_size(shape: Shape, name: str, channels: int = 1) -> None:
    short, long = sorted(shape)
    if short * long > MAX_PIXELS:
        fault = f", over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it."
    elif short < MIN_SIDE:
        fault = f". Each side needs at least {MIN_SIDE} px."
    elif long > MAX_ASPECT * short:
        fault = f", over the aspect ratio limit of {MAX_ASPECT}:1. Cut it into pieces."
    elif not 1 <= channels <= MAX_CHANNELS:
        fault = f" with {channels} channels, and the limit is {MAX_CHANNELS}. Save one band."
    else:
        return
    raise UnreadableImageError(f"{name} is {shape[1]}x{shape[0]} px{fault}")


def check_pages(count: int, name: str) -> None:
    if count > MAX_PAGES:
        raise UnreadableImageError(
            f"{name} holds {count:,} images, over the limit of {MAX_PAGES:,} a file. Split it."
        )


def check_bytes(count: int, name: str) -> None:
    if count > MAX_ARRAY_BYTES:
        raise MechkitError(
            f"{name} unpacks to {count / 1e9:,.1f} GB, over the limit of "
            f"{MAX_ARRAY_BYTES // 10**9} GB. Save it as an .npy or a TIFF, which are streamed."
        )
