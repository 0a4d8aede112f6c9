"""Make the README's aligned pair in the working folder: `python -m examples.showcase`."""

import numpy as np
import skimage.data
from PIL import Image

import mechkit
from examples.benchmarks import pairs

if __name__ == "__main__":
    before = skimage.data.coffee()[:, 100:500] / np.float32(255)
    after = 0.6 * pairs.warp(
        before, pairs.similarity((143, 0.8, 12, 16), before.shape), before.shape
    )
    [result] = mechkit.estimate(before, after, aligned="aligned")
    aligned = np.asarray(Image.open("aligned/targets-0.png")) / 255
    row = np.uint8(255 * np.hstack([before, after, aligned]))
    Image.fromarray(row).resize((900, 300), Image.Resampling.LANCZOS).save("pair.jpg", quality=88)
    print(result)
