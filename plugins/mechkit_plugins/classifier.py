"""A reference classifier that only ever sees upright images, to measure the engine against."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from mechkit import ImageSet, Stage, mixed_precision, pick_device, run_stages


class UprightClassifier(nn.Sequential):
    """A small convolutional network for 28 px images."""

    def __init__(self, classes: int = 10, channels: int = 1) -> None:
        def block(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
            convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
            return [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]

        super().__init__(
            *block(channels, 32, 5, 2),
            *block(32, 32, 3, 1),
            *block(32, 64, 3, 2),
            *block(64, 64, 3, 1),
            *block(64, 128, 3, 2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(128 * 4 * 4, classes),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def train_classifier(
    data: ImageSet, steps: int = 3000, seed: int = 0, device: str = "auto", progress: bool = False
) -> UprightClassifier:
    """Train on labelled images as they are, with no augmentation. Outputs follow `data.classes`."""
    place = pick_device(device)
    images = data.stack(28).to(place)
    index = {label: position for position, label in enumerate(data.classes)}
    labels = torch.tensor([index[str(label)] for label in data.labels], device=place)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        classifier = UprightClassifier(len(index), images.shape[1]).to(place)

    def loss(generator: torch.Generator) -> Tensor:
        rows = torch.randint(len(images), (128,), generator=generator, device=place)
        with mixed_precision(place):
            return functional.cross_entropy(classifier(images[rows]), labels[rows])

    optimizer = functools.partial(torch.optim.AdamW, lr=5e-3, weight_decay=0.1, fused=True)
    run_stages([Stage("classifier", classifier, loss, steps, optimizer)], place, seed, progress)
    return classifier
