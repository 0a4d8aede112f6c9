"""Why what is learned on Bernoulli noise carries over to digits only in part."""

import numpy as np
import torch
from matplotlib.figure import Figure

import mechkit
from examples.paper import learning
from mechkit_plugins.cnn.pairs import normalise

SHORTER_RUNS = (250, 1000)


def from_grain(model):
    """The median error for a source and a target that are different noise, so cannot correspond."""
    mechanism, noise = model.mechanism, mechkit.open_images("bernoulli")
    generator = torch.Generator(model.device).manual_seed(1)
    first, truth = (mechanism.sample(learning.PAIRS, generator) for _ in range(2))
    source, other = (mechanism(noise.sample(len(first), 64, generator), first) for _ in range(2))
    crops = (images[..., 18:-18, 18:-18] for images in (source, mechanism(other, truth)))
    found = model.roles.estimator(*crops).params[:, 0]
    both = (normalise(model.task.space, params).tolist() for params in (truth, found))
    return np.median(learning.percentage_errors(*both))


def quartiles(model):
    sets = learning.data("noise")[:2]
    return [
        np.quantile(learning.percentage_errors(*learning.estimates(model, s)), 0.75) for s in sets
    ]


def run(store, schedule):
    """Learning curves, in which each point is a whole run of its own length."""
    figure, rows = Figure((12, 3.6), layout="constrained"), []
    for axis, name in zip(figure.subplots(1, 3, sharey=True), learning.SINGLE, strict=True):
        models = [
            learning.trained(store, schedule, f"{name}-{n}", name, "bernoulli", 28, "cnn-pair", n)
            for n in SHORTER_RUNS
        ]
        models.append(learning.experiment_model(store, schedule, "noise", name, "cnn-pair"))
        steps = [*SHORTER_RUNS, len(store.losses(f"noise-{name}-cnn-pair", "estimator"))]
        curve = list(map(quartiles, models))
        axis.loglog(steps, curve, "o-", label=["noise", "MNIST"])
        axis.axhline(20, color="grey", linestyle="--")
        axis.set(title=name, xlabel="steps", ylabel="third quartile of the error (%)")
        axis.yaxis.set_major_formatter("{x:g}")
        axis.set_yticks([2, 5, 10, 20, 50, 100])
        axis.legend()
        grain = (f"{from_grain(model):.1f}" for model in (models[-1], learning.blank(name)))
        rows.append([name, *(f"{a:.1f} / {b:.1f}" for a, b in curve), *grain])
    store.figure("interpretnet-transfer", figure)
    store.table("transfer", ["", *map(str, steps), "Unrelated noise", "Untrained"], rows)
