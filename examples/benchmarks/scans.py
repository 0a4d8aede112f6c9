"""Images as users bring them: scanned symbols, and digits saved as large JPEG files."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import mechkit
from examples.benchmarks import pairs, symbols
from examples.benchmarks.recognition import rivals
from examples.benchmarks.trust import is_ok
from examples.store import accuracy, arrays

SCANS = 30  # of each class


def scanned(characters, ruled):
    rng, labels = np.random.default_rng(1), SCANS * list(characters)
    queries = [symbols.scan(character, rng, ruled) for character in labels]
    references = mechkit.ArrayImages(
        np.stack(list(map(symbols.reference, symbols.KNOWN))), list(symbols.KNOWN)
    )
    model = mechkit.load_model("wide")
    ranges = {p.name: (p.low, p.high) for p in model.mechanism.space if p.unit != "pixels"}
    found = [mechkit.classify(queries, references, m, ranges=ranges) for m in rivals(model)]
    return [
        f"{accuracy(results, labels):.1f} ({100 * is_ok(results).mean():.1f})" for results in found
    ]


def as_jpegs():
    upright, labels = arrays("mnist:test")
    queries = pairs.warped_pairs(upright, pairs.ROTATION, np.random.default_rng(0)).targets
    with tempfile.TemporaryDirectory() as folder:
        for index, query in enumerate(queries):
            page = Image.fromarray(np.uint8(255 * (1 - query))).resize(
                (200, 200), Image.Resampling.BICUBIC
            )
            page.save(Path(folder, f"{index:05}.jpg"))
        return [
            f"{accuracy(mechkit.classify(q, 'mnist:train', 'rotation'), labels):.2f}"
            for q in (queries, folder)
        ]


def run(store):
    tests = {
        "Known symbols": (symbols.KNOWN, False),
        "Known symbols and a ruled line": (symbols.KNOWN, True),
        "Symbols of no known class": (symbols.UNKNOWN, False),
    }
    rows = [
        [name, *store.result(name, lambda test=test: scanned(*test))]
        for name, test in tests.items()
    ]
    store.table("scans", ["Right (`ok`), %", "mechkit", "Untrained", "Pixels"], rows)
    store.table(
        "jpegs", ["As arrays", "As 200 px dark-on-white JPEGs"], [store.result("jpegs", as_jpegs)]
    )
