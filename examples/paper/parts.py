"""A transforming autoencoder with a kind of capsule for each part of a face.

It sees parts thrown down at random, never a face. It is told how each part moved between two
images, never where it is.
"""

import functools

import torch
from torch import nn
from torch.nn import functional

import mechkit
from examples.paper import faces

KINDS = len(faces.PLACES)
_BATCH, _STRIDE, _TEMPLATE = 32, 4, 17


class PartCapsules(nn.Module):
    """Each kind is repeated over a grid, so that one capsule covers only a few positions."""

    def __init__(self):
        super().__init__()
        layers, before = [], 1
        for after, kernel, stride in ((32, 6, 2), (64, 4, 2), (64, 3, 1), (64, 1, 1)):
            convolution = nn.Conv2d(before, after, kernel, stride, (kernel - 1) // 2, bias=False)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
            before = after
        self.recognition = nn.Sequential(*layers)
        self.outputs = nn.Linear(before, 5 * KINDS)
        # Headings that are the same in every image are a trap for training. This rules them out.
        self.standardise = nn.BatchNorm1d(2 * KINDS, affine=False)
        self.templates = nn.Parameter(torch.zeros(KINDS, _TEMPLATE, _TEMPLATE))
        cells = faces.SIDE // _STRIDE
        centres = (2 * torch.arange(cells) + 1) / cells - 1
        self.register_buffer("centres", torch.cartesian_prod(centres, centres).flip(1)[:, None])

    def recognise(self, images):
        """Poses (B, KINDS, 3, 3): for each kind, its capsules' poses weighted by presence."""
        with mechkit.mixed_precision(images.device):
            units = self.recognition(images)
        outputs = self.outputs(units.float().flatten(2).mT).unflatten(2, (KINDS, 5))
        presence, heading, offset = outputs.split([1, 2, 2], 3)
        presence = presence.softmax(1)
        heading = self.standardise((presence * heading).sum(1).flatten(1)).view(-1, KINDS, 2)
        places = (presence * (self.centres + 0.2 * offset)).sum(1)
        return faces.similarity(*(0.7 * faces.PART_SIZE * heading).unbind(2), places)

    def generate(self, poses):
        return faces.place(self.templates, poses).sum(1, keepdim=True)

    def loss(self, generator):
        """Any two images are a pair. All pairs must agree, and one for each image is drawn."""
        truth = faces.strewn(_BATCH, generator)
        images, moves = faces.paint(truth), truth @ truth.inverse()[:, None]
        poses = self.recognise(images)
        moved = moves @ poses[:, None]  # (source, target, kind, 3, 3)
        drawn = self.generate(moved.diagonal(1).movedim(-1, 0))
        turn, shift = ((moved - poses)[..., :2, ::2].norm(dim=-2) / faces.PART_SIZE).unbind(-1)
        # Unless it is squared, the turn is least when a few huge headings hold all the variance.
        return functional.mse_loss(drawn, images[1:]) + (turn.square() + shift).mean()


def part_capsules(steps, device="auto", seed=0):
    """The network after this many steps, which may be none."""
    device = mechkit.pick_device(device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = PartCapsules().to(device, memory_format=torch.channels_last)
    adam = functools.partial(torch.optim.Adam, lr=1e-2, betas=(0.9, 0.99), fused=True)
    mechkit.run_stages([mechkit.Stage("parts", network, network.loss, steps, adam)], device, seed)
    return network
