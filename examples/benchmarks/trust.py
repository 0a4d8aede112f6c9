"""Does `ok` mean right?"""

import numpy as np

import mechkit
from examples.benchmarks import pairs
from examples.benchmarks.estimation import COUNT, test_pairs
from examples.store import arrays


def is_ok(results):
    return np.array([result.status == "ok" for result in results])


def of_pairs(model):
    rng, counts = np.random.default_rng(0), {}
    kinds = {
        "Digits": arrays("mnist:test", COUNT)[1],
        "Crops": np.arange(COUNT) % len(pairs.PHOTOGRAPHS),
    }
    for name, test in test_pairs().items():
        results = mechkit.estimate(test.sources, test.targets, model)
        solved = pairs.solved(np.stack([result.matrix for result in results]), test)
        kind = kinds[name.split(",")[0]]
        others = [rng.choice(np.flatnonzero(kind != own)) for own in kind]
        strangers = is_ok(mechkit.estimate(test.sources[others], test.targets, model))
        ok = is_ok(results)
        counts[name] = [int(x.sum()) for x in (ok & solved, ok, solved, strangers)] + [COUNT]
    return counts | {"All": np.sum(list(counts.values()), 0).tolist()}


def of_labels(**options):
    upright, labels = arrays("mnist:test")
    queries = pairs.warped_pairs(upright, pairs.ROTATION, np.random.default_rng(0)).targets
    results = mechkit.classify(queries, "mnist:train", "rotation", **options)
    ok, right = is_ok(results), np.array([result.label for result in results]) == labels
    return [f"{100 * ok.mean():.1f}", f"{100 * right[ok].mean():.2f}"]


def run(store):
    rows = [
        [
            f"`{model}`",
            name,
            *(f"{100 * share:.1f}" for share in (both / ok, both / solved, strangers / total)),
        ]
        for model in ("affine", "wide")
        for name, (both, ok, solved, strangers, total) in store.result(
            f"trust-{model}", lambda model=model: of_pairs(model)
        ).items()
    ]
    store.table(
        "trust in pairs",
        [
            "Model",
            "Pairs",
            "`ok` that are solved",
            "Solved that are `ok`",
            "Unrelated that are `ok`",
        ],
        rows,
    )
    rows = [
        ["No classifier", *store.result("trust-labels", of_labels)],
        [
            "With the classifier",
            *store.result("trust-classifier", lambda: of_labels(classifier=store.classifier())),
        ],
    ]
    store.table("trust in labels", ["Rotated MNIST", "`ok`", "`ok` that are right"], rows)
