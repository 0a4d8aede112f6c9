"""InterpretNet, section 4.1: does what is learned on one kind of image carry over to another?"""

import functools

import numpy as np
import torch
from matplotlib.figure import Figure

import mechkit
from mechkit_plugins.cnn.learner import CnnPair, CnnSingle, Siamese
from mechkit_plugins.cnn.pairs import PaperPairs, normalise

SINGLE = ("rotation", "scale", "translation")
LEARNERS = {learner.name: learner for learner in (CnnPair, Siamese, CnnSingle)}
WHITE_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)
EXPERIMENTS = {"noise": "noise to MNIST", "mnist": "MNIST to EMNIST", "cifar": "CIFAR-10 halves"}
# Fewer steps than the schedule's own: colour costs four times as much, and there are five ratios.
COLOUR_STEPS = {"short": 600, "long": 2500}
RATIO_STEPS = {"short": 1000, "long": 3000}
PAIRS = 2000


def cifar_half(split, labels):
    images = mechkit.open_images(f"cifar10:{split}")
    return images.select([i for i, label in enumerate(images.labels) if label in labels])


@functools.cache
def data(experiment):
    """Training images, test images and their size."""
    if experiment == "cifar":
        return cifar_half("train", "01234"), cifar_half("test", "56789"), 32
    names = ("bernoulli", "mnist:test") if experiment == "noise" else ("mnist:train", "emnist:test")
    return *map(mechkit.open_images, names), 28


def trained(store, schedule, name, mechanism, images, size, learner, steps, identifier=False):
    settings = {"schedule": schedule, "identifier": identifier, "colour": size == 32}
    return store.model(
        name, mechanism, images, learner=learner, settings=settings, size=size, steps=steps
    )


def blank(mechanism, learner="cnn-pair", size=28):
    task = mechkit.Task(mechkit.get_mechanism(mechanism), size, 3 if size == 32 else 1)
    return mechkit.Model.untrained(task, LEARNERS[learner](colour=size == 32), "auto")


def estimates(model, images):
    """True and estimated parameters, each range mapped onto [-1, 1]."""
    draw = PaperPairs(model.task, images.thinned(10_000))
    source, target, truth = draw(PAIRS, torch.Generator(model.device).manual_seed(1))
    found = model.roles.estimator(source, target).params[:, 0]
    return [normalise(model.task.space, params).tolist() for params in (truth, found)]


def percentage_errors(truth, found):
    return 100 * np.abs(np.subtract(found, truth)).ravel() / np.abs(truth).ravel()


def experiment_model(store, schedule, experiment, mechanism, learner):
    images, _, size = data(experiment)
    name = f"{experiment}-{mechanism}-{learner}"
    steps = COLOUR_STEPS.get(schedule) if experiment == "cifar" else None
    recognises = (experiment, mechanism) == ("noise", "rotation")
    return trained(store, schedule, name, mechanism, images, size, learner, steps, recognises)


def measure(store, schedule, experiment, mechanism, learner="cnn-pair"):
    """Estimates on the training and on the test images."""

    def compute():
        model = experiment_model(store, schedule, experiment, mechanism, learner)
        return [estimates(model, images) for images in data(experiment)[:2]]

    return store.result(f"{experiment}-{mechanism}-{learner}", compute)


def untrained_errors(experiment, mechanism, learner="cnn-pair"):
    """Percentage errors on the training and on the test images, before any training."""
    *sets, size = data(experiment)
    model = blank(mechanism, learner, size)
    return [percentage_errors(*estimates(model, images)) for images in sets]


def experiments(store, schedule):
    """Figs. 5, A.10 and A.11."""
    mechanisms = (*SINGLE, "affine")
    figure, rows = Figure((12, 8.5), layout="constrained"), []
    for axes, (experiment, title) in zip(figure.subplots(3, 4), EXPERIMENTS.items(), strict=True):
        rows.append([title])
        for axis, mechanism in zip(axes, mechanisms, strict=True):
            both = measure(store, schedule, experiment, mechanism)
            train, test = (np.quantile(percentage_errors(*pair), [0.5, 0.75]) for pair in both)
            control = np.quantile(untrained_errors(experiment, mechanism)[1], 0.75)
            rows[-1].append(f"{train[0]:.1f} / {test[0]:.1f} / **{test[1]:.1f}** / {control:.0f}")
            names = mechkit.get_mechanism(mechanism).space.names
            for name, truth, found in zip(names, *np.transpose(both[1], (0, 2, 1)), strict=True):
                axis.scatter(truth[:500], found[:500], s=2, label=name)
            axis.set(
                title=f"{title}: {mechanism}", xlabel="truth", ylabel="estimate", ylim=(-1.1, 1.1)
            )
            axis.legend(markerscale=4, loc="upper left")
    store.figure("interpretnet-fig5-estimates", figure)
    store.table(
        "errors: training median, test median, third quartile, untrained", ["", *mechanisms], rows
    )


