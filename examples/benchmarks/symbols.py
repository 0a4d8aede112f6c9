"""Simulated scans of look-alike symbols."""

from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Families that differ by a stroke or a hook. None turns into another when rotated.
KNOWN = "EFLTPRBDCGOQUJVYKXAHÞΓΠΣΩΨΦ4"
UNKNOWN = "ĐŁƑÇŲҠЖЯƁ¥ΔΞЦ₽ħ&5?"


def symbol(character, font="DejaVuSans", side=160):
    """Ink in [0, 1], light on zero."""
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")
    image = Image.new("L", (side, side))
    face = ImageFont.truetype(path, 0.7 * side)
    left, top, right, bottom = face.getbbox(character)
    corner = (side - left - right) / 2, (side - top - bottom) / 2
    ImageDraw.Draw(image).text(corner, character, fill=255, font=face)
    return np.asarray(image, "float32") / 255


def reference(character, font="DejaVuSans"):
    return (255 * (1 - symbol(character, font))).round().astype("uint8")


def scan(character, rng, ruled=False, font="DejaVuSans"):
    """Any angle, size and margin; uneven light, specks, grain and JPEG; perhaps a ruled line."""
    extent = np.exp(rng.uniform(np.log(36), np.log(220)))
    width, height = (extent * rng.uniform(1.3, 3, 2)).astype(int)
    ink = cv2.resize(
        symbol(character, font), (side := int(1.7 * extent), side), interpolation=cv2.INTER_AREA
    )
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), rng.uniform(-180, 180), 1)
    room = np.array([width, height]) / 2 - 0.62 * extent
    matrix[:, 2] += np.array([width - side, height - side]) / 2 + rng.uniform(-room, room)
    ink = cv2.warpAffine(ink, matrix, (width, height), flags=cv2.INTER_CUBIC).clip(0, 1)

    marks = np.zeros((height, width), "uint8")
    for _ in range(rng.integers(2, 14)):
        spot = int(rng.integers(width)), int(rng.integers(height))
        radius = round(rng.uniform(0, 0.02) * extent)
        cv2.circle(marks, spot, radius, int(rng.integers(100, 256)), -1, cv2.LINE_AA)
    if ruled:
        y, tilt = rng.uniform(0.1, 0.9) * height, rng.normal(0, 0.03) * width
        thickness = max(1, round(rng.uniform(0.01, 0.03) * extent))
        shade = int(rng.integers(110, 256))
        cv2.line(
            marks, (0, int(y - tilt)), (int(width), int(y + tilt)), shade, thickness, cv2.LINE_AA
        )
    ink = cv2.GaussianBlur(np.maximum(ink, marks / np.float32(255)), None, rng.uniform(0.4, 0.9))

    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    shadow = np.exp(-((x - rng.uniform(-1, 1)) ** 2 + (y - rng.uniform(-1, 1)) ** 2))
    light = (
        1
        + rng.uniform(-0.15, 0.15) * x
        + rng.uniform(-0.15, 0.15) * y
        - rng.uniform(0, 0.3) * shadow
    )
    page = rng.uniform(0.6, 0.95) * light * (1 - rng.uniform(0.55, 0.95) * ink)
    page = (255 * (page + rng.normal(0, 0.015, page.shape))).clip(0, 255).astype("uint8")
    _, jpeg = cv2.imencode(".jpg", page, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 95))])
    return cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
