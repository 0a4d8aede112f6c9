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
REFERENCE_COUNTS = (1, 5, 10, 30)


def paper_model(store, schedule, data):
    settings = {"schedule": schedule}
    if (schedule, data) == ("short", "bernoulli"):  # as in the paper, both networks train alike
        settings |= {"steps": 4000, "identifier_steps": 4000}
    return store.model(
        f"interpretnet-{data}", "rotation", data, learner="cnn-pair", settings=settings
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


def measure(store, schedule, data):
    """Accuracy by variant and by the number of references, and the number of digits."""
    model, classifier = paper_model(store, schedule, data), store.classifier()
    upright, labels = arrays("mnist:test", 10_000 if model.device.type == "cuda" else 1000)
    rotated = warped_pairs(upright, ROTATION, np.random.default_rng(0)).targets
    remembering = Remembering()

    def score(name, images=rotated, **options):
        def compute():
            return accuracy(mechkit.classify(images, "mnist:train", model, **options), labels)

        return store.result(f"{data}-{name}", compute)

    def gated(name, top_k=10, **options):
        return score(name, classifier=classifier, top_k=top_k, **GATE, **options)

    variants = {
        "Classifier alone": accuracy_alone(classifier, rotated, labels),
        "No classifier": score("no-classifier", verifier=remembering),
        "k = 5": gated("k5", 5, verifier=remembering),
        "k = 10": gated("k10", verifier=remembering),
        "No estimator": gated("no-estimator", verifier=WithoutEstimator()),
        "Upright: classifier alone": accuracy_alone(classifier, upright, labels),
        "Upright: k = 10": gated("upright", images=upright),
    }
    by_count = {n: gated(f"references-{n}", per_class=n) for n in REFERENCE_COUNTS}
    return variants, by_count | {200: variants["k = 10"]}, len(labels)


def run(store, schedule):
    figure, rows = Figure((11, 4), layout="constrained"), {}
    bars, line = figure.subplots(1, 2)
    for offset, data in ((-0.2, "bernoulli"), (0.2, "noise")):
        variants, by_count, count = measure(store, schedule, data)
        for name, value in (
            variants | {f"k = 10, N = {n}": v for n, v in by_count.items()}
        ).items():
            rows.setdefault(name, []).append(with_interval(value, count))
        for test in (data, "mnist:test"):
            f1 = mechkit.evaluate(
                paper_model(store, schedule, data), test, pairs=5000
            ).identifier_f1
            rows.setdefault(
                f"Identifier F1 on {'its noise' if test == data else 'MNIST'}", []
            ).append(f"{f1:.4f}")
        bars.bar_label(
            bars.barh(np.arange(len(variants)) + offset, list(variants.values()), 0.4), fmt="%.1f"
        )
        line.semilogx(list(by_count), list(by_count.values()), "o-", label=f"trained on {data}")
    store.table(
        "recognition", ["Variant", "`bernoulli`", "`noise`"], [[k, *v] for k, v in rows.items()]
    )

    bars.set_yticks(range(len(variants)), list(variants))
    bars.set(xlabel="accuracy (%)", xlim=(0, 110), ylim=(len(variants) - 0.5, -0.5))
    line.axhline(
        variants["Classifier alone"], color="green", linestyle="--", label="classifier alone"
    )
    line.set(xlabel="references a class", ylabel="accuracy at k = 10 (%)")
    line.legend()
    store.figure("fig8-9-recognition", figure)
