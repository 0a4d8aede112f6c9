"""InterpretNet, section 4.2: the paper's own networks, trained on noise, on rotated MNIST."""

import attrs
import numpy as np
import torch
from matplotlib.figure import Figure

import mechkit
from examples.benchmarks.pairs import ROTATION, warped_pairs
from examples.store import accuracy, accuracy_alone, arrays, with_interval
from mechkit_plugins.pairwise import Pairwise

GATE = {"threshold": 0.9999, "recheck": False}
REFERENCE_COUNTS = (1, 2, 5, 10, 20, 50)


def paper_model(store, schedule):
    steps = 4000 if schedule == "short" else None
    settings = {"schedule": schedule}
    return store.model(
        "interpretnet", "rotation", "bernoulli", learner="cnn-pair", settings=settings, steps=steps
    )


class Remembering(Pairwise):
    """Verifies each query against every class once, for all the variants that share references."""

    calibration_trials = 1

    def __init__(self):
        self._known = {}

    def prepare(self, references, tools):
        self._gallery = super().prepare(references, tools)
        return self

    def verify(self, queries, hypotheses):
        keys = [query.cpu().numpy().tobytes() for query in queries]
        if new := [row for row, key in enumerate(keys) if key not in self._known]:
            found = self._gallery.verify(queries[new], torch.ones_like(hypotheses[new]))
            self._known.update(
                zip((keys[row] for row in new), zip(*found, strict=True), strict=True)
            )
        reference, params, score = map(torch.stack, zip(*map(self._known.get, keys), strict=True))
        return mechkit.Evidence(reference, params, score * hypotheses)


class WithoutEstimator(Pairwise):
    def prepare(self, references, tools):
        return super().prepare(references, attrs.evolve(tools, estimator=None))


def run(store, schedule):
    model, classifier = paper_model(store, schedule), store.classifier()
    count = 10_000 if model.device.type == "cuda" else 1000
    upright, labels = arrays("mnist:test", count)
    rotated = warped_pairs(upright, ROTATION, np.random.default_rng(0)).targets
    remembering = Remembering()

    def score(name, images=rotated, **options):
        return store.result(
            name,
            lambda: accuracy(mechkit.classify(images, "mnist:train", model, **options), labels),
        )

    def gated(name, top_k=10, **options):
        return score(name, classifier=classifier, top_k=top_k, **GATE, **options)

    alone = accuracy_alone(classifier, rotated, labels)
    variants = {
        "Classifier alone": alone,
        "No classifier": score("no-classifier", verifier=remembering),
        "k = 5": gated("k5", 5, verifier=remembering),
        "k = 10": gated("k10", verifier=remembering),
        "No estimator": gated("no-estimator", verifier=WithoutEstimator()),
        "Upright: classifier alone": accuracy_alone(classifier, upright, labels),
        "Upright: k = 10": gated("upright", images=upright),
    }
    by_count = {n: gated(f"references-{n}", per_class=n) for n in REFERENCE_COUNTS}
    by_count[200] = variants["k = 10"]
    rows = [*variants.items(), *((f"k = 10, N = {n}", value) for n, value in by_count.items())]
    store.table(
        "recognition", ["Variant", "Accuracy (%)"], [(k, with_interval(v, count)) for k, v in rows]
    )
    rows = [
        (data, f"{mechkit.evaluate(model, data, pairs=5000).identifier_f1:.4f}")
        for data in ("bernoulli", "mnist:test")
    ]
    store.table("identifier", ["Images", "F1"], rows)

    figure = Figure((11, 3.6), layout="constrained")
    bars, line = figure.subplots(1, 2)
    bars.bar_label(bars.barh(list(variants), list(variants.values())), fmt="%.1f")
    bars.set(xlabel="accuracy (%)", xlim=(0, 110), title="Variants")
    bars.invert_yaxis()
    line.semilogx(list(by_count), list(by_count.values()), "o-", label="k = 10")
    line.axhline(alone, color="green", linestyle="--", label="classifier alone")
    line.set(xlabel="references a class", ylabel="accuracy (%)", title="Rotated MNIST")
    line.legend()
    store.figure("fig8-9-recognition", figure)
