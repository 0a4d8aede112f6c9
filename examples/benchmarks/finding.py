"""Copies in real and drawn scenes, beside OpenCV's `matchTemplate` over turned templates."""

import json
import os
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import skimage.data

import mechkit
from examples.benchmarks.stabilising import timed

SIDE = 56  # of a symbol, with its margin
_RING = [(np.cos(t), np.sin(t)) for t in np.linspace(0, 2 * np.pi, 49)]
_BOX = [(-1, -0.7), (1, -0.7), (1, 0.7), (-1, 0.7), (-1, -0.7)]
_ARC = np.array(_RING[:25])
# Each kind's strokes, and the least turn in degrees that leaves it the same.
SYMBOLS = {
    "valve": ([[(-1, -0.6), (1, 0.6), (1, -0.6), (-1, 0.6), (-1, -0.6)]], 180),
    "pump": ([_RING, [(-0.5, -0.86), (1, 0), (-0.5, 0.86)]], 360),
    "lamp": ([_RING, [(-0.7, -0.7), (0.7, 0.7)], [(-0.7, 0.7), (0.7, -0.7)]], 90),
    "motor": ([_RING, [(-0.45, 0.45), (-0.45, -0.45), (0, 0.2), (0.45, -0.45), (0.45, 0.45)]], 360),
    "resistor": (
        [[(-1, 0), *[(x / 7, 0.5 * (-1) ** (x // 2)) for x in range(-5, 6, 2)], (1, 0)]],
        180,
    ),
    "ground": (
        [[(0, -1), (0, 0)], *[[(-w, 0.9 - w), (w, 0.9 - w)] for w in (0.9, 0.55, 0.2)]],
        360,
    ),
    "diode": (
        [
            [(0.5, 0), (-0.5, 0.7), (-0.5, -0.7), (0.5, 0), (1, 0)],
            [(0.5, -0.7), (0.5, 0.7)],
            [(-1, 0), (-0.5, 0)],
        ],
        360,
    ),
    "filter": ([_BOX, [(-1, 0.7), (0, -0.7), (1, 0.7)]], 360),
    "coil": ([_ARC * (0.33, 0.7) + (x, -0.3) for x in (-0.66, 0, 0.66)], 360),
    "transformer": ([np.array(_RING) * 0.62 + (x, 0) for x in (-0.38, 0.38)], 180),
}


def draw(page, kind, x, y, angle=0.0, scale=1.0):
    matrix = cv2.getRotationMatrix2D((0, 0), angle, 0.42 * SIDE * scale)[:, :2]
    strokes = [np.int32(16 * (np.array(s) @ matrix.T + (x, y)).round(2)) for s in SYMBOLS[kind][0]]
    cv2.polylines(page, strokes, False, 0, 2, cv2.LINE_AA, 4)


def symbol(kind):
    page = np.full((SIDE, SIDE), 255, "uint8")
    draw(page, kind, (SIDE - 1) / 2, (SIDE - 1) / 2)
    return page


def drawing(seed, count, shape=(700, 900), kinds=tuple(SYMBOLS), scales=(0.8, 1.4)):
    """A scan of symbols among lines, circles and words, and each one's kind, x, y and angle.

    A line crosses every second symbol, and a patch hides 10 to 30% of every third.
    """
    rng, page, truth = np.random.default_rng(seed), np.full(shape, 255, "uint8"), []
    size, clutter = np.array(shape[::-1]), shape[0] * shape[1] // 40_000

    taken = []

    def anywhere():
        return rng.integers(size).tolist()

    for _ in range(clutter):
        (a, b), (c, d) = anywhere(), anywhere()
        cv2.polylines(page, [np.int32([(a, b), (c, b), (c, d)])], False, 0, int(rng.integers(1, 3)))
        cv2.circle(page, anywhere(), int(rng.integers(8, 70)), 0, 2, cv2.LINE_AA)
        word = "".join(rng.choice(list("ABDEFGHKLPRSTU0123456789-"), 5))
        cv2.putText(page, word, anywhere(), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 0, 1, cv2.LINE_AA)
    while len(truth) < count:
        place = rng.uniform(35, size - 35)
        kind, angle, scale = str(rng.choice(kinds)), rng.uniform(-180, 180), rng.uniform(*scales)
        if any(np.hypot(*(place - at)) < SIDE * (scale + other) / 2 for at, other in taken):
            continue
        taken.append((place, scale))
        draw(page, kind, *place, angle, scale)
        truth.append((kind, *place, angle))
        way = np.array(_RING[rng.integers(48)]) * SIDE * scale
        if len(truth) % 2:
            through = place + rng.uniform(-10, 10, 2)
            ends = (np.int32(through + n * way).tolist() for n in (-2, 2))
            cv2.line(page, *ends, 0, 2, cv2.LINE_AA)
        if len(truth) % 3 == 0:  # a strip from one side, as a share of the symbol's width
            near, across = 0.42 * (1 - 2 * rng.uniform(0.1, 0.3)), 0.45 * way[::-1] * (1, -1)
            corners = [
                place + n * way + m * across
                for n, m in [(near, 1), (0.5, 1), (0.5, -1), (near, -1)]
            ]
            cv2.fillPoly(page, [np.int32(corners)], int(rng.choice([255, 150])))
    page = cv2.GaussianBlur(0.8 * page + 25, (0, 0), 0.6) + rng.normal(0, 5, shape)
    return page.clip(0, 255).astype("uint8"), truth


def hits(found, truth, periods, pixels, degrees):
    """Which of the (kind, x, y, angle) found are the first that is this near to a true one."""
    left, marks = list(truth), []
    for kind, x, y, angle in found:
        period = periods[kind]
        near = [
            true
            for true in left
            if true[0] == kind
            and np.hypot(x - true[1], y - true[2]) <= pixels
            and abs((angle - true[3] + period / 2) % period - period / 2) <= degrees
        ]
        marks.append(bool(near))
        if near:
            left.remove(near[0])
    return marks


def by_mechkit(templates, scene, **options):
    rows = mechkit.find(templates, scene, **options)
    return [(r.label, r.x, r.y, r.params["angle"], r.score) for r in rows if r.status == "ok"]


def _correlated(image, template, angle, scale):
    """Scores for each place of the template's centre, turned on the colour of its border."""
    (height, width), turn = template.shape, np.radians(angle)
    size = np.abs([[np.cos(turn), np.sin(turn)], [np.sin(turn), np.cos(turn)]]) @ (width, height)
    size = np.int32(scale * size) // 2 * 2 + 1
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, scale)
    matrix[:, 2] += (size - (width, height)) / 2
    turned = cv2.warpAffine(template, matrix, size.tolist(), borderMode=cv2.BORDER_REPLICATE)
    across, down = (size // 2).tolist()
    padded = cv2.copyMakeBorder(image, down, down, across, across, cv2.BORDER_REPLICATE)
    return cv2.matchTemplate(padded, turned, cv2.TM_CCOEFF_NORMED)


def _climbed(template, scene, x, y, angle, scale, zoom):
    """From a coarse peak to the best angle and scale nearby, at full size."""
    side = int(1.3 * scale * max(template.shape)) // 2 * 2 + 9
    crop = cv2.getRectSubPix(scene, (side, side), (x, y))
    for step in (4, 2, 1):
        ways = [(0, 1), (step, 1), (-step, 1), *((0, zoom ** (n * step / 8)) for n in (-1, 1))]
        tried = [(angle + turn, scale * factor) for turn, factor in dict.fromkeys(ways)]
        middle = slice(side // 2 - 6, side // 2 + 7)
        maps = [cv2.minMaxLoc(_correlated(crop, template, *one)[middle, middle]) for one in tried]
        (_, score, _, at), (angle, scale) = max(
            zip(maps, tried, strict=True), key=lambda m: m[0][1]
        )
    return x + at[0] - 6, y + at[1] - 6, angle, score


def by_opencv(templates, scene, scales):
    """Steps of 10 degrees on a reduced scene, then finer ones at each peak."""
    found = []
    for label, template in templates.items():
        factor = 28 / np.sqrt(template.size)
        small, image = (
            cv2.resize(x, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
            for x in (template, scene)
        )
        poses = [(angle, scale) for angle in range(0, 360, 10) for scale in scales]
        maps = np.stack([_correlated(image, small, *pose) for pose in poses])
        best = maps.max(0)
        for y, x in np.argwhere((best == cv2.dilate(best, np.ones((11, 11)))) & (best > 0.55)):
            place = ((n + 0.5) / factor - 0.5 for n in (x, y))
            pose, zoom = poses[maps[:, y, x].argmax()], 1.12 if len(scales) > 1 else 1
            found.append((label, *_climbed(template, scene, *place, *pose, zoom)))
    kept = []
    for one in sorted(found, key=lambda one: -one[4]):
        apart = 0.45 * min(templates[one[0]].shape)
        if all(np.hypot(one[1] - other[1], one[2] - other[2]) > apart for other in kept):
            kept.append(one)
    return kept


def tally(finder, cases, tolerance, choose=False):
    """Right and false finds, F1 and seconds. To `choose` is to use the best threshold there is."""
    marks, total, seconds = [], 0, 0
    for templates, scene, truth, periods in cases:
        found, took = timed(finder, templates, scene)
        right = hits([one[:4] for one in found], truth, periods, *tolerance)
        marks += [(one[4], mark) for one, mark in zip(found, right, strict=True)]
        total, seconds = total + len(truth), seconds + took
    right = np.cumsum([mark for _, mark in sorted(marks, reverse=True)])
    scores = 2 * right / (np.arange(1, len(right) + 1) + total)
    last = int(scores.argmax()) if choose else len(right) - 1
    return [
        f"{right[last]} of {total}",
        int(last + 1 - right[last]),
        f"{scores[last]:.3f}",
        f"{seconds / len(cases):.1f}",
    ]


def real_parts(folder):
    for case in json.loads((folder / "scenes.json").read_text()):
        template, scene = (cv2.imread(folder / case[key], 0) for key in ("template", "scene"))
        truth = [("part", one["x"], one["y"], -one["deg"]) for one in case["instances"]]
        yield {"part": template}, scene, truth, {"part": case["angle_period"]}


def drawings():
    templates = {kind: symbol(kind) for kind in SYMBOLS}
    periods = {kind: period for kind, (_, period) in SYMBOLS.items()}
    return [(templates, *drawing(100 + count, count), periods) for count in (20, 35, 50)]


def lacking():
    """Ten drawings of the other nine symbols, and ten photographs, each without its template."""
    for seed, kind in enumerate(SYMBOLS):
        others = [other for other in SYMBOLS if other != kind]
        yield symbol(kind), drawing(200 + seed, 12, (400, 500), others)[0]
    names = "camera coins text brick astronaut coffee chelsea rocket page clock"
    photographs = [getattr(skimage.data, name)() for name in names.split()]
    for source, scene in zip(photographs, photographs[1:] + photographs[:1], strict=True):
        top, left = source.shape[0] // 3, source.shape[1] // 2
        yield source[top : top + 80, left : left + 80], scene


def picture(folder):
    scene, _ = drawing(3, 16, (360, 760))
    mechkit.find({kind: symbol(kind) for kind in SYMBOLS}, scene, overlay=folder)
    [drawn] = folder.glob("*-found.png")
    cv2.imwrite(folder / "find.jpg", cv2.imread(drawn), [cv2.IMWRITE_JPEG_QUALITY, 80])


def run(store):
    parts = list(real_parts(Path(os.environ["MECHKIT_DATA"], "real/parts")))
    mechkit.load_model()  # plugins load once
    fixed, scales = {"scale": (1, 1)}, (0.84, 0.94, 1.06, 1.18, 1.33)
    jobs = {
        "Parts: mechkit": (by_mechkit, parts, (2, 2)),
        "Parts: mechkit, told the scale": (partial(by_mechkit, ranges=fixed), parts, (2, 2)),
        "Parts: OpenCV": (partial(by_opencv, scales=(1,)), parts, (2, 2), True),
        "Drawings: mechkit": (by_mechkit, drawings(), (3, 5)),
        "Drawings: OpenCV": (partial(by_opencv, scales=scales), drawings(), (3, 5), True),
    }
    rows = [
        [name, *store.result(f"find-{number}", partial(tally, *job))]
        for number, (name, job) in enumerate(jobs.items())
    ]
    store.table("finding", ["", "Found", "False", "F1", "CPU seconds a scene"], rows)
    false = store.result("find-lacking", lambda: [len(by_mechkit(*case)) for case in lacking()])
    store.table("lacking", ["Scenes without the template", "Finds"], [[len(false), sum(false)]])
    picture(store.folder)
