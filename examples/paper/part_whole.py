"""Recognise a whole from parts that agree on its pose (Transforming Autoencoders, section 1).

Capsules learn on parts thrown down at random, and never see the whole, a face. Each capsule
then gets a part-to-whole shift, so that its own position predicts the face's.
"""

import itertools

import torch
from matplotlib.figure import Figure

import mechkit

RANGES = {"dx": (-4, 4), "dy": (-4, 4)}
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
    places = FACE[chosen] + 0.25 * torch.randn(count, 4, 2, generator=generator)
    params = model.mechanism.sample(count, generator).to(model.device)
    return model.mechanism(paint(places.to(model.device)), params), params


class Whole:
    """A higher-level capsule, fitted to examples of its whole in known places."""

    def __init__(self, network, images, places):
        self._network = network
        offsets = places[:, None] - self._poses(images)
        self._part_to_whole = offsets.mean(0)
        # Capsules that see the same part err together, so their errors are weighed jointly.
        self._precision = (
            offsets.flatten(1).T.cov() + 1e-4 * torch.eye(offsets[0].numel()).to(offsets)
        ).inverse()
        self.limit = float(self(images)[1].quantile(0.99))

    def _poses(self, images):
        return self._network.recognise(images).pose[:, :, :2, 0]

    def __call__(self, images):
        """The whole's place (B, 2), and how far its parts' predictions disagree (B,)."""
        predictions = self._poses(images) + self._part_to_whole
        place = predictions.median(1).values
        gaps = (predictions - place[:, None]).flatten(1)
        return place, (gaps @ self._precision * gaps).mean(1)


@torch.no_grad()
def run(store, schedule):
    parts = mechkit.ProceduralImages("parts", strewn)
    model = store.model(
        "capsule-parts",
        "translation",
        parts,
        learner="capsule",
        ranges=RANGES,
        steps=5000,
        settings={"agreement": 0.005},
    )
    generator = torch.Generator().manual_seed(0)
    whole = Whole(model.network, *arrangements(model, 1000, generator, scrambled=False))
    (faces, params), (jumbles, _) = (arrangements(model, 1000, generator, s) for s in (False, True))
    (pose, face_scores), (_, jumble_scores) = whole(faces), whole(jumbles)
    rows = [
        ("Faces in new poses accepted (%)", 100 * (face_scores <= whole.limit).float().mean()),
        ("Scrambled faces accepted (%)", 100 * (jumble_scores <= whole.limit).float().mean()),
        ("Median error of the face's place (px)", (pose - params).norm(dim=1).median()),
    ]
    store.table("part-whole", ["", "Value"], [(name, f"{value:.2f}") for name, value in rows])

    figure = Figure((11, 3), layout="constrained")
    for axes, images, scores in zip(
        figure.subplots(2, 9), (faces, jumbles), (face_scores, jumble_scores), strict=True
    ):
        for axis, image, score in zip(axes, images.cpu(), scores.tolist(), strict=False):
            axis.imshow(image[0], cmap="gray")
            axis.set_title(f"{'face' if score <= whole.limit else 'no face'}: {score:.1f}", size=10)
            axis.set_axis_off()
    store.figure("capsules-part-whole", figure)
