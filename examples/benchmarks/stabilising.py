"""Simulated and real stacks, beside pystackreg and scikit-image's phase correlation."""

import json
import os
import time
from pathlib import Path

import cv2
import numpy as np
import skimage.data
import tifffile
from skimage.registration import phase_cross_correlation

import mechkit

SPARE = 48  # px of scene beyond each side of the frame


def scene_of(name, side):
    """A sample image, or a field of beads, with values in [0, 1]."""
    side += 2 * SPARE
    if name == "beads":
        spots = np.random.default_rng(0).random((side, side)) < 0.002
        image = cv2.GaussianBlur(np.float32(spots), (0, 0), 1.5) + 0.003
    else:
        image = getattr(skimage.data, name)()
        image = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        image = cv2.resize(np.float32(image), (side, side), interpolation=cv2.INTER_AREA)
    return image / image.max()


def simulate(
    name="camera",
    count=40,
    side=256,
    photons=1000,
    bleaching=1.0,
    pattern=0.0,
    dust=0,
    stop=False,
    step=1.5,
    turn=0.0,
    seed=0,
):
    """16-bit frames of a drifting scene, and the matrices (N, 2, 3) from the first to each.

    The brightest point gives `photons` at first, and `bleaching` times that at last. The fixed
    `pattern` is in units of that point's photon noise. `step` (px) and `turn` (degrees) are the
    standard deviations of a random walk.
    """
    rng, scene = np.random.default_rng(seed), scene_of(name, side)
    path = np.cumsum(rng.normal(0, [step, step, turn], (count, 3)), 0)
    path = np.round(32 * (path - path[0])) / 32  # OpenCV may shift by no less
    clear = np.ones((side, side), np.float32)
    for x, y, radius in rng.integers([0, 0, 2], [side, side, 7], (dust, 3)).tolist():
        cv2.circle(clear, (x, y), radius, 0.2, -1)
    if stop:
        clear *= cv2.circle(0 * clear, (side // 2, side // 2), int(0.46 * side), 1, -1)
    clear = cv2.GaussianBlur(clear, (0, 0), 1)
    fixed = rng.normal(0, 1, (side, side)) + rng.normal(0, 0.3, side)
    fixed += 30 * (rng.random((side, side)) < 0.001)  # hot pixels
    frames, matrices = [], []
    for (dx, dy, angle), light in zip(path, np.geomspace(1, bleaching, count), strict=True):
        matrix = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, angle, 1)
        matrix[:, 2] += dx, dy
        cut = matrix @ [[1, 0, -SPARE], [0, 1, -SPARE], [0, 0, 1]]
        view = cv2.warpAffine(
            scene, cut, (side, side), None, cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT
        )
        counts = (
            rng.poisson(photons * light * clear * view.clip(0)) + pattern * photons**0.5 * fixed
        )
        frames.append(
            (500 + counts + rng.normal(0, 1, view.shape)).round().clip(0).astype("uint16")
        )
        matrices.append(matrix)
    return np.stack(frames), np.stack(matrices)


def errors(found, truth, side):
    """The mean distance (N,) between where two sets of matrices take a lattice of points."""
    points = np.stack([*np.meshgrid(*[np.linspace(0.1, 0.9, 5) * side] * 2), np.ones((5, 5))])
    ours, theirs = (np.asarray(m) @ points.reshape(3, -1) for m in (found, truth))
    ours = ours[:, :2] / ours[:, 2:] if ours.shape[1] == 3 else ours
    return np.linalg.norm(ours - theirs, axis=1).mean(1)


STACKS = {
    "Bright": {},
    "Dim": {"photons": 3},
    "Dim beads": {"name": "beads", "photons": 10},
    "Bleaching to a tenth": {"name": "cell", "photons": 100, "bleaching": 0.1},
    "Dust and a field stop": {
        "name": "immunohistochemistry",
        "dust": 30,
        "stop": True,
        "photons": 200,
    },
    "Fixed pattern": {"name": "beads", "photons": 30, "pattern": 0.5},
    "All of those": {
        "name": "immunohistochemistry",
        "photons": 30,
        "bleaching": 0.3,
        "dust": 20,
        "pattern": 1,
    },
    "Turning": {"name": "astronaut", "photons": 30, "turn": 0.5},
}


def by_stackreg(frames, reference, is_turning):
    from pystackreg import StackReg

    register = StackReg(StackReg.RIGID_BODY if is_turning else StackReg.TRANSLATION)
    matrices = register.register_stack(frames, reference=reference)
    return matrices @ np.linalg.inv(matrices[0])


def by_phase(frames, normalization, _):
    matrices = np.tile(np.eye(3), (len(frames), 1, 1))
    frames = frames - frames.mean((1, 2), keepdims=True)
    for matrix, frame in zip(matrices, frames, strict=True):
        shift, *_ = phase_cross_correlation(
            frame, frames[0], upsample_factor=100, normalization=normalization
        )
        matrix[:2, 2] = shift[::-1]
    return matrices


PEERS = {by_stackreg: ("first", "previous", "mean"), by_phase: ("phase", None)}


def timed(job, *arguments, **options):
    start = time.process_time()
    return job(*arguments, **options), time.process_time() - start


def best_of(peer, frames, truth, is_turning):
    """The least error of its set-ups, on frames as they are or smoothed, and that one's time."""
    smoothed = np.stack([cv2.GaussianBlur(np.float32(f), (0, 0), 1.5) for f in frames])
    runs = (timed(peer, own, way, is_turning) for own in (frames, smoothed) for way in PEERS[peer])
    return min((errors(found, truth, frames.shape[1]).mean(), took) for found, took in runs)


def simulated(options):
    frames, truth = simulate(**options, seed=1)
    model = mechkit.load_model()
    model.search()  # plugins load once
    rows, took = timed(mechkit.stabilize, frames, model=model)
    runs = [(errors([row.matrix for row in rows], truth, frames.shape[1]).mean(), took)]
    runs += [best_of(peer, frames, truth, "turn" in options) for peer in PEERS]
    cells = [f"{error:.3f} ({1000 * took / len(frames):.0f})" for error, took in runs]
    return [sum(row.status == "ok" for row in rows), *cells]


def real(folder):
    cells = mechkit.stabilize(folder / "pc12/pc12-unreg.tif")
    shifts = json.loads((folder / "pc12/turboreg_shifts.json").read_text())
    truth = [[[1, 0, -shift["dx"]], [0, 1, -shift["dy"]]] for shift in shifts]
    side = tifffile.imread(folder / "pc12/pc12-unreg.tif").shape[1]
    worst = errors([row.matrix for row in cells], truth, side).max()
    bracket = mechkit.stabilize(folder / "focus_pcb")
    scales = ", ".join(f"{row.params['scale']:.3f}" for row in bracket)
    return [
        [name, f"{sum(row.status == 'ok' for row in rows)} of {len(rows)}", result]
        for name, rows, result in [
            ("pc12", cells, f"At most {worst:.2f} px from StackReg's shifts"),
            ("focus_pcb", bracket, f"Scales {scales}"),
        ]
    ]


def run(store):
    rows = [
        [name, *store.result(f"stack-{name}", lambda own=own: simulated(own))]
        for name, own in STACKS.items()
    ]
    store.table("stacks", ["Stack", "ok", "mechkit", "pystackreg", "Phase correlation"], rows)
    folder = Path(os.environ["MECHKIT_DATA"], "real/stacks")
    store.table(
        "real-stacks", ["Stack", "ok", "Result"], store.result("stacks-real", lambda: real(folder))
    )
    picture(store.folder)


def picture(folder):
    frames, _ = simulate(**STACKS["All of those"], step=2.5)
    mechkit.stabilize(frames, folder / "steady.tif")
    panels = frames[0], frames.mean(0), tifffile.imread(folder / "steady.tif").mean(0)
    tiles = []
    for title, panel in zip(("One frame", "Mean", "Mean, stabilised"), panels, strict=True):
        low, high = np.percentile(panel := panel[32:-32, 32:-32], (0.5, 99.5))
        tile = cv2.resize(np.uint8(255 * ((panel - low) / (high - low)).clip(0, 1)), (288, 288))
        tile = cv2.copyMakeBorder(tile, 28, 0, 4, 4, cv2.BORDER_CONSTANT, value=255)
        tiles.append(cv2.putText(tile, title, (6, 19), 0, 0.55, 0, 1, cv2.LINE_AA))
    cv2.imwrite(folder / "stabilize.jpg", np.hstack(tiles), [cv2.IMWRITE_JPEG_QUALITY, 80])
