"""Tell ink from the plain background, light or dark, that it lies on."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit.extend import TINY, Shape, constant, pixel_centres, reduced, rows_to_do, shape_of

_THUMBNAIL = 40


def _basis(shape: Shape, device: torch.device) -> Tensor:
    """The terms (6, N) of a quadratic surface."""
    x, y, one = pixel_centres(shape, (2, 2), device)
    return torch.stack([one, x, y, x * x, x * y, y * y])


def _border(shape: Shape, device: torch.device) -> Tensor:
    """Which of the N pixels are outermost."""
    is_border = torch.ones(shape, dtype=torch.bool, device=device)
    is_border[1:-1, 1:-1] = False
    return is_border.flatten()


def _rim(values: Tensor, shape: Shape) -> Tensor:
    """Those pixels, of values (..., N)."""
    image = values.unflatten(-1, shape)
    sides = image[..., 0, :], image[..., -1, :], image[..., 1:-1, 0], image[..., 1:-1, -1]
    return torch.cat(sides, -1)


def _fit_surface(pixels: Tensor, basis: Tensor, shape: Shape) -> Tensor:
    """Start flat, trust the border, then also every pixel that agrees with the fit so far."""
    products = (basis[:, None] * basis).flatten(0, 1).T
    prior = constant([1e-4, 0.01, 0.01, 0.1, 0.1, 0.1], basis.device).diag()
    is_border = _border(shape, basis.device)
    level = _rim(pixels, shape).median(-1, keepdim=True).values
    pixels = residual = pixels - level
    for trusted in (is_border, is_border, True, True):
        gap = residual.abs().amax(1)
        grain = _rim(gap, shape).median(-1, keepdim=True).values
        weight = ((gap <= 4 * grain + 1e-3) & trusted).to(pixels.dtype)
        normal = (weight @ products).view(-1, 6, 6) + prior
        moments = (pixels * weight[:, None]) @ basis.T
        coefficients: Tensor = torch.linalg.solve_ex(normal, moments.mT).result.mT
        residual = pixels - coefficients @ basis
    return coefficients + functional.pad(level, (0, 5))


@attrs.frozen
class Paper:
    """A smooth background for each image, and how well it explains the image's border."""

    coefficients: Tensor
    """(B, C, 6)"""
    polarity: Tensor
    """(B,): 1 where the ink is lighter than the paper, and -1 where it is darker."""
    bare_border: Tensor
    """(B,): the share of the border that is free of ink."""
    roughness: Tensor
    """(B,): how far the border typically is from the paper, as a share of the ink's contrast."""
    is_spotless: Tensor
    """(B,): the whole border is one colour, as in a drawing."""

    @classmethod
    def fit(cls, images: Tensor) -> "Paper":
        small = reduced(images, _THUMBNAIL)
        shape = shape_of(small)
        basis = _basis(shape, images.device)
        border = _rim(small.flatten(2), shape)
        is_spotless = (border == border[..., :1]).flatten(1).all(1)
        coefficients = functional.pad(border[..., :1], (0, 5))
        if len(rows := rows_to_do(~is_spotless)):
            fitted = _fit_surface(small[rows].flatten(2), basis, shape)
            coefficients[rows] = coefficients[rows].where(is_spotless[rows, None, None], fitted)
        residual = small.flatten(2) - coefficients @ basis

        gap = residual.abs().amax(1)
        edge, contrast = _rim(gap, shape), gap.amax(1).clamp(min=TINY)
        # Grain does not count as ink, but a border as rough as the middle is not paper.
        is_calm = edge.mean(1) <= 0.6 * gap.square().mean(1).sqrt()
        bare_border = (edge <= 0.25 * contrast[:, None]).float().mean(1) * is_calm
        polarity = torch.where(residual.mean(1).pow(3).sum(1) < 0, -1.0, 1.0)
        roughness = edge.median(1).values / contrast
        return cls(coefficients, polarity, bare_border, roughness, is_spotless)

    def select(self, rows: Tensor) -> "Paper":
        return Paper(*(column[rows] for column in attrs.astuple(self, recurse=False)))

    @property
    def has_margin(self) -> Tensor:
        """Which images have paper all round their ink."""
        return self.bare_border >= 0.97

    @property
    def is_plain(self) -> Tensor:
        """Which images have paper at all: a clean one, or a grainy one that no ink reaches."""
        return (self.roughness < 0.01) | self.has_margin

    @classmethod
    def flat(cls, images: Tensor, polarity: float) -> "Paper":
        """Paper of the images' lightest or darkest tone, for when ink covers their border."""
        pixels = reduced(images, 2 * _THUMBNAIL).flatten(2)
        order = (polarity * pixels.mean(1, keepdim=True)).argsort(2)
        colour = pixels.take_along_dim(order[..., : 1 + order.shape[2] // 20], 2).mean(
            2, keepdim=True
        )
        nothing = torch.zeros_like(colour[:, 0, 0])
        return cls(
            functional.pad(colour, (0, 5)), nothing + polarity, nothing, nothing, nothing > 0
        )

    def surface(self, shape: Shape) -> Tensor:
        """The background (B, C, H, W)."""
        return torch.unflatten(
            self.coefficients @ _basis(shape, self.coefficients.device), 2, shape
        )

    def ink(self, images: Tensor) -> Tensor:
        """The images as light on zero, with the shading of a lit sheet divided out. Signed."""
        surface = self.surface(shape_of(images))
        shade = surface.mean(1, keepdim=True)
        shade = (shade / shade.mean((2, 3), keepdim=True).clamp(min=TINY)).clamp(0.25, 4)
        return (images - surface) * torch.where(
            self.polarity.view(-1, 1, 1, 1) < 0, -1 / shade, 1.0
        )

    def strokes(self, images: Tensor) -> Tensor:
        """The strength of the ink, with the paper's grain set to zero."""
        ink = self.ink(images).abs()
        edge = _rim(ink.amax(1).flatten(1), shape_of(images))
        grain = (edge.median(1).values * (self.bare_border > 0.5)).view(-1, 1, 1, 1)
        return (ink - torch.minimum(3.5 * grain, 0.3 * ink.amax((1, 2, 3), keepdim=True))).clamp(
            min=0
        )
