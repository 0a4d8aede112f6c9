"""Real pairs: planes, other sensors, thermal and oblique views, beside SIFT, ASIFT and ITK."""

import functools
import json
import os
import time
from pathlib import Path

import attrs
import cv2
import numpy as np

import mechkit
from examples.benchmarks.estimation import one_thread

SETS = {"planar": (1, 3), "sensors": (5,), "thermal": (3, 5), "oblique": (5,)}
LEARNING = "planar", "sensors", "thermal"
UNRELATED = 60


def load(name):
    """Each pair's record, with its two images in grey."""
    folder = Path(os.environ["MECHKIT_DATA"], "real", name)
    return [
        (pair, *(cv2.imread(str(folder / pair[key]), cv2.IMREAD_GRAYSCALE) for key in "ab"))
        for pair in json.loads((folder / "pairs.json").read_text())
    ]


def error(pair, source, target, matrix):
    """The mean miss at the landmarks, or else over the overlap, on a target of up to 1,000 px."""
    if matrix is None:
        return 1e6

    def moved(points, by):
        return cv2.perspectiveTransform(np.float64(points)[None], np.float64(by))[0]

    if (points := pair.get("points_a")) is None:
        axes = (np.linspace(0, side - 1, 40) for side in source.shape[::-1])
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
        landed = moved(points, pair["H"])
        points = points[((landed >= 0) & (landed < target.shape[::-1])).all(1)]
    gaps = np.linalg.norm(moved(points, pair["H"]) - moved(points, matrix), axis=1)
    return float(gaps.mean() * min(1, 1000 / max(target.shape)))


def root_sift(source, target, affine=False):
    """RootSIFT with a ratio test and MAGSAC. It vouches for a map with 15 inliers."""
    detector = cv2.SIFT_create(4000)
    detector = cv2.AffineFeature_create(detector) if affine else detector
    (first, ours), (second, theirs) = (detector.detectAndCompute(x, None) for x in (source, target))
    if min(len(first), len(second)) < 4:
        return None, False
    ours, theirs = (np.sqrt(x / (x.sum(1, keepdims=True) + 1e-7)) for x in (ours, theirs))
    matcher = cv2.FlannBasedMatcher() if affine else cv2.BFMatcher()
    kept = [a for a, b in matcher.knnMatch(ours, theirs, 2) if a.distance < 0.85 * b.distance]
    if len(kept) < 4:
        return None, False
    points = np.float32([[first[m.queryIdx].pt, second[m.trainIdx].pt] for m in kept])
    matrix, inliers = cv2.findHomography(points[:, 0], points[:, 1], cv2.USAC_MAGSAC, 3.0)
    return matrix, matrix is not None and int(inliers.sum()) >= 15


def mutual_information(source, target):
    """Mattes mutual information for an affine map, over three levels, from the centres."""
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    fixed, moving = (SimpleITK.GetImageFromArray(np.float32(x)) for x in (source, target))
    start = SimpleITK.CenteredTransformInitializer(
        fixed,
        moving,
        SimpleITK.AffineTransform(2),
        SimpleITK.CenteredTransformInitializerFilter.GEOMETRY,
    )
    method = SimpleITK.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(0.2, seed=1)
    method.SetInterpolator(SimpleITK.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 1e-3, 200, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    method.SetInitialTransform(start)
    try:
        found = method.Execute(fixed, moving)
    except RuntimeError:  # the images left each other
        return None, False
    origin, right, down = (np.array(found.TransformPoint(p)) for p in ((0, 0), (1, 0), (0, 1)))
    return np.vstack([np.column_stack([right - origin, down - origin, origin]), [0, 0, 1]]), False


def ours(model):
    aligner = mechkit.Aligner(model, device="cpu")

    def solve(source, target):
        [result] = aligner(source, target)
        return result.matrix, result.status == "ok"

    return solve


def without_learning():
    """The default model's search with its network's first weights, and on patches of pixels."""
    model = mechkit.load_model("planar", "cpu")
    untrained = mechkit.Model.untrained(model.task, model.learner, "cpu")
    pixels = mechkit.load_model("pixels:rotation", "cpu")
    return untrained, attrs.evolve(pixels, task=model.task)


def measure(solve, name, which=slice(None)):
    """For each pair: the error, whether the answer was vouched for, and the CPU-seconds."""
    pairs, rows = load(name)[which], []
    solve(*pairs[0][1:])
    for pair, source, target in pairs:
        start = time.process_time()
        matrix, is_ok = solve(source, target)
        rows.append((error(pair, source, target, matrix), bool(is_ok), time.process_time() - start))
    return rows


def strangers(solve):
    """How many pairs of images from different sets are vouched for."""
    sets, rng = [load(name) for name in SETS], np.random.default_rng(0)
    draws = (rng.choice(len(sets), 2, replace=False) for _ in range(UNRELATED))
    pairs = (
        [sets[k][rng.integers(len(sets[k]))][1 + i] for i, k in enumerate(two)] for two in draws
    )
    return sum(bool(solve(*pair)[1]) for pair in pairs)


def tools():
    untrained, pixels = without_learning()
    return {
        "mechkit": (ours("planar"), SETS),
        "SIFT": (root_sift, SETS),
        "SimpleITK": (mutual_information, ("sensors",)),
        "ASIFT": (functools.partial(root_sift, affine=True), ("oblique",)),
        "mechkit, untrained": (ours(untrained), LEARNING),
        "mechkit, pixels": (ours(pixels), LEARNING),
    }


def run(store):
    solved, trust = [], []
    with one_thread():
        for tool, (solve, names) in tools().items():
            found = {
                name: np.array(
                    store.result(f"real-{tool}-{name}", functools.partial(measure, solve, name))
                )
                for name in names
            }
            cells = {
                name: ", ".join(str((rows[:, 0] < limit).sum()) for limit in SETS[name])
                + f" ({1000 * rows[:, 2].mean():,.0f} ms)"
                for name, rows in found.items()
            }
            solved.append([tool, *(cells.get(name, "") for name in SETS)])
            if tool in ("mechkit", "SIFT"):
                errors, is_ok, _ = np.concatenate(list(found.values())).T
                right, is_ok = errors < 5, is_ok > 0
                count = store.result(f"real-{tool}-unrelated", functools.partial(strangers, solve))
                shares = (is_ok & ~right, is_ok), (is_ok & right, right)
                trust.append(
                    [
                        tool,
                        *(f"{a.sum()} of {b.sum()}" for a, b in shares),
                        f"{count} of {UNRELATED}",
                    ]
                )
    header = [f"`{name}`, within {' and '.join(map(str, px))} px" for name, px in SETS.items()]
    store.table("real pairs", ["", *header], solved)
    store.table(
        "trust in real pairs",
        ["", "`ok` but over 5 px off", "Solved and `ok`", "Unrelated and `ok`"],
        trust,
    )
