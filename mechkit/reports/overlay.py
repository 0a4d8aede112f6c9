"""A scene with its copies outlined."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import ImageDraw, ImageFont

from mechkit.data.picture import Picture
from mechkit.data.writing import to_pillow
from mechkit.errors import printable
from mechkit.imaging import reduced
from mechkit.results import Detection
from mechkit.runtime import PathLike, replacing

_SIDE = 4096
_COLOURS = "#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#e66100", "#c51b7d", "#008b8b", "#8c564b"


def write_overlay(scene: Picture, rows: Sequence[Detection], path: PathLike) -> None:
    """A dot marks where each template's top left corner lands."""
    pixels = reduced(scene.tensor()[None], _SIDE)[0]
    image = to_pillow((pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-9))
    image = image.convert("RGB")
    factor, width = image.width / scene.shape[1], 2 + max(image.size) // 1500
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(7 * width)
    labels = sorted({row.label or "" for row in rows})
    for row in rows:
        if row.corners is None or not np.isfinite(row.corners).all():
            continue
        colour = _COLOURS[labels.index(row.label or "") % len(_COLOURS)]
        corners = [(x, y) for x, y in (factor * row.corners).tolist()]
        draw.line([*corners, corners[0]], colour, width, "curve")
        draw.circle(corners[0], 2 * width, colour)
        x, y = min(corners, key=lambda corner: corner[1])
        place, label = (x, max(y, 9 * width)), printable(row.label or "")
        draw.text(place, label, colour, font, "md", stroke_width=width, stroke_fill="white")
    image.save(encoded := io.BytesIO(), "PNG", compress_level=3)
    with replacing(path) as scratch:
        scratch.write_bytes(encoded.getbuffer())
