"""InterpretNet, section 4.2: the paper's own networks, trained on noise, on rotated MNIST."""

import functools

import attrs
import numpy as np
import torch
from matplotlib.figure import Figure

import mechkit
from examples.benchmarks.pairs import ROTATION
from examples.paper.learning import experiment_model
from examples.paper.published import class_scores, digits, percent, references, untrained
from examples.store import accuracy, with_interval

GATE = 0.9999
MOST, FEW, FEWER = 200, 30, 10
REFERENCE_COUNTS = (1, 5, FEWER, FEW, MOST)
IDENTIFIERS = ((0, 0), (80, 0), (80, 1), (80, 2), (640, 0))  # steps and seed


class Trial:
    """Digits, and the classifier's opinion of them."""

    def __init__(self, store, name, queries, labels):
        self._store, self.name, self.queries, self.labels = store, name, queries, labels
        self._opinion = store.classifier()(queries).double().softmax(1)
        self.alone = percent(self._opinion.argmax(1) == labels)

    def unsure(self, gate=GATE):
        return self._opinion.amax(1) < gate

    def scores(self, name, model, per_class, everything=False, **tools):
        """Class scores, for `everything` or only where the classifier is unsure."""
        wanted = None if everything else self.unsure()

        def compute():
            return class_scores(model, self.queries, per_class, wanted, **tools).tolist()

        return torch.tensor(self._store.result(f"{self.name}-{name}-{per_class}", compute))

    def gated(self, scores, top_k=10, gate=GATE):
        """Section 3.3: the classifier answers if it is sure, or else its best `top_k` compete."""
        hypotheses = self._opinion.topk(top_k).indices
        chosen = scores.gather(1, hypotheses).argmax(1) * self.unsure(gate)
        return percent(hypotheses.gather(1, chosen[:, None])[:, 0] == self.labels)

    def through_classify(self, name, model):
        def compute():
            policy = {"top_k": 10, "threshold": GATE, "recheck": False, "verifier": "pairwise"}
            found = mechkit.classify(
                self.queries,
                references(FEWER),
                model,
                classifier=self._store.classifier(),
                **policy,
            )
            return accuracy(found, map(str, self.labels.tolist()))

        return self._store.result(f"{self.name}-{name}-classify", compute)


def trials(store, count):
    return [
        Trial(store, f"{name}{count}", *digits("mnist:test", ranges, count))
        for name, ranges in (("rotated", ROTATION), ("upright", None))
    ]


def variants(name, model, rotated, upright):
    scores = rotated.scores(name, model, MOST, everything=True)
    return {
        "Classifier alone": rotated.alone,
        "No classifier": percent(scores.argmax(1) == rotated.labels),
        "k = 5": rotated.gated(scores, 5),
        "k = 10": rotated.gated(scores),
        f"No estimator, N = {FEW}": rotated.gated(
            rotated.scores(f"{name}-still", model, FEW, estimator=None)
        ),
        "Upright: classifier alone": upright.alone,
        "Upright: k = 10": upright.gated(upright.scores(name, model, MOST)),
    }, {n: rotated.gated(rotated.scores(name, model, n)) for n in REFERENCE_COUNTS}


def identifier_f1(model, data):
    return f"{mechkit.evaluate(model, data, pairs=2000).identifier_f1:.4f}"


