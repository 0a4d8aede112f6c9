"""Real photographs at full size, against their published homographies."""

import os
import time
from pathlib import Path

import cv2
import numpy as np

import mechkit
from examples.benchmarks.peers import sift

PAIRS = [("boat", n) for n in range(2, 6)] + [("leuven", n) for n in range(2, 7)]


def fastest(job):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return result, min(times)


def measure(scene, number):
    """Errors beyond the best similarity's, and seconds. Both tools get decoded images."""
    folder = Path(os.environ["MECHKIT_DATA"], "oxford", scene)
    source, target = (cv2.imread(folder / f"img{n}.png", cv2.IMREAD_GRAYSCALE) for n in (1, number))
    height, width = source.shape
    points = np.stack(
        [
            *np.mgrid[:width:10, :height:10].reshape(2, -1),
            np.ones(-(-width // 10) * -(-height // 10)),
        ]
    )
    truth = np.loadtxt(folder / f"H1to{number}p") @ points
    truth = truth[:2] / truth[2]
    overlap = ((truth >= 0) & ([width, height] > truth.T).T).all(0)
    points, truth = points[:, overlap], truth[:, overlap]
    # As complex numbers, a similarity is a straight line.
    z, w = points[0] + 1j * points[1], truth[0] + 1j * truth[1]
    least = np.abs(np.polyval(np.polyfit(z, w, 1), z) - w).mean()

    model, floats = (
        mechkit.load_model("wide"),
        [image / np.float32(255) for image in (source, target)],
    )
    [ours], our_time = fastest(lambda: mechkit.estimate(source, target, model))
    theirs, their_time = fastest(lambda: sift(*floats))
    errors = [
        np.linalg.norm((matrix @ points)[:2] - truth, axis=0).mean() - least
        for matrix in (ours.matrix, theirs)
    ]
    return [
        f"{least:.2f}",
        ours.status,
        f"{errors[0]:.2f}",
        f"{our_time:.3f}",
        f"{errors[1]:.2f}",
        f"{their_time:.3f}",
    ]


def run(store):
    rows = [
        [
            f"{scene} 1 to {n}",
            *store.result(f"{scene}-{n}", lambda scene=scene, n=n: measure(scene, n)),
        ]
        for scene, n in PAIRS
    ]
    header = [
        "Pair",
        "Best similarity (px)",
        "Status",
        "mechkit: excess (px)",
        "Seconds",
        "SIFT: excess (px)",
        "Seconds",
    ]
    store.table("oxford", header, rows)
