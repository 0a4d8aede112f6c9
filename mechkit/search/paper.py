"""Tell ink from the plain background, light or dark, that it lies on."""

import attrs
import torch
from torch import Tensor

from mechkit.imaging import TINY, Shape, mean_side, pixel_centres, resize, scaled_shape, shape_of

_THUMBNAIL = 40


def _basis(shape: Shape, device: torch.device) -> Tensor:
    """The terms (6, N) of a quadratic surface."""
    x, y, one = pixel_centres(shape, (2, 2), device)
    return torch.stack([one, x, y, x * x, x * y, y * y])


@attrs.frozen
class Paper:
    """A smooth background for each image, and how well it explains the image's border."""

    coefficients: Tensor
    """(B, C, 6)"""
    polarity: Tensor
    """(B,): 1 where the ink is lighter than the paper, and -1 where it is darker."""
    bare_border: Tensor
    """(B,): the share of the border that is free of ink."""

    @classmethod
    def fit(cls, images: Tensor) -> "Paper":
        shape = shape_of(images)
        small = resize(images, scaled_shape(shape, min(1, _THUMBNAIL / mean_side(shape))))
        is_border = torch.ones(shape_of(small), dtype=torch.bool, device=images.device)
        is_border[1:-1, 1:-1] = False
        is_border, pixels = is_border.flatten(), small.flatten(2)
        basis = _basis(shape_of(small), images.device)
        products = (basis[:, None] * basis).flatten(0, 1).T
        prior = torch.diag(basis.new_tensor([1e-4, 0.01, 0.01, 0.1, 0.1, 0.1]))

        # Start flat, trust the border, then also every pixel that agrees with the fit so far.
        level = pixels[..., is_border].median(-1, keepdim=True).values
        pixels = pixels - level
        residual = pixels
        for trusted in (is_border, is_border, True, True):
            gap = residual.abs().amax(1)
            grain = gap[:, is_border].median(-1, keepdim=True).values
            weight = ((gap <= 4 * grain + 1e-3) & trusted).to(pixels.dtype)
            normal = (weight @ products).view(-1, 6, 6) + prior
            coefficients = torch.linalg.solve_ex(normal, basis @ (pixels * weight[:, None]).mT)[
                0
            ].mT
            residual = pixels - coefficients @ basis

        coefficients[..., :1] += level
        gap = residual.abs().amax(1)
        bare = gap[:, is_border] <= 0.25 * gap.amax(1, keepdim=True)
        # Grain does not count as ink, but a border as rough as the middle is not paper.
        bare &= (
            gap[:, is_border].mean(1, keepdim=True)
            <= 0.6 * gap.square().mean(1, keepdim=True).sqrt()
        )
        polarity = torch.where(residual.mean(1).pow(3).sum(1) < 0, -1.0, 1.0)
        return cls(coefficients, polarity, bare.float().mean(1))

    def surface(self, shape: Shape) -> Tensor:
        """The background (B, C, H, W)."""
        return (self.coefficients @ _basis(shape, self.coefficients.device)).unflatten(2, shape)

    def ink(self, images: Tensor) -> Tensor:
        """The images as light on zero, with the shading of a lit sheet divided out. Signed."""
        surface = self.surface(shape_of(images))
        polarity = self.polarity.view(-1, 1, 1, 1)
        shade = surface.mean(1, keepdim=True)
        shade = (shade / shade.mean((2, 3), keepdim=True).clamp(min=TINY)).clamp(0.25, 4)
        return (images - surface) * torch.where(polarity < 0, -1 / shade, 1.0)
