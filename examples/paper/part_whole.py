"""Recognise a whole from parts that agree on its pose (Transforming Autoencoders, section 1).

Capsules learn on parts thrown down at random, and never see the whole, a face. Each capsule k
then gets a part-to-whole matrix W, so that its pose A predicts the face's pose as A·W.
"""

import itertools

import torch
from matplotlib.figure import Figure

import mechkit

RANGES = {"angle": (-25, 25), "scale": (0.9, 1.1), "dx": (-2, 2), "dy": (-2, 2)}
# Where the two eyes, the nose and the mouth lie, in pixels from the centre; and their half-sizes.
FACE = torch.tensor([[-4.5, -5], [4.5, -5], [0, 0], [0, 6]])
SHAPES = torch.tensor([[1.8, 1.8], [1.8, 1.8], [1, 2.8], [4.2, 1.1]])


def paint(places):
    """Images (B, 1, 28, 28) of the parts at places (B, 4, 2)."""
    axis = torch.arange(28, device=places.device) - 13.5
    x, y = ((axis - places[..., None]) / SHAPES.to(places)[..., None]).square().unbind(2)
    return (2.5 - 2 * (x[:, :, None] + y[..., None])).clamp(0, 1).amax(1, keepdim=True)


def strewn(count, size, generator):
    return paint(14 * torch.rand(count, 4, 2, generator=generator, device=generator.device) - 7)


def arrangements(model, count, generator, scrambled):
    """Faces, no two alike, in random poses. Scrambled, the same parts change places."""
    orders = [o for o in itertools.permutations(range(4)) if (o[2:] != (2, 3)) == scrambled]
    chosen = torch.tensor(orders)[torch.randint(len(orders), (count,), generator=generator)]
    places = FACE[chosen] + 0.3 * torch.randn(count, 4, 2, generator=generator)
    params = model.mechanism.sample(count, generator).to(model.device)
    return model.mechanism(paint(places.to(model.device)), params), params


class Whole:
    """A higher-level capsule, fitted to examples of its whole in known poses."""

    def __init__(self, network, images, params):
        self._network = network
        poses, truth = network.recognise(images).pose, network.action.matrix(params)
        ridge = 1e-3 * torch.eye(3, device=poses.device)
        normal = (poses.mT @ poses).mean(0) + ridge
        self._part_to_whole = torch.linalg.solve(normal, (poses.mT @ truth[:, None]).mean(0))
        # A part counts for as much as its predictions were precise.
        precision = 1 / (poses @ self._part_to_whole - truth[:, None]).square().mean(0)[:, :2]
        self._weight = precision / precision.sum(0)
        self._precision = precision
        self.limit = float(self(images)[1].quantile(0.99))

    def __call__(self, images):
        """The whole's pose (B, 2, 3), and how far its parts' predictions disagree (B,)."""
        predictions = (self._network.recognise(images).pose @ self._part_to_whole)[:, :, :2]
        pose = (self._weight * predictions).sum(1)
        return pose, (self._precision * (predictions - pose[:, None]).square()).mean((1, 2, 3))


@torch.no_grad()
def run(store, schedule):
    parts = mechkit.ProceduralImages("parts", strewn)
    model = store.model(
        "capsule-parts", "affine", parts, learner="capsule", ranges=RANGES, steps=6000
    )
    generator = torch.Generator().manual_seed(0)
    whole = Whole(model.network, *arrangements(model, 1000, generator, scrambled=False))
    (faces, params), (jumbles, _) = (arrangements(model, 1000, generator, s) for s in (False, True))
    (pose, face_scores), (_, jumble_scores) = whole(faces), whole(jumbles)
    angle = torch.atan2(pose[:, 0, 1] - pose[:, 1, 0], pose[:, 0, 0] + pose[:, 1, 1]).rad2deg()
    rows = [
        ("Faces in new poses accepted (%)", 100 * (face_scores <= whole.limit).float().mean()),
        ("Scrambled faces accepted (%)", 100 * (jumble_scores <= whole.limit).float().mean()),
        ("Median error of the face's angle (degrees)", (angle - params[:, 0]).abs().median()),
    ]
    store.table("part-whole", ["", "Value"], [(name, f"{value:.1f}") for name, value in rows])

    figure = Figure((11, 3), layout="constrained")
    for axes, images, scores in zip(
        figure.subplots(2, 9), (faces, jumbles), (face_scores, jumble_scores), strict=True
    ):
        for axis, image, score in zip(axes, images.cpu(), scores.tolist(), strict=False):
            axis.imshow(image[0], cmap="gray")
            axis.set_title(f"{'face' if score <= whole.limit else 'no face'}: {score:.1f}", size=10)
            axis.set_axis_off()
    store.figure("capsules-part-whole", figure)
