"""Test images, and warps by other libraries than the one under test."""

import numpy as np
import skimage.data
import torch
from PIL import Image

import mechkit
from examples.benchmarks.pairs import similarity, warp


def photograph(height=96, width=128):
    return np.asarray(Image.fromarray(skimage.data.astronaut()).resize((width, height)))


def moved(image, angle=0.0, scale=1.0, dx=0.0, dy=0.0):
    """An 8-bit image transformed by OpenCV, on the colour of its corner."""
    ground = image[0, 0] / 255 if image.ndim == 2 else 0
    matrix = similarity((angle, scale, dx, dy), image.shape)
    flipped = ground > 0.5
    pixels = np.float32(255 - image if flipped else image) / 255
    out = (255 * warp(pixels, matrix, image.shape[:2])).round().astype("uint8")
    return 255 - out if flipped else out


def transformed(mechanism, images, seed=0):
    mechanism = mechkit.get_mechanism(mechanism)
    params = mechanism.sample(
        len(images), torch.Generator().manual_seed(seed), min(images.shape[2:])
    )
    return mechanism(images, params), params


def params_of(results):
    return torch.tensor([list(result.params.values()) for result in results])


def share_right(results, labels):
    return np.mean([result.label == label for result, label in zip(results, labels, strict=True)])