def as_published(store, model, count):
    """Figs. 8 and 9. The untrained networks get a tenth of the digits."""
    figure, rows = Figure((11, 4), layout="constrained"), {}
    bars, line = figure.subplots(1, 2)
    for offset, name, own, n in (
        (-0.2, "trained", model, count),
        (0.2, "untrained", untrained(model), count // 10),
    ):
        found, by_count = variants(name, own, *trials(store, n))
        for row, value in (found | {f"k = 10, N = {k}": v for k, v in by_count.items()}).items():
            rows.setdefault(row, []).append(with_interval(value, n))
        for data in ("bernoulli", "mnist:test"):
            rows.setdefault(f"Identifier F1 on {data}", []).append(identifier_f1(own, data))
        bars.bar_label(bars.barh(np.arange(len(found)) + offset, found.values(), 0.4), fmt="%.1f")
        line.semilogx(list(by_count), list(by_count.values()), "o-", label=name)
    store.table("recognition", ["", "Trained", "Untrained"], [[k, *v] for k, v in rows.items()])

    bars.set_yticks(range(len(found)), list(found))
    bars.set(xlabel="accuracy (%)", xlim=(0, 110), ylim=(len(found) - 0.5, -0.5))
    alone = trials(store, count)[0].alone
    line.axhline(alone, color="green", linestyle="--", label="classifier alone")
    line.set(xlabel="references a class", ylabel="accuracy at k = 10 (%)")
    line.legend()
    store.figure("interpretnet-fig8-9-recognition", figure)


def gates(store, model, count):
    """Why upright digits lose: those under the gate get the weaker of the two judges."""
    both = [(trial, trial.scores("trained", model, MOST)) for trial in trials(store, count)]
    rows = [[gate] for gate in (0.9, 0.99, 0.999, GATE)]
    for row in rows:
        for trial, scores in both:
            row += f"{percent(trial.unsure(row[0])):.1f}", f"{trial.gated(scores, 10, row[0]):.1f}"
    header = ["Gate", "Rotated: verified", "right", "Upright: verified", "right"]
    store.table("gates", header, rows)


def with_identifier(model, steps, seed):
    """The model's estimator, beside an identifier trained afresh for this many steps."""
    learner = attrs.evolve(model.learner, identifier_steps=steps or 1)
    other = mechkit.Model.untrained(model.task, learner, model.device, seed)
    other.network.estimator.load_state_dict(model.network.estimator.state_dict())
    stages = learner.stages(other.network, other.task, mechkit.open_images("bernoulli"))
    mechkit.run_stages(stages[1:] if steps else [], other.device, seed)
    return other


def best_identifier(store, model):
    """Noise does not settle how an identifier ranks digits, so validation digits choose one."""
    held_out = mechkit.open_images("mnist:train").select(range(59_000, 59_400))
    queries, labels = digits(held_out, ROTATION)

    def compute(steps, seed):
        other = with_identifier(model, steps, seed)
        right = percent(class_scores(other, queries, FEW).argmax(1) == labels)
        return steps, seed, identifier_f1(other, "bernoulli"), right

    runs = [
        store.result(f"identifier-{steps}-{seed}", functools.partial(compute, steps, seed))
        for steps, seed in IDENTIFIERS
    ]
    rows = [[*run[:3], with_interval(run[3], len(labels))] for run in runs]
    store.table("identifier", ["Steps", "Seed", "F1 on noise", "No classifier"], rows)
    return with_identifier(model, *max(runs, key=lambda run: run[3])[:2])


def additions(store, model, count):
    """What mechkit adds, one thing at a time, with few references."""
    rotated, blank = trials(store, count)[0], untrained(model)
    strokes = store.model("interpretnet-noise", "rotation", "noise", learner="cnn-pair")
    control = rotated.gated(rotated.scores("untrained", blank, FEWER))
    rows = {
        "As published": (rotated.gated(rotated.scores("trained", model, FEWER)), control),
        "Trained on `noise`": (rotated.gated(rotated.scores("strokes", strokes, FEWER)), control),
        "Through `classify`": (
            rotated.through_classify("trained", model),
            rotated.through_classify("untrained", blank),
        ),
    }
    table = [[name, *(with_interval(v, count) for v in row)] for name, row in rows.items()]
    store.table("additions", ["", "Trained", "Untrained"], table)


def run(store, schedule):
    model = experiment_model(store, schedule, "noise", "rotation", "cnn-pair")
    if schedule != "published":
        model = best_identifier(store, model)
    count = 10_000 if model.device.type == "cuda" else 1000
    as_published(store, model, count)
    gates(store, model, count)
    additions(store, model, count)
