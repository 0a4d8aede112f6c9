"""Labelled characters that need no download, drawn with the fonts that matplotlib ships."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mechkit import ArrayImages, DataSource, ImageSet, hookimpl, unknown_name

# None of these turns into itself or another under rotation.
_CHARACTERS = "23457ABDEFGJKPQRTY"
_FONTS = {
    "train": (
        *("DejaVuSans", "DejaVuSans-BoldOblique", "DejaVuSansMono-Bold", "DejaVuSerif"),
        *("DejaVuSerif-BoldItalic", "STIXGeneral", "STIXGeneralBol", "cmss10", "cmtt10"),
    ),
    "test": ("DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif-Bold", "cmb10"),
}


def _draw(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    left, top, right, bottom = font.getbbox(character)
    side = round(max(right - left, bottom - top) * 28 / 18)
    image = Image.new("L", (side, side))
    corner = (side - left - right) / 2, (side - top - bottom) / 2
    ImageDraw.Draw(image).text(corner, character, fill=255, font=font)
    return image.resize((28, 28), Image.Resampling.LANCZOS)


def _open(split: str) -> ImageSet:
    """`glyphs:train` and `glyphs:test` use different fonts; `glyphs` has both."""
    import matplotlib  # slow to import

    if split and split not in _FONTS:
        raise unknown_name("split of glyphs", split, _FONTS)
    names = _FONTS[split] if split else _FONTS["train"] + _FONTS["test"]
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / f"{name}.ttf", 96) for name in names]
    images = np.stack([np.asarray(_draw(c, font)) for font in fonts for c in _CHARACTERS])
    return ArrayImages(images, list(_CHARACTERS) * len(fonts), f"glyphs:{split}".rstrip(":"))


@hookimpl
def mechkit_data_sources() -> list[DataSource]:
    return [DataSource("glyphs", _open)]
