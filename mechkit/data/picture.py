"""One image: what is computed on, where that is valid, and what writes it back as it came."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from mechkit.data.limits import check_size
from mechkit.data.pixels import (
    BYTE,
    TYPE_LEVELS,
    UNIT,
    Array,
    Levels,
    as_batch,
    as_tensor,
    floats,
    in_type,
    levels_of,
)
from mechkit.errors import UnreadableImageError
from mechkit.imaging import Shape, shape_of


class Calibration(NamedTuple):
    """How large the pixels are, as a file states it."""

    resolution: tuple[float, float] | None = None
    """Pixels to a `unit`, across and down."""
    unit: str = "inch"
    """`inch`, `centimeter` or `none`, as in TIFF."""
    imagej: str = ""
    """ImageJ's description, with its units of length and time."""

    def turned(self, orientation: object) -> "Calibration":
        if self.resolution and orientation in (5, 6, 7, 8):
            return self._replace(resolution=self.resolution[::-1])
        return self


UNCALIBRATED = Calibration()


@attrs.frozen(eq=False, repr=False)
class Picture:
    pixels: Tensor
    """Finite float32 (C, H, W), grey or colour, with `levels` at 0 and 1 and nothing clipped.
    Invalid pixels hold the mean of the others."""
    mask: Tensor | None
    """Which pixels (1, H, W) are valid, or None if all are."""
    samples: Tensor
    """The values as they came (C, H, W): upright, in their own type, with every channel."""
    levels: Levels
    has_alpha: bool
    """Whether the last of the samples' channels is opacity."""
    calibration: Calibration

    @classmethod
    def of(
        cls,
        samples: Tensor,
        levels: Levels | None = None,
        has_alpha: bool | None = None,
        calibration: Calibration = UNCALIBRATED,
        is_finite: bool = False,
    ) -> "Picture":
        """From samples (C, H, W). Given `levels` and `is_finite`, a GPU is not waited for."""
        has_alpha = samples.shape[0] in (2, 4) if has_alpha is None else has_alpha
        colour, opacity = floats(samples[:-1] if has_alpha else samples), None
        if not is_finite and samples.is_floating_point() and not colour.sum().isfinite():
            opacity = colour.isfinite().all(0, keepdim=True)
        levels = levels or TYPE_LEVELS.get(samples.dtype)
        levels = levels or levels_of(colour if opacity is None else colour[:, opacity[0]])
        pixels = _grey_or_colour(_scaled(colour, levels))
        if has_alpha:
            opacity = opacity_of(samples) * (1 if opacity is None else opacity)
        picture = cls(pixels, None, samples, levels, has_alpha, calibration)
        return picture if opacity is None else picture._seen_through(opacity.float())

    @classmethod
    def from_array(
        cls,
        image: Array | Tensor,
        name: str,
        has_alpha: bool | None = None,
        calibration: Calibration = UNCALIBRATED,
    ) -> "Picture":
        """From one image, with its channels first, last or absent."""
        tensor = as_tensor(image, name)
        batch = as_batch(tensor[None] if tensor.ndim == 3 and len(tensor) <= 4 else tensor, name)
        if len(batch) != 1:
            raise UnreadableImageError(f"{name} holds {len(batch)} images. Give one.")
        check_size(shape_of(batch), name, batch.shape[1])
        return cls.of(batch[0], None, has_alpha, calibration)

    @property
    def shape(self) -> Shape:
        return shape_of(self.pixels)

    def array(self) -> Array:
        """The samples as (H, W) or (H, W, C)."""
        samples = self.samples.float() if self.samples.dtype == torch.bfloat16 else self.samples
        return samples.permute(1, 2, 0).squeeze(2).numpy(force=True)

    def flattened(self) -> Tensor:
        """The pixels, with what is transparent laid on a plain ground."""
        if not self.has_alpha or self.mask is None:
            return self.pixels
        colour = _grey_or_colour(_scaled(floats(self.samples[:-1]), self.levels))
        return _on_ground(colour.nan_to_num(0, 0, 0), opacity_of(self.samples))

    def tensor(self) -> Tensor:
        """The flattened pixels within [0, 1]. Any overshoot is squeezed in, and not clipped."""
        pixels = self.flattened()
        if self.samples.dtype in TYPE_LEVELS:
            return pixels
        low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
        return (pixels - low) / (high - low)

    def masked(self, valid: Tensor) -> "Picture":
        """With only those pixels left valid that `valid` (1, H, W) marks too."""
        valid = valid.to(self.pixels.device)
        valid = valid if self.mask is None else valid & self.mask
        if valid.all():
            return self
        mean = self.pixels.where(valid, 0).sum((1, 2), keepdim=True) / valid.sum().clamp(min=1)
        return attrs.evolve(self, pixels=self.pixels.where(valid, mean), mask=valid)

    def showing(self, tensor: Tensor) -> "Picture":
        """A changed `tensor()`, in this picture's type and range of values."""
        (black, white), dtype = self.levels, self.samples.dtype
        low, high = min(0, float(self.pixels.min())), max(1, float(self.pixels.max()))
        values = black + (low + tensor.double() * (high - low)) * (white - black)
        samples = in_type(values, dtype)
        return Picture.of(samples, self.levels, False, self.calibration)

    def at_levels(self, levels: Levels) -> "Picture":
        (black, white), span = self.levels, levels.white - levels.black
        pixels = self.pixels * ((white - black) / span) + (black - levels.black) / span
        return attrs.evolve(self, pixels=pixels, levels=levels)

    def _seen_through(self, opacity: Tensor) -> "Picture":
        """Mask what is mostly transparent, unless the outline is all that there is to see."""
        if opacity.min() == 1:
            return self
        pixels, valid = self.pixels.nan_to_num(0, 0, 0), opacity > opacity.max() / 2
        visible = pixels[:, valid[0]]
        rounding = 0.01 if self.samples.dtype == torch.uint8 else 1e-5
        if valid.any() and (visible.amax(1) - visible.amin(1)).max() > rounding:
            if valid.all():  # a translucent picture keeps any detail that its opacity holds
                return attrs.evolve(self, pixels=_on_ground(pixels, opacity))
            return attrs.evolve(self, pixels=pixels).masked(valid)
        return attrs.evolve(self, pixels=_on_ground(pixels, opacity))


