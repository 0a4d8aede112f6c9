"""Transforming autoencoders: the table of errors, and Figs. 2 to 6."""

import torch
from matplotlib.figure import Figure

import mechkit
from examples.paper.published import untrained
from mechkit import MatrixMechanism, Parameter, affine_matrix
from mechkit_plugins.translation import Translation

PAIRS = 5000


class WholeShift(Translation):
    """The paper shifts by whole pixels."""

    name = "whole-shift"

    def sample(self, count, generator, side=28):
        reach = int(self.parameters[0].high)
        return torch.randint(
            -reach, reach + 1, (count, 2), generator=generator, device=generator.device
        ).float()


class Perturbation(MatrixMechanism):
    """The full affine map: matrix entries off the identity by a deviation of 0.1, and a shift."""

    name = "perturbation"
    parameters = (
        *(Parameter(name, -0.3, 0.3) for name in ("xx", "xy", "yx", "yy")),
        *(Parameter(name, -3, 3, unit="pixels") for name in ("dx", "dy")),
    )

    def sample(self, count, generator, side=28):
        params = super().sample(count, generator, side)
        params[:, :4].normal_(0, 0.1, generator=generator)
        return params

    def matrix(self, params):
        xx, xy, yx, yy, dx, dy = params.unbind(1)
        return affine_matrix(1 + xx, xy, yx, 1 + yy, dx, dy)


def capsules(store, name, mechanism, data="mnist:train", **options):
    return store.model(f"capsule-{name}", mechanism, data, learner="capsule", **options)


def shift_model(store, reach):
    return capsules(
        store, f"shift{reach}", "whole-shift", ranges=dict.fromkeys(("dx", "dy"), (-reach, reach))
    )


def held_out_pairs(model, count=PAIRS):
    """Pairs made as in training, of images that training never saw."""
    generator = torch.Generator(model.device).manual_seed(1)
    transformation = model.task.transformation
    is_mechanism = isinstance(transformation, mechkit.Mechanism)
    images = mechkit.open_images("mnist:test" if is_mechanism else "cars:test")
    source, target, params = model.task.pairs(images)(count, generator)
    if isinstance(transformation, Translation):
        first = transformation.sample(count, generator)
        source, params = transformation.apply(source, first), params - first
    return source, target, params


def errors(model):
    """Mean squared errors: of the model, of copying the input, of the model told nothing moved."""
    source, target, params = held_out_pairs(model, PAIRS if model.task.channels == 1 else 600)
    still = model.task.transformation.space.identity(model.device).expand_as(params)

    def generate(params):
        return torch.cat(list(map(model.roles.renderer, source.split(100), params.split(100))))

    return [
        float((made - target).square().mean())
        for made in (generate(params), source, generate(still))
    ]


def show_examples(store, name, model, count):
    source, target, params = held_out_pairs(model, count)
    rows = {"input": source, "output": model.roles.renderer(source, params), "target": target}
    figure = Figure((11, 3.4), layout="constrained")
    for axis, (title, images) in zip(figure.subplots(3), rows.items(), strict=True):
        axis.imshow(torch.cat(list(images.flatten(0, 1)), 1).cpu(), cmap="gray", vmin=0, vmax=1)
        axis.set(xticks=[], yticks=[], ylabel=title)
    store.figure(name, figure)


@torch.no_grad()
def show_poses(store, model):
    """Fig. 2, right, for the capsule that is present most often."""
    digits = mechkit.open_images("mnist:test").thinned(500).stack(28).to(model.device)
    before = model.network.recognise(digits)
    chosen = before.presence.mean(0).argmax()
    x = before.pose[:, chosen, 0, 0].cpu()
    figure = Figure((4.6, 4.4), layout="constrained")
    axis = figure.subplots()
    for shift in (-3, 3):
        after = model.network.recognise(model.mechanism(digits, digits.new_tensor([[shift, 0]])))
        axis.scatter(after.pose[:, chosen, 0, 0].cpu(), x, s=3, label=f"{shift:+} px")
        axis.axline(
            (float(x.mean()) + shift, float(x.mean())), slope=1, color="grey", linewidth=0.6
        )
    axis.set(xlabel="x of the shifted image", ylabel="x of the image", aspect="equal")
    axis.legend(markerscale=3)
    store.figure("capsules-fig2-poses", figure)


def show_fields(store, name, model):
    """Figs. 3 and 5: the outgoing weights of 20 generation units of the 7 most present capsules."""
    fields = model.network.fields
    chosen = model.network.recognise(held_out_pairs(model, 500)[0]).presence.mean(0).topk(7).indices
    weights = fields.outward.weight.detach().T.reshape(fields.capsules, -1, 28, 28)[chosen, :20]
    weights = weights / weights.abs().amax((2, 3), keepdim=True)
    sheet = (
        torch.nn.functional.pad(weights, (1, 1, 1, 1), value=1).transpose(1, 2).reshape(7 * 30, -1)
    )
    figure = Figure((11, 3.9), layout="constrained")
    axis = figure.subplots()
    axis.imshow(sheet.cpu(), cmap="gray")
    axis.set_axis_off()
    store.figure(name, figure)


def run(store, schedule):
    for mechanism in (WholeShift(), Perturbation()):
        mechkit.register(mechanism)
    full = schedule == "published"
    cars = {"data": "cars", "settings": {"batch": 64}}
    models = {
        "shift2": shift_model(store, 2),
        "shift4": shift_model(store, 4),
        "affine": capsules(
            store, "affine", "perturbation", steps=10_000, settings={"move_source": False}
        ),
        "brightness": capsules(store, "brightness", "brightness", steps=3000),
        "viewpoint": capsules(
            store,
            "viewpoint",
            "viewpoint",
            size=96 if full else 48,
            steps=20_000 if full else 2500,
            **cars,
        ),
        "lighting": capsules(
            store,
            "lighting",
            "lighting",
            size=96 if full else 32,
            steps=20_000 if full else 2000,
            **cars,
        ),
    }
    rows = []
    for name, model in models.items():
        found = store.result(f"capsule-{name}-errors", lambda model=model: errors(model))
        found.insert(1, errors(untrained(model))[0])
        rows.append([name, *(f"{error:.3g}" for error in found)])
    store.table("capsules", ["Model", "Error", "Untrained", "Copying", "Told nothing moved"], rows)

    show_examples(store, "capsules-fig2-shifts", models["shift2"], 10)
    show_poses(store, models["shift2"])
    show_fields(store, "capsules-fig3-fields", models["shift2"])
    show_examples(store, "capsules-fig4-affine", models["affine"], 10)
    show_fields(store, "capsules-fig5-fields", models["affine"])
    show_examples(store, "capsules-fig6-viewpoint", models["viewpoint"], 5)
    show_examples(store, "capsules-lighting", models["lighting"], 5)
