"""Other tools, each as a function from a pair of grey images to a 3x3 matrix."""

import contextlib
import warnings

import cv2
import imreg_dft
import numpy as np
import torch
from kornia.geometry import ImageRegistrator
from kornia.geometry.conversions import denormalize_homography
from pystackreg import StackReg
from skimage.filters import difference_of_gaussians, window
from skimage.registration import phase_cross_correlation
from skimage.transform import warp_polar

from examples.benchmarks.pairs import similarity, warp


def ecc(source, target, angles=(0,)):
    criteria = cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 50, 1e-4
    found = [(-1, np.eye(3)[:2])]
    for angle in angles:
        start = similarity((angle, 1, 0, 0), source.shape)[:2].astype("float32")
        with contextlib.suppress(cv2.error):  # it did not converge
            found.append(
                cv2.findTransformECC(source, target, start, cv2.MOTION_AFFINE, criteria, None, 5)
            )
    return np.vstack([max(found, key=lambda pair: pair[0])[1], [0, 0, 1]])


def ecc_from_seven_starts(source, target):
    return ecc(source, target, np.linspace(-78, 78, 7))


def sift(source, target):
    """Small images are enlarged first, or they would have too few keypoints."""
    zoom = max(1, round(112 / min(source.shape)))
    detector = cv2.SIFT_create(contrastThreshold=0.02 if zoom > 1 else 0.04)
    (first, ours), (second, theirs) = (
        detector.detectAndCompute(cv2.resize(np.uint8(255 * image), None, fx=zoom, fy=zoom), None)
        for image in (source, target)
    )
    if len(first) < 2 or len(second) < 2:
        return np.eye(3)
    matches = [
        a for a, b in cv2.BFMatcher().knnMatch(ours, theirs, 2) if a.distance < 0.8 * b.distance
    ]
    if len(matches) < 2:
        return np.eye(3)
    points = (
        np.float32([[first[m.queryIdx].pt, second[m.trainIdx].pt] for m in matches]) + 0.5
    ) / zoom - 0.5
    matrix, _ = cv2.estimateAffinePartial2D(
        points[:, 0].copy(), points[:, 1].copy(), ransacReprojThreshold=3 / zoom
    )
    return np.eye(3) if matrix is None else np.vstack([matrix, [0, 0, 1]])


def sift_as_they_are(source, target):
    """No enlarging, a low threshold for contrast, and cross-checked matches."""
    detector = cv2.SIFT_create(contrastThreshold=0.01)
    (first, ours), (second, theirs) = (
        detector.detectAndCompute(np.uint8(255 * image), None) for image in (source, target)
    )
    if len(first) < 2 or len(second) < 2:
        return np.eye(3)
    matches = cv2.BFMatcher(crossCheck=True).match(ours, theirs)
    points = np.float32([[first[m.queryIdx].pt, second[m.trainIdx].pt] for m in matches])
    if len(points) < 2:
        return np.eye(3)
    matrix, _ = cv2.estimateAffinePartial2D(
        points[:, 0].copy(), points[:, 1].copy(), ransacReprojThreshold=1.5
    )
    return np.eye(3) if matrix is None else np.vstack([matrix, [0, 0, 1]])


def fourier_mellin(source, target):
    try:
        with warnings.catch_warnings(action="ignore"):
            found = imreg_dft.similarity(target, source, numiter=3)
    except ValueError:  # it refuses a scale that it finds implausible
        return np.eye(3)
    return similarity((found["angle"], found["scale"], *found["tvec"][::-1]), source.shape)


def log_polar(source, target):
    """The recipe of scikit-image's gallery, with a band and a radius that suit small images."""
    side = min(source.shape)
    radius, shape = side // 2, (360, 4 * side)

    def spectrum(image):
        filtered = difference_of_gaussians(image, 0.5, 1) * window("hann", image.shape)
        magnitude = np.abs(np.fft.fftshift(np.fft.fft2(filtered)))
        centre = np.array(image.shape) // 2
        return warp_polar(magnitude, centre, radius=radius, output_shape=shape, scaling="log")[:180]

    (angle, stretch), *_ = phase_cross_correlation(
        spectrum(source), spectrum(target), upsample_factor=10, normalization=None
    )
    scale = np.exp(stretch * np.log(radius) / shape[1])
    turned = warp(source, similarity((angle, scale, 0, 0), source.shape), source.shape)
    (dy, dx), *_ = phase_cross_correlation(target, turned, upsample_factor=10)
    return similarity((angle, scale, dx, dy), source.shape)


def stackreg(source, target):
    return StackReg(StackReg.SCALED_ROTATION).register(source, target)


def kornia_registrator(source, target):
    """Two levels, as five would leave too little of a small image, and a larger learning rate."""
    registrator = ImageRegistrator("similarity", pyramid_levels=2, lr=0.03)
    with torch.enable_grad():
        found = registrator.register(
            *(torch.from_numpy(image)[None, None] for image in (source, target))
        )
    return np.linalg.inv(denormalize_homography(found.detach(), source.shape, target.shape)[0])


PEERS = {
    "OpenCV ECC": ecc,
    "OpenCV ECC, 7 starts": ecc_from_seven_starts,
    "SIFT + RANSAC": sift,
    "SIFT, not enlarged": sift_as_they_are,
    "imreg_dft": fourier_mellin,
    "scikit-image log-polar": log_polar,
    "pystackreg": stackreg,
    "kornia ImageRegistrator": kornia_registrator,
}
