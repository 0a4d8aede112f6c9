"""Test images and pairs, made with OpenCV's bicubic warp and never with mechkit's own."""

from typing import NamedTuple

import cv2
import numpy as np
import skimage.data

PHOTOGRAPHS = ("astronaut", "camera", "coffee", "chelsea", "coins", "rocket")
ROTATION = {"angle": (-90, 90)}
AFFINE = {"angle": (-90, 90), "scale": (0.7, 1.3), "shift": 5 / 28}
WIDE = {"angle": (-180, 180), "scale": (0.4, 2.5), "shift": 0.3}


class PairSet(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    params: np.ndarray  # angle, scale, dx, dy
    matrices: np.ndarray


def draw_params(rng, count, side, angle, scale=(1, 1), shift=0.0):
    low, high = scale
    log_uniform = high / low > 2  # a wide range would otherwise hold few reductions
    scales = (
        np.exp(rng.uniform(*np.log(scale), count)) if log_uniform else rng.uniform(*scale, count)
    )
    shifts = rng.uniform(-shift * side, shift * side, (count, 2))
    return np.column_stack([rng.uniform(*angle, count), scales, shifts])


def by_the_conventions(values, shape):
    """The documented map, built by OpenCV and by hand."""
    centre = np.array([shape[1] - 1, shape[0] - 1]) / 2
    params = [values.get(name, name == "scale") for name in ("angle", "scale", "dx", "dy")]
    widen = values.get("aspect", 1) ** 0.5
    linear = np.array([[1, values.get("shear", 0)], [0, 1]]) @ np.diag([widen, 1 / widen])
    shear = np.vstack([np.column_stack([linear, centre - linear @ centre]), [0, 0, 1]])
    return shear @ similarity(params, shape)


def similarity(params, shape):
    angle, scale, dx, dy = map(float, params)
    matrix = cv2.getRotationMatrix2D(((shape[1] - 1) / 2, (shape[0] - 1) / 2), angle, scale)
    matrix[:, 2] += dx, dy
    return np.vstack([matrix, [0, 0, 1]])


def warp(image, matrix, shape, border=cv2.BORDER_CONSTANT):
    return cv2.warpAffine(
        image, matrix[:2], shape[1::-1], flags=cv2.INTER_CUBIC, borderMode=border
    ).clip(0, 1)


def warped_pairs(images, ranges, rng):
    """Each of `images` (N, H, W[, C]), in [0, 1], with a transformed copy."""
    shape = images.shape[1:3]
    params = draw_params(rng, len(images), min(shape), **ranges)
    matrices = np.stack([similarity(row, shape) for row in params])
    targets = np.stack([warp(image, m, shape) for image, m in zip(images, matrices, strict=True)])
    return PairSet(images, targets, params, matrices)


def crop_pairs(count, ranges, rng, side=64, names=PHOTOGRAPHS):
    """Crops of photographs. The target is cut from the transformed whole, so it has no border."""
    photographs = [getattr(skimage.data, name)() for name in names]
    greys = [cv2.cvtColor(p, cv2.COLOR_RGB2GRAY) if p.ndim == 3 else p for p in photographs]
    greys = [
        cv2.resize(g, None, fx=(f := 4 * side / min(g.shape)), fy=f, interpolation=cv2.INTER_AREA)
        for g in greys
    ]
    params = draw_params(rng, count, side, **ranges)
    matrices = np.stack([similarity(row, (side, side)) for row in params])
    sources, targets = [], []
    for index, matrix in enumerate(matrices):
        whole = greys[index % len(greys)].astype("float32") / 255
        top, left = (rng.integers(side // 2, n - side - side // 2) for n in whole.shape)
        sources.append(whole[top : top + side, left : left + side])
        to_crop = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]])
        targets.append(warp(whole, matrix @ to_crop, (side, side), cv2.BORDER_REFLECT))
    return PairSet(np.stack(sources), np.stack(targets), params, matrices)


def noisy(pairs, sigma, rng, both=False):
    """The pairs with a gain of 0.6 to 1.2 and Gaussian noise on the target; or noise on `both`."""

    def grainy(images):
        return (images + rng.normal(0, sigma, images.shape)).clip(0, 1).astype("float32")

    targets = grainy(pairs.targets * rng.uniform(0.6, 1.2, (len(pairs.targets), 1, 1)))
    return pairs._replace(sources=grainy(pairs.sources) if both else pairs.sources, targets=targets)


def solved(found, pairs):
    """Whether the four points at a quarter and three quarters land within 1 px on average."""
    height, width = pairs.sources.shape[1:3]
    points = np.array([[x * width, y * height, 1] for x in (0.25, 0.75) for y in (0.25, 0.75)]).T
    return np.linalg.norm(((found - pairs.matrices) @ points)[:, :2], axis=1).mean(1) < 1
