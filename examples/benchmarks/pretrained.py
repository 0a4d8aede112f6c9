"""A pretrained ImageNet network on rotated photographs. It needs `transformers` and downloads."""

import numpy as np
import skimage.data
from PIL import Image

import mechkit
from examples.resnet import classifier

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle")
ANGLES = range(-165, 180, 30)


def crop(image, angle):
    """The largest central square that shows no corner at any angle."""
    side = int(min(image.size) / 2**0.5)
    left, top = ((length - side) // 2 for length in image.size)
    return image.rotate(angle, Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))


def measure():
    loaded = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    images = [Image.fromarray(x[0] if isinstance(x, tuple) else x) for x in loaded]

    def labels(angles, low, high):
        queries = [crop(image, angle) for image in images for angle in angles]
        found = mechkit.classify(
            queries, None, "rotation", classifier=classifier, ranges={"angle": (low, high)}
        )
        return np.array([result.label for result in found]).reshape(len(images), -1)

    upright = labels([0], 0, 0)
    kept = [(labels(ANGLES, *reach) == upright).sum(1) for reach in ((0, 0), (-180, 180))]
    return [
        [name, str(label), int(a), int(b)]
        for name, (label,), a, b in zip(PHOTOGRAPHS, upright, *kept, strict=True)
    ]


def run(store):
    header = ["Photograph", "Upright answer", f"Kept alone, of {len(ANGLES)}", "Kept with mechkit"]
    store.table("pretrained", header, store.result("pretrained", measure))
