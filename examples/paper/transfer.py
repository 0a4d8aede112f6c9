"""How scale, learned on Bernoulli noise, carries over to digits as training goes on."""

import numpy as np
import torch

import mechkit
from examples.paper import learning
from mechkit_plugins.cnn.pairs import normalise

STEPS = (250, 750, 2250)


def from_grain(model):
    """Estimates where source and target are different noise, so that nothing corresponds."""
    mechanism, noise = model.mechanism, mechkit.open_images("bernoulli")
    generator = torch.Generator(model.device).manual_seed(1)
    first, truth = (mechanism.sample(learning.PAIRS, generator) for _ in range(2))
    source, other = (mechanism(noise.sample(len(first), 64, generator), first) for _ in range(2))
    crops = (images[..., 18:-18, 18:-18] for images in (source, mechanism(other, truth)))
    found = model.roles.estimator(*crops).params[:, 0]
    return [normalise(model.task.space, params).tolist() for params in (truth, found)]


def quartiles(model):
    """The third quartile of the error on noise, on unrelated noise and on MNIST."""
    noise, mnist = (learning.estimates(model, images) for images in learning.data("noise")[:2])
    errors = (learning.percentage_errors(*both) for both in (noise, from_grain(model), mnist))
    return [f"{np.quantile(own, 0.75):.1f}" for own in errors]


def run(store, schedule):
    """A learning curve, in which each point is a whole run of its own length."""
    models = {0: learning.blank("scale")} | {
        n: learning.trained(store, schedule, f"scale-{n}", "scale", "bernoulli", 28, "cnn-pair", n)
        for n in STEPS
    }
    rows = [[steps, *quartiles(model)] for steps, model in models.items()]
    store.table("transfer", ["Steps", "Noise", "Unrelated noise", "MNIST"], rows)