def on_common_levels(first: Picture, second: Picture) -> tuple[Picture, Picture]:
    """Two pictures of one type on one scale from zero, so that their tones can be compared."""
    if first.samples.dtype != second.samples.dtype or {first.levels, second.levels} <= {UNIT, BYTE}:
        return first, second
    ends = (0, *first.levels, *second.levels)
    common = Levels(min(ends), max(ends))
    return first.at_levels(common), second.at_levels(common)


def opacity_of(samples: Tensor) -> Tensor:
    """The last channel (1, H, W), from 0 to 1."""
    alpha = floats(samples[-1:]).nan_to_num(0, 0, 0).clamp(min=0)
    levels = TYPE_LEVELS.get(samples.dtype) or levels_of(alpha)
    return (alpha / levels.white).clamp(max=1).float()


def _scaled(colour: Tensor, levels: Levels) -> Tensor:
    """Map `levels` onto 0 and 1 in place, since a large photograph is slow to copy."""
    if levels.black:  # in halves, since the span of a float type overflows it
        black, white = levels.black / 2, levels.white / 2
        return colour.div_(2).sub_(black).div_(white - black).float()
    return colour.div_(float(levels.white)).float()


def _grey_or_colour(pixels: Tensor) -> Tensor:
    if (channels := pixels.shape[0]) < 3:
        return pixels if channels == 1 else pixels.mean(0, keepdim=True)
    pixels = pixels[:3]
    # On a GPU, asking would cost more than two channels do.
    if pixels.is_cpu and pixels[0].equal(pixels[1]) and pixels[0].equal(pixels[2]):
        return pixels[:1].clone()
    return pixels


def _on_ground(colour: Tensor, opacity: Tensor) -> Tensor:
    """Lay the image on white, or on black if it is so pale that it would vanish."""
    on_white = colour * opacity + (1 - opacity)
    return on_white if (1 - on_white).max() > 0.3 * opacity.max() else colour * opacity
