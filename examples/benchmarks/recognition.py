"""Accuracy on transformed test sets, with the same search untrained and on pixels beside it."""

import functools

import numpy as np
import torch
from matplotlib.figure import Figure

import mechkit
from examples.benchmarks import pairs
from examples.store import EMBEDDING_ALONE, accuracy, accuracy_alone, arrays
from mechkit_plugins.classifier import train_classifier

DRAWS = 3
FULL_AFFINE = {
    "angle": (-180, 180),
    "scale": (0.77, 1.3),
    "dx": (0, 0),
    "dy": (0, 0),
    "aspect": (0.59, 1.69),
}


def moved(images, ranges):
    return pairs.warped_pairs(images, ranges, np.random.default_rng(0))


def sheared(images):
    """Any angle, a shear of up to 0.5 and a scale of 0.77 to 1.3 along each axis."""
    rng, centre = np.random.default_rng(0), np.full(2, 13.5)

    def one(image):
        turn = pairs.similarity((rng.uniform(-180, 180), 1, 0, 0), image.shape)[:2, :2]
        linear = [[1, rng.uniform(-0.5, 0.5)], [0, 1]] @ np.diag(rng.uniform(0.77, 1.3, 2)) @ turn
        return pairs.warp(image, np.column_stack([linear, centre - linear @ centre]), image.shape)

    return np.stack(list(map(one, images)))


def rivals(model):
    """The trained model, its network untrained, and plain pixels."""
    untrained = mechkit.Model.untrained(model.task, model.learner, model.device)
    return model, untrained, f"pixels:{model.mechanism.name}"


def compare(model, queries, labels, references, **options):
    """The mean and range over draws of references; then two baselines, on the first draw."""

    def score(model, seed=0):
        return accuracy(mechkit.classify(queries, references, model, seed=seed, **options), labels)

    ours = [score(model, seed) for seed in range(DRAWS)]
    return [np.mean(ours), min(ours), max(ours), *map(score, rivals(model)[1:])]


def tasks(store):
    """For each row, a function that makes the arguments of `compare`."""
    rotation, affine, classifier = (
        mechkit.load_model("rotation"),
        mechkit.load_model("affine"),
        store.classifier(),
    )
    upright, labels = arrays("mnist:test")
    rotated = moved(upright, pairs.ROTATION).targets

    def digits(queries=rotated, model=rotation, references="mnist:train", **options):
        return functools.partial(
            compare, model, queries, labels[: len(queries)], references, **options
        )

    def other(name):
        images, own = arrays(f"{name}:test")
        return compare(rotation, moved(images, pairs.ROTATION).targets, own, f"{name}:train")

    def letters():
        images = mechkit.open_images("emnist:byclass")
        queries, own = arrays(images.select(range(1, len(images), 6)))
        references = images.select(range(0, len(images), 2))
        return compare(rotation, moved(queries, pairs.ROTATION).targets, own, references)

    def inverted():
        images, own = arrays("mnist:train")
        return digits(1 - rotated, references=mechkit.ArrayImages(1 - images, own))()

    def full_affine():
        model = store.model(
            "affine+shear", "affine+shear", ranges=FULL_AFFINE, settings=EMBEDDING_ALONE
        )
        return digits(sheared(upright[:2000]), model, classifier=classifier, ranges=FULL_AFFINE)()

    return {
        "MNIST, with the classifier": digits(classifier=classifier),
        "MNIST": digits(),
        "MNIST, 10 references": digits(per_class=10),
        "MNIST, 1 reference": digits(per_class=1),
        "MNIST, joint affine, with the classifier": digits(
            moved(upright, pairs.AFFINE).targets, affine, classifier=classifier
        ),
        "MNIST, upright, with the classifier": digits(upright, classifier=classifier),
        "MNIST, dark on light": inverted,
        "Fashion-MNIST": lambda: other("fashion-mnist"),
        "EMNIST letters": letters,
        "CIFAR-10": lambda: other("cifar10"),
        "MNIST, any angle with shear, with the classifier": full_affine,
    }


def without_references(store):
    """Which rotated test digits each use of a classifier gets right, and their angles."""
    upright, labels = arrays("mnist:test")
    test, classifier, truth = moved(upright, pairs.ROTATION), store.classifier(), labels.astype(int)
    queries, rotation = torch.from_numpy(test.targets)[:, None], mechkit.get_mechanism("rotation")

    def logits(model, angle=0.0):
        return torch.cat(
            [model(rotation(part, torch.tensor([[angle]]))) for part in queries.split(250)]
        )

    images, own = arrays(mechkit.open_images("mnist:train").select(range(50_000)))
    augmented = moved(np.tile(images, (4, 1, 1)), pairs.ROTATION).targets
    retrained = train_classifier(mechkit.ArrayImages(augmented, np.tile(own, 4)), device="cpu")
    views = torch.stack([logits(classifier, float(angle)) for angle in range(-90, 91, 10)])
    scores = {
        "Classifier alone": views[9],
        "Mean probability over 19 views": views.softmax(2).mean(0),
        "Highest logit over 19 views": views.amax(0),
        "mechkit.Robust": logits(mechkit.Robust(classifier)),
        "Retrained on rotated digits": logits(retrained.requires_grad_(False)),
    }
    right = {name: (found.argmax(1).numpy() == truth).tolist() for name, found in scores.items()}
    for name, options in (("mechkit", {"classifier": classifier}), ("mechkit, no classifier", {})):
        found = mechkit.classify(queries, "mnist:train", "rotation", **options)
        right[name] = [r.label == label for r, label in zip(found, labels.tolist(), strict=True)]
    return right, test.params[:, 0].tolist()


def run(store):
    rows = []
    for name, task in tasks(store).items():
        mean, low, high, *others = store.result(name, task)
        rows.append(
            [name, f"**{mean:.2f}** ({low:.2f} to {high:.2f})", *(f"{v:.2f}" for v in others)]
        )
    store.table("recognition", ["Task", "mechkit", "Untrained", "Pixels"], rows)

    right, angles = store.result("classifiers", lambda: without_references(store))
    upright, labels = arrays("mnist:test")
    rows = [[name, f"{100 * np.mean(values):.2f}"] for name, values in right.items()]
    for name, images in (
        ("upright", upright),
        ("joint affine", moved(upright, pairs.AFFINE).targets),
    ):
        rows.append(
            [
                f"Classifier alone, {name}",
                f"{accuracy_alone(store.classifier(), images, labels):.2f}",
            ]
        )
    store.table("classifiers", ["Method", "Accuracy (%)"], rows)

    figure = Figure((7.5, 3.6), layout="constrained")
    axis, bins = figure.subplots(), np.digitize(angles, np.arange(-75, 90, 15))
    for name in ("mechkit", "Highest logit over 19 views", "Classifier alone"):
        shares = 100 * np.bincount(bins, right[name]) / np.bincount(bins)
        axis.plot(np.arange(-82.5, 90, 15), shares, "o-", label=name)
    axis.set(
        xlabel="angle (degrees)",
        ylabel="accuracy on MNIST (%)",
        ylim=(0, 102),
        xticks=range(-90, 91, 30),
    )
    axis.legend(loc="lower center")
    store.figure("accuracy-by-angle", figure)