def architectures(store, schedule):
    """Figs. 6 and A.13."""
    boxes, curves = (Figure((12, 3.6), layout="constrained") for _ in range(2))
    medians = {learner: [] for learner in LEARNERS}
    for box, curve, mechanism in zip(
        boxes.subplots(1, 3), curves.subplots(1, 3), SINGLE, strict=True
    ):
        errors = []
        for learner in LEARNERS:
            both = measure(store, schedule, "mnist", mechanism, learner)
            errors += [percentage_errors(*pair) for pair in both]
            medians[learner].append([np.median(e) for e in errors[-2:]])
            losses = store.losses(f"mnist-{mechanism}-{learner}", "estimator")
            curve.semilogy(np.convolve(losses, np.ones(25) / 25, "valid"), label=learner)
        names = [f"{learner}\n{split}" for learner in LEARNERS for split in ("train", "test")]
        box.boxplot(errors, tick_labels=names, showfliers=False)
        box.set(title=mechanism, ylabel="error (%)")
        box.tick_params(axis="x", labelsize=7)
        curve.set(title=mechanism, xlabel="step", ylabel="training loss")
        curve.legend()
    store.figure("interpretnet-fig6-architectures", boxes)
    store.figure("interpretnet-figA13-learning-curves", curves)
    means = {learner: np.mean(values, 0) for learner, values in medians.items()}
    rows = [
        [name, f"{a:.1f}", f"{b:.1f}", f"{b - a:.1f}", untrained_medians(name)]
        for name, (a, b) in means.items()
    ]
    store.table("architectures", ["Learner", "Training", "Test", "Shift", "Untrained"], rows)


def untrained_medians(learner):
    errors = [untrained_errors("mnist", mechanism, learner) for mechanism in SINGLE]
    return "{:.0f}, {:.0f}".format(*np.mean([np.median(both, 1) for both in errors], 0))


def both_polarities(model):
    """Median errors on MNIST, and on its inverse."""
    draw = PaperPairs(model.task, mechkit.open_images("mnist:test"))
    source, target, truth = draw(PAIRS, torch.Generator(model.device).manual_seed(1))
    both = (source, target), (1 - source, 1 - target)
    found = (model.roles.estimator(*pair).params[:, 0].cpu() for pair in both)
    return [float(np.median(percentage_errors(truth.cpu().numpy(), f.numpy()))) for f in found]


def noise_ratios(store, schedule):
    """Fig. A.12."""

    def compute(white):
        name, images, steps = f"white-{white}", f"bernoulli:{white}", RATIO_STEPS.get(schedule)
        return both_polarities(
            trained(store, schedule, name, "rotation", images, 28, "cnn-pair", steps)
        )

    errors = [store.result(f"white-{w}", functools.partial(compute, w)) for w in WHITE_SHARES]
    names = [f"{10 - 10 * white:.0f}:{10 * white:.0f}" for white in WHITE_SHARES]
    figure = Figure((5.5, 3.6), layout="constrained")
    axis = figure.subplots()
    axis.plot(names, errors, "o-", label=["MNIST", "inverted MNIST"])
    axis.set(xlabel="black to white in the noise", ylabel="median error (%)")
    axis.legend()
    store.figure("interpretnet-figA12-noise-ratio", figure)
    rows = [[name, *(f"{e:.1f}" for e in pair)] for name, pair in zip(names, errors, strict=True)]
    rows.append(["untrained", *(f"{e:.1f}" for e in both_polarities(blank("rotation")))])
    store.table("noise ratio", ["Black to white", "MNIST", "Inverted"], rows)


def generation(store, schedule):
    """Fig. 7: descend on the target image until the estimator reports the wanted shift."""
    model = experiment_model(store, schedule, "mnist", "translation", "cnn-pair")
    wanted = torch.cartesian_prod(*2 * [torch.linspace(-0.8, 0.8, 5)]).flip(1).to(model.device)
    source = torch.zeros(len(wanted), 1, 28, 28, device=model.device)
    source[..., 12:16, 12:16] = 1
    target = source.clone().requires_grad_()
    for _ in range(200):
        loss = (model.network.estimator(source, target) - wanted).square().sum()
        target.data = (target - 0.5 * torch.autograd.grad(loss, target)[0]).clamp(0, 1)
    figure = Figure((6, 6.3), layout="constrained")
    figure.suptitle(
        "Descended targets. Blue: the source's square. Red: where it should go.", size=10
    )
    for axis, image, shift in zip(
        figure.subplots(5, 5).flat, target.detach().cpu(), wanted.cpu(), strict=True
    ):
        axis.imshow(image[0], cmap="gray", vmin=0, vmax=1)
        axis.scatter(
            [13.5, 13.5 + 5 * shift[0]], [13.5, 13.5 + 5 * shift[1]], c=["tab:blue", "red"], s=10
        )
        axis.set_axis_off()
    store.figure("interpretnet-fig7-descent", figure)


def run(store, schedule):
    architectures(store, schedule)
    generation(store, schedule)
    noise_ratios(store, schedule)
    experiments(store, schedule)
