"""A pretrained ImageNet network on rotated photographs. It needs `transformers` and downloads."""

from collections import Counter

import skimage.data
from PIL import Image

import mechkit
from examples.resnet import classifier

PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "rocket", "stereo_motorcycle")
ANGLES = range(-150, 180, 60)


def crop(image, angle):
    """The largest central square that shows no corner at any angle."""
    side = int(min(image.size) / 2**0.5)
    left, top = ((length - side) // 2 for length in image.size)
    return image.rotate(angle, Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))


def measure():
    loaded = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    images = [Image.fromarray(x[0] if isinstance(x, tuple) else x) for x in loaded]

    def answers(image, angles, reach):
        queries, ranges = [crop(image, angle) for angle in angles], {"angle": (-reach, reach)}
        return mechkit.classify(queries, None, "rotation", classifier=classifier, ranges=ranges)

    def tally(results):
        counts = Counter(result.label for result in results)
        return ", ".join(f"{label} {count}" for label, count in counts.most_common())

    rows = []
    for name, image in zip(PHOTOGRAPHS, images, strict=True):
        [upright] = answers(image, [0], 0)
        turned = (tally(answers(image, ANGLES, reach)) for reach in (0, 180))
        rows.append([name, f"{upright.label} ({upright.score:.2f})", *turned])
    return rows


def run(store):
    header = ["Photograph", "Upright", f"At {len(ANGLES)} angles, alone", "With mechkit"]
    store.table("pretrained", header, store.result("pretrained", measure))
