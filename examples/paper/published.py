"""What both reproductions share: recognition on raw pixels, and the untrained control.

`mechkit.classify` extracts ink and centres it, which undoes a shift with nothing learned. The
papers do neither, so these functions use a model's roles and the pairwise verifier directly.
"""

import attrs
import numpy as np
import torch

import mechkit
from examples.benchmarks.pairs import warped_pairs
from examples.store import arrays
from mechkit_plugins.pairwise import Pairwise


def untrained(model):
    """The model as it was before its first step."""
    return mechkit.Model.untrained(model.task, model.learner, model.device)


def digits(name, ranges=None, count=1000):
    """Evenly spread digits (N, 1, 28, 28), moved by OpenCV if there are `ranges`; and labels."""
    images, labels = arrays(name, count)
    if ranges:
        images = warped_pairs(images, ranges, np.random.default_rng(0)).targets
    return torch.as_tensor(images)[:, None], torch.as_tensor(labels.astype(int))


def references(per_class):
    """Random digits of the first 50,000 for training. A larger draw holds every smaller one."""
    images = mechkit.open_images("mnist:train")
    order = np.random.default_rng(0).permutation(50_000)
    labels = np.array(images.labels)[order]
    rows = np.concatenate([order[labels == label][:per_class] for label in images.classes])
    return images.select(rows.tolist())


@torch.no_grad()
def class_scores(model, queries, per_class, wanted=None, **tools):
    """The best match (N, 10) in each class for the `wanted` queries. `tools` replace roles."""
    images = references(per_class).stack(28).to(model.device)
    classes = torch.arange(10, device=model.device).repeat_interleave(per_class)
    gallery = Pairwise().prepare(
        mechkit.References(images, classes, 10), attrs.evolve(model.tools(), **tools)
    )
    wanted = torch.ones(len(queries), dtype=torch.bool) if wanted is None else wanted
    hypotheses = wanted[:, None].expand(-1, 10).to(model.device)
    return gallery.verify(queries.to(model.device), hypotheses).score.cpu()


def percent(right):
    return 100 * float(torch.as_tensor(right).float().mean())
