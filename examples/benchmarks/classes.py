"""Real classes from a few references, beside DINOv2. It needs `transformers` and downloads."""

import functools
import os
import tempfile
import time
from pathlib import Path

import attrs
import numpy as np
import torch

import mechkit
from examples.benchmarks.recognition import rivals
from examples.benchmarks.trust import is_ok
from examples.store import accuracy, arrays
from mechkit_plugins.backbone import open_backbone

DINO = "facebook/dinov2-small"
UPRIGHT = {"angle": (-20, 20)}
THINNED = 3  # the comparisons use every third query
# Folder, references, how many a class, ranges.
SETS = {
    "Signs, 1 drawing": ("signs", "drawings", 1, UPRIGHT),
    "Signs, 5 photographs": ("signs", "references", 5, UPRIGHT),
    "Circuits, 1": ("circuits", "references", 1, None),
    "Circuits, 5": ("circuits", "references", 5, None),
    "Leaves, 5": ("leaves", "references", 5, None),
    "Objects, 3": ("objects", "references", 3, None),
}


def where(images, wanted):
    return images.select([n for n, label in enumerate(images.labels) if wanted(n, label)])


def opened(name, thinned=False):
    """The first references of each class, the queries, and the ranges."""
    folder, part, count, ranges = SETS[name]
    root = Path(os.environ["MECHKIT_DATA"], "real", folder)
    references, queries = mechkit.open_images(root / part), mechkit.open_images(root / "queries")
    references = where(references, lambda n, label: references.labels[:n].count(label) < count)
    return references, where(queries, lambda n, _: not thinned or n % THINNED == 0), ranges


def by_default(name):
    references, queries, ranges = opened(name)
    recognizer = mechkit.Recognizer(references, ranges=ranges)
    start = time.process_time()
    results = recognizer(queries)
    seconds = (time.process_time() - start) / len(queries)
    ok, right = is_ok(results), np.array([r.label for r in results]) == queries.labels
    shares = right, right[ok], ok[right], right[::THINNED]
    return [*(f"{100 * x.mean():.1f}" if len(x) else "" for x in shares), f"{1000 * seconds:.0f}"]


def strangers(name):
    """The percentage that are `ok`, with a part of the classes left out in turn."""
    references, queries, ranges = opened(name, thinned=True)
    results, folds = [], 4 if len(references.classes) > 20 else 8
    for fold in range(folds):
        gone = references.classes[fold::folds]
        known = where(references, lambda _, label, gone=gone: label not in gone)
        asked = where(queries, lambda _, label, gone=gone: label in gone)
        results += mechkit.classify(asked, known, ranges=ranges)
    return f"{100 * is_ok(results).mean():.1f}"


def thinned(name, **options):
    references, queries, ranges = opened(name, thinned=True)
    return accuracy(mechkit.classify(queries, references, ranges=ranges, **options), queries.labels)


@functools.cache
def backbone():
    return open_backbone(DINO, torch.device("cpu"))


def dino_alone(name):
    """Kernel ridge regression on whole images at 112 px, with the best of a few kernels."""

    def embedded(images):
        squares = [mechkit.resize(images.read(n)[None], (112, 112)) for n in range(len(images))]
        return backbone()(torch.cat([mechkit.with_channels(square, 3) for square in squares]))

    references, queries, _ = opened(name, thinned=True)
    known, asked, classes = embedded(references), embedded(queries), references.classes
    wanted = torch.eye(len(classes))[[classes.index(label) for label in references.labels]]
    truth = torch.tensor([classes.index(label) for label in queries.labels])

    def right(sharpness, ridge):
        gram, towards = ((sharpness * (x @ known.T - 1)).exp() for x in (known, asked))
        scores = towards @ torch.linalg.solve(gram + ridge * torch.eye(len(known)), wanted)
        return 100 * float((scores.argmax(1) == truth).float().mean())

    return max(right(sharpness, ridge) for sharpness in (1, 3, 10) for ridge in (0.003, 0.03))


def with_a_classifier():
    """DINOv2 prototypes of 20 CIFAR-10 images a class, on 500 upright test images."""
    train, test = mechkit.open_images("cifar10:train"), mechkit.open_images("cifar10:test")
    labels = np.array(train.labels)
    references = train.select([n for k in train.classes for n in np.flatnonzero(labels == k)[:20]])
    prototypes = backbone()(references.stack(32)).view(10, 20, -1).mean(1)
    prototypes = torch.nn.functional.normalize(prototypes)
    classifier = mechkit.Classifier(lambda images: backbone()(images) @ prototypes.T, 32, 3)
    queries = test.thinned(500)
    alone = [train.classes[k] for k in classifier(queries.stack(32)).argmax(1).tolist()]
    results = mechkit.classify(queries, references, classifier=classifier)
    return [100 * np.mean(np.array(alone) == queries.labels), accuracy(results, queries.labels)]


def one_query():
    """Milliseconds of CPU time with 2,000 MNIST references: anew, to load, and once loaded."""

    def timed(call, repeats):
        start = time.process_time()
        for n in range(repeats):
            call(n)
        return 1000 * (time.process_time() - start) / repeats

    queries, references = arrays("mnist:test", 120)[0], mechkit.open_images("mnist:train")
    with tempfile.TemporaryDirectory() as folder:
        mechkit.index(references, path := Path(folder, "digits.index"))
        recognizer = mechkit.Recognizer.load(path)
        recognizer(queries[100:])  # the first calls finish its preparation
        return [
            timed(lambda n: mechkit.classify(queries[n], references), 3),
            timed(lambda n: mechkit.classify(queries[n], path), 3),
            timed(lambda n: recognizer(queries[n]), 100),
        ]


def run(store):
    own = {name: store.result(name, lambda name=name: by_default(name)) for name in SETS}
    header = ["Right", "`ok` that are right", "Right that are `ok`", "Unknown that are `ok`"]
    unknown = {
        name: store.result(f"{name}, unknown", lambda name=name: strangers(name)) for name in SETS
    }
    rows = [[name, *row[:3], unknown[name], row[4]] for name, row in own.items()]
    store.table("classes", ["Set, references", *header, "ms a query"], rows)

    times = store.result("one query", one_query)
    store.table("index", ["Anew", "Loading", "Loaded"], [[f"{ms:.1f}" for ms in times]])

    model, untrained, _ = rivals(mechkit.load_model("wide"))
    pixels = attrs.evolve(mechkit.load_model("pixels:affine"), task=model.task)  # at its ranges
    columns = {
        "DINOv2": dino_alone,
        "With DINOv2": lambda name: thinned(name, embedding=backbone()),
        "Untrained": functools.partial(thinned, model=untrained),
        "Pixels": functools.partial(thinned, model=pixels),
    }
    rows = [[name, row[3]] for name, row in own.items()]
    for title, measure in columns.items():
        for row in rows:
            row.append(
                f"{store.result(f'{row[0]}, {title}', functools.partial(measure, row[0])):.1f}"
            )
    store.table("classes compared", ["Set, references", "mechkit", *columns], rows)

    shares = store.result("prototypes", with_a_classifier)
    store.table(
        "prototypes", ["Classifier alone", "With references"], [[f"{x:.1f}" for x in shares]]
    )
