"""Recognise a whole from parts that agree on its pose (Transforming Autoencoders, section 1)."""

import torch
from matplotlib.figure import Figure

from examples.paper import faces
from examples.paper.parts import part_capsules

STEPS = 5000
FAULTS = (None, "scrambled", "turned")


class Whole:
    """A higher-level capsule, fitted to examples of its whole in known poses."""

    def __init__(self, network, images, poses):
        self._network = network
        parts = network.recognise(images)
        self._part_to_whole = (parts.inverse() @ poses[:, None]).median(0).values
        self.limit = float(self(images)[1].quantile(0.99))

    def __call__(self, images):
        """The mean (B, 3, 3) of the parts' predictions, and the worst miss of it in its sizes."""
        predictions = self._network.recognise(images) @ self._part_to_whole
        pose = predictions.mean(1)
        # A part's heading matters as far as it moves the part's own outline.
        turn, _, shift = (predictions - pose[:, None]).norm(dim=2).unbind(2)
        return pose, shift.hypot(faces.PART_SIZE * turn).amax(1) / pose[..., 0].norm(dim=1)


@torch.no_grad()
def measure(network, count=1000, seed=0):
    """The figures; and for each fault, the images and whether each was accepted."""
    generator = torch.Generator(network.templates.device).manual_seed(seed)
    whole = Whole(network, *faces.faces(count, generator))
    drawn = [faces.faces(count, generator, fault) for fault in FAULTS]
    poses, misses = zip(*(whole(images) for images, _ in drawn), strict=True)
    accepted = [miss <= whole.limit for miss in misses]
    found, truth = poses[0], drawn[0][1]
    ratio = torch.complex(*found[:, :2, 0].T) / torch.complex(*truth[:, :2, 0].T)
    figures = {
        "Faces accepted (%)": 100 * accepted[0].float().mean(),
        "Scrambled faces accepted (%)": 100 * accepted[1].float().mean(),
        "Faces with one part turned accepted (%)": 100 * accepted[2].float().mean(),
        "Median error of the angle (°)": ratio.angle().rad2deg().abs().median(),
        "Median error of the size (%)": 100 * (ratio.abs() - 1).abs().median(),
        "Median error of the place (px)": (
            faces.SIDE / 2 * (found - truth)[..., 2].norm(dim=1).median()
        ),
    }
    examples = [(images, verdicts) for (images, _), verdicts in zip(drawn, accepted, strict=True)]
    return {name: float(value) for name, value in figures.items()}, examples


def show(store, network, examples):
    figure = Figure((11, 5.2), layout="constrained")
    first, *rows = figure.subplots(1 + len(FAULTS), 9)
    scenes = faces.paint(faces.strewn(5, torch.Generator().manual_seed(0)))[:, 0]
    titles = 5 * ["training image"] + 4 * ["learned template"]
    panels = [*zip(first, [*scenes, *network.templates.detach()], titles, strict=True)]
    for axes, (images, accepted) in zip(rows, examples, strict=True):
        titles = ["face" if verdict else "no face" for verdict in accepted.tolist()]
        panels += zip(axes, images[:, 0], titles, strict=False)
    for axis, image, title in panels:
        axis.imshow(image.cpu(), cmap="gray", vmin=0, vmax=1)
        axis.set_title(title, size=9)
        axis.set_axis_off()
    store.figure("capsules-part-whole", figure)


def run(store, schedule):
    def compute():
        network = part_capsules(STEPS)
        figures, examples = measure(network)
        show(store, network, examples)
        return figures, measure(part_capsules(0))[0]

    trained, untrained = store.result("part-whole", compute)
    rows = [(name, f"{trained[name]:.1f}", f"{untrained[name]:.1f}") for name in trained]
    store.table("part-whole", ["", "Trained", "Untrained"], rows)
