"""A mechanism with no inverse: Gaussian blur."""

import torch
from torch import Tensor

from mechkit import Mechanism, Parameter, hookimpl


class Blur(Mechanism):
    name = "blur"
    parameters = (Parameter("sigma", 0, 2.5, unit="pixels"),)
    in_place = True

    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        # By its spectrum: unlike a sampled kernel, that is smooth in sigma all the way to 0.
        variance = params[:, :, None, None] ** 2
        for axis in (-1, -2):
            length = images.shape[axis]
            mirrored = torch.cat([images, images.flip(axis)], axis).transpose(axis, -1)
            frequency = torch.linspace(0, torch.pi, length + 1).to(images)
            spectrum = torch.fft.rfft(mirrored) * torch.exp(-variance * frequency**2 / 2)
            images = torch.fft.irfft(spectrum)[..., :length].transpose(axis, -1)
        return images.clamp(0, 1)


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Blur()]
