"""A pretrained ImageNet network on rotated photographs. It needs `transformers` and downloads."""

import numpy as np
import skimage.data
from PIL import Image

import mechkit
from examples.resnet import classifier

PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "rocket", "stereo_motorcycle")
CROPS = 25  # of each
SURE = 0.8


def crops(image, rng):
    """A random square, upright and at a random angle. Neither shows a corner of the photograph."""
    reach = rng.uniform(0.35, 0.5) * min(image.size)
    x, y = (rng.uniform(reach, length - reach) for length in image.size)
    box = tuple(np.round([x, y, x, y] + reach / 2**0.5 * np.array([-1, -1, 1, 1])))
    turned = image.rotate(rng.uniform(-180, 180), Image.Resampling.BICUBIC, center=(x, y))
    return image.crop(box), turned.crop(box)


def measure():
    def answers(queries, reach):
        ranges = {"angle": (-reach, reach)}
        return mechkit.classify(queries, None, "rotation", classifier=classifier, ranges=ranges)

    rng, rows = np.random.default_rng(0), []
    for name in PHOTOGRAPHS:
        loaded = getattr(skimage.data, name)()
        image = Image.fromarray(loaded[0] if isinstance(loaded, tuple) else loaded)
        upright, turned = zip(*(crops(image, rng) for _ in range(CROPS)), strict=True)
        # An answer that the network doubts when upright is none to keep.
        sure = [
            (r.label, t)
            for r, t in zip(answers(upright, 0), turned, strict=True)
            if r.score >= SURE
        ]
        kept = [sum(answers(t, reach)[0].label == label for label, t in sure) for reach in (0, 180)]
        rows.append([name, len(sure), *kept])
    return [*rows, ["All", *np.sum([row[1:] for row in rows], 0).tolist()]]


def run(store):
    header = ["Photograph", "Sure upright answers", "Kept when rotated", "Kept with mechkit"]
    store.table("pretrained", header, store.result("pretrained", measure))
