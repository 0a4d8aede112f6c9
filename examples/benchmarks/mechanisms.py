"""Every mechanism, trained on noise, on MNIST test digits that other libraries transformed."""

from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage

import mechkit
from examples.benchmarks import pairs
from examples.store import EMBEDDING_ALONE, accuracy, arrays

FIRST_PARTY = [
    "rotation",
    "scale",
    "translation",
    "affine",
    "shear",
    "brightness",
    "affine+brightness",
]
THIRD_PARTY = ["swirl", "blur", "rotation+swirl", "affine+blur"]
ESTIMATED = 2000


def transform(image, mechanism, values):
    """The mechanism's definition, applied with OpenCV and SciPy."""
    values = iter(values)
    for part in mechanism.parts:
        own = {name: next(values) for name in part.space.names}
        if part.name == "brightness":
            image = (own["gain"] * image).clip(0, 1)
        elif part.name == "blur":
            image = ndimage.gaussian_filter(image, own["sigma"])
        elif part.name == "swirl":
            points = np.add.outer(1j * np.arange(28), np.arange(28)) - (13.5 + 13.5j)
            turn = np.deg2rad(own["angle"]) * np.exp(-(np.abs(points / 8.4) ** 2))
            source = (points * np.exp(1j * turn) + (13.5 + 13.5j)).astype("complex64")
            image = cv2.remap(image, source.real.copy(), source.imag.copy(), cv2.INTER_CUBIC).clip(
                0, 1
            )
        else:
            image = pairs.warp(image, pairs.by_the_conventions(own, image.shape), image.shape)
    return image


def measure(store, name):
    is_bundled = name in ("rotation", "affine")
    model = (
        mechkit.load_model(name)
        if is_bundled
        else store.model(name, name, settings=EMBEDDING_ALONE)
    )
    mechanism, (images, labels) = model.mechanism, arrays("mnist:test")
    low, high = np.array([[p.low, p.high] for p in mechanism.space]).T
    truth = np.random.default_rng(0).uniform(low, high, (len(images), len(low)))
    targets = np.stack(
        [transform(i, mechanism, row.tolist()) for i, row in zip(images, truth, strict=True)]
    )
    count = len(images) if name == "rotation" else ESTIMATED
    found = mechkit.estimate(images[:count], targets[:count], model)
    errors = np.abs([list(result.params.values()) for result in found] - truth[:count])
    shares = 100 * np.median(errors, 0) / (high - low)
    own = mechkit.evaluate(model, "mnist:test", pairs=ESTIMATED)
    return {
        "errors": dict(zip(mechanism.space.names, shares.tolist(), strict=True)),
        "own": max(100 * error.share_of_range for error in own.errors),
        "f1": own.identifier_f1,
        "accuracy": accuracy(mechkit.classify(targets, "mnist:train", model), labels)
        if name in ("swirl", "blur")
        else None,
        "median": float(np.median(errors[:, 0])),
        "percentage": float(np.quantile(100 * errors[:, 0] / np.abs(truth[:count, 0]), 0.75)),
    }


def run(store):
    for name in {"swirl", "blur"} - {
        n for p in mechkit.plugins() for n in p.provides.get("mechanism", ())
    }:
        mechkit.register(Path(__file__).parents[1] / name / f"mechkit_{name}.py")
    found = {
        name: store.result(name, lambda name=name: measure(store, name))
        for name in FIRST_PARTY + THIRD_PARTY
    }
    rows = [
        [
            f"`{name}`",
            ", ".join(f"{parameter} {share:.2f}" for parameter, share in row["errors"].items()),
            f"{row['own']:.2f}",
            f"{row['f1']:.4f}",
            f"{row['accuracy']:.2f}" if row["accuracy"] else "",
        ]
        for name, row in found.items()
    ]
    header = [
        "Mechanism",
        "Median error (% of range)",
        "Worst, on its own warp",
        "Identifier F1",
        "Accuracy (%)",
    ]
    store.table("mechanisms", header, rows)
    rotation = found["rotation"]
    store.table(
        "rotation",
        ["Median error (degrees)", "Third-quartile error (%)"],
        [[f"{rotation['median']:.3f}", f"{rotation['percentage']:.2f}"]],
    )
