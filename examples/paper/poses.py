"""What the capsules' poses say by themselves, apart from the search that corrects them."""

import attrs
import torch

import mechkit
from examples.benchmarks.pairs import ROTATION
from examples.paper.capsules import capsules, held_out_pairs
from examples.paper.published import class_scores, digits, percent, references, untrained
from examples.store import accuracy, with_interval
from mechkit_plugins.capsule.estimator import PoseEstimator
from mechkit_plugins.pairwise import Pairwise

MOVES = {"translation": {"angle": (0, 0), "shift": 5 / 28}, "rotation": ROTATION}
STEPS = {"translation": 4000, "rotation": 10_000}
PAIRS, DIGITS, PER_CLASS = 2000, 500, 10


def estimators(model):
    """By name: from the poses alone, then corrected; each trained and untrained."""
    return {
        f"{name}{state}": mechkit.FixedSizeEstimator(
            PoseEstimator(own.network, own.task.space, mechanism), own.task
        )
        for name, mechanism in (("Poses alone", None), ("Corrected", model.mechanism))
        for state, own in (("", model), (", untrained", untrained(model)))
    }


class WithoutEstimator(Pairwise):
    def prepare(self, references, tools):
        return super().prepare(references, attrs.evolve(tools, estimator=None))


def geometry(model):
    """Each estimator's median error, and its accuracy when the mechanism itself reconstructs."""
    mechanism, rows = model.mechanism, {}
    generator = torch.Generator(model.device).manual_seed(1)
    source, target, truth = model.task.pairs(mechkit.open_images("mnist:test"))(PAIRS, generator)
    queries, labels = digits("mnist:test", MOVES[mechanism.name], DIGITS)
    for name, estimator in {"No estimator": None, **estimators(model)}.items():
        found = estimator(source, target).params[:, 0] if estimator else 0
        scores = class_scores(
            model, queries, PER_CLASS, estimator=estimator, renderer=mechanism.apply
        )
        rows[name] = [
            f"{(found - truth).norm(dim=1).median():.3g}",
            with_interval(percent(scores.argmax(1) == labels), len(labels)),
        ]
    centred = mechkit.classify(queries, references(PER_CLASS), model, verifier=WithoutEstimator())
    right = accuracy(centred, map(str, labels.tolist()))
    return rows | {"No estimator, through `classify`": ["", with_interval(right, len(labels))]}


@torch.no_grad()
def brightness(model):
    source, _, gain = held_out_pairs(model)
    alone = PoseEstimator(model.network, model.task.space)
    corrected = attrs.evolve(alone, mechanism=model.mechanism)

    def error(estimator, images):
        return 100 * (estimator(images, model.mechanism(images, gain)) / gain - 1).abs().median()

    gains = torch.linspace(0.5, 1.5, 11, device=model.device).view(-1, 1, 1)
    presence = torch.stack(
        [model.network.recognise(model.mechanism(source, g)).presence for g in gains]
    )
    return {
        "Error of the gain (%)": error(alone, source),
        "The same, where nothing clips": error(alone, source / 1.5),
        "The same, corrected": error(corrected, source),
        "Presence: deviation between images": presence[5].std(0).mean(),
        "Presence: deviation with the gain": presence.std(0).mean(),
        "Presence: range with the gain": (presence.amax(0) - presence.amin(0)).mean(),
    }


def brightness_table(store):
    model = capsules(store, "brightness", "brightness", steps=3000)
    plain = capsules(store, "brightness-plain", "brightness", steps=3000, settings={"agreement": 0})
    columns = [brightness(own) for own in (untrained(model), plain, model)]
    rows = [[name, *(f"{column[name]:.3g}" for column in columns)] for name in columns[0]]
    store.table("brightness", ["", "Untrained", "The paper's loss", "With agreement"], rows)


def run(store, schedule):
    brightness_table(store)
    shifts, turns = (
        store.result(f"poses-{m}", lambda m=m: geometry(capsules(store, m, m, steps=STEPS[m])))
        for m in MOVES
    )
    rows = [[name, *shifts[name], *turns[name]] for name in shifts]
    store.table("poses", ["", "Shift (px)", "Shifted digits", "Turn (°)", "Rotated digits"], rows)
