"""Split the frames of a stack into two layers: the scene, and what stays fixed on the sensor.

Frames are grey (N, 1, H, W), on one scale of values, with weights of that shape.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mechkit.alignment.robust import regression
from mechkit.imaging import TINY, reduced, resize, shape_of, smooth
from mechkit.mechanisms.motion import Motion
from mechkit.mechanisms.points import lattice, sample

_SWEEPS = 3
_WINDOW = 4  # px: the reach of local statistics
_COARSE = 256


class Sensor(NamedTuple):
    pattern: Tensor
    """(1, 1, H, W): what it adds to every frame."""
    is_clear: Tensor
    """(1, 1, H, W): where no dust, field stop or caption hides the scene."""


class Layers(NamedTuple):
    sensor: Sensor
    sums: Tensor
    """(N, 1, H, W): each frame's weighted part of the scene."""
    weights: Tensor

    def scene(self, leave_one_out: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and where it is known: one, or for each frame that of the others.

        Against a mean that holds its own noise, a dim frame would stay wherever it was put.
        """
        sums, weights = (
            x.sum(0, keepdim=True) - x if leave_one_out else x.sum(0, keepdim=True)
            for x in (self.sums, self.weights)
        )
        is_known = weights > 0.05 * weights.amax((2, 3), keepdim=True)
        return sums / weights.clamp(min=TINY), is_known


def binomial(images: Tensor) -> Tensor:
    """Smoothed by the 3x3 binomial filter."""
    images = functional.pad(images, (1, 1, 1, 1), "replicate")
    for axis in (2, 3, 2, 3):
        length = images.shape[axis] - 1
        images = images.narrow(axis, 0, length) + images.narrow(axis, 1, length)
    return images / 16


def _local_mean(maps: Tensor) -> Tensor:
    small = functional.avg_pool2d(maps, _WINDOW, ceil_mode=True)
    small = functional.avg_pool2d(small, 3, 1, 1, count_include_pad=False)
    return functional.interpolate(small, shape_of(maps), mode="bilinear")


def _fitted(values: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    gain, offset = regression(values.flatten(2), targets.flatten(2), weights.flatten(2))
    return gain[..., None], offset[..., None]


def _grain(frames: Tensor) -> Tensor:
    """The white part of the frames' mean: hot pixels, uneven pixels, and uneven rows or columns.

    A scene's spectrum rises above that floor. A little is left, in case the scene is white too.
    """
    (height, width), mean = shape_of(frames), frames.mean(0, keepdim=True)
    mirrored = functional.pad(mean - mean.mean(), (0, width - 1, 0, height - 1), "reflect")
    spectrum = torch.fft.rfft2(mirrored[..., :-1, :-1])

    def wiener(part: Tensor) -> Tensor:
        power = functional.avg_pool2d(part.abs().square(), 7, 1, 3, count_include_pad=False)
        return (power.median() / (power + TINY)).clamp(max=0.9)

    share = wiener(spectrum)
    share[..., :1, :], share[..., :1] = wiener(spectrum[..., :1, :]), wiener(spectrum[..., :1])
    grain: Tensor = torch.fft.irfft2(spectrum * share, (2 * height - 2, 2 * width - 2))
    return grain[..., :height, :width]


def sensor_in_place(frames: Tensor) -> Sensor:
    """A first guess, before any pose is known.

    Detail that never changes is the sensor's if more of the picture does change. Otherwise it is
    a still scene, in which something may move.
    """
    grain = _grain(frames)
    small = reduced(frames - grain, _COARSE)
    small = small - small.mean((2, 3), keepdim=True)
    fine = smooth(small, 1.0)
    bands = torch.cat([fine - smooth(small, 3.0), small - fine], 1)
    steady = bands.mean(0, keepdim=True)
    gain, _ = _fitted(steady[:, :1], bands[:, :1], torch.ones_like(small))
    change = bands - gain * steady  # bleaching is no movement
    changing, noise = smooth(change.square().mean(0, keepdim=True), 2.0).split(1, 1)
    still = smooth(steady[:, :1].square(), 2.0)
    # Of white noise, the coarser band holds less than a tenth of what the finer does.
    stays = still > 10 * changing
    moves = (changing > 0.15 * noise) & (changing > still / 3)
    stays = stays & (stays.sum() < moves.sum())
    return Sensor(grain, resize(stays.to(frames.dtype), shape_of(frames)) < 0.5)


def split(frames: Tensor, weights: Tensor, motion: Motion, params: Tensor, start: Sensor) -> Layers:
    """Alternating least squares on frame = gain x moved scene + offset + pattern.

    `params` (N, P) take the scene to each frame.
    """
    shape, frame = shape_of(frames), motion.target
    points = lattice(shape, frame, frames)
    in_frames, in_scene = motion.to_target(params)(points), motion.to_source(params)(points)

    def moved(maps: Tensor, spots: Tensor, padding: str = "border") -> Tensor:
        return sample(maps.expand(len(spots), -1, -1, -1), spots, frame, padding).view_as(frames)

    pattern, is_clear = start
    gain, offset = torch.ones_like(frames[..., :1, :1]), frames.mean((2, 3), keepdim=True)
    for sweep in range(_SWEEPS + 1):
        cover = gain * moved(weights * is_clear, in_frames, "zeros")
        sums = cover * moved(frames - pattern - offset, in_frames)
        layers = Layers(Sensor(pattern, is_clear), sums, cover * gain)
        if sweep == _SWEEPS:
            break
        scene, is_known = layers.scene()
        shown = moved(scene, in_scene)
        seen = weights * (moved(is_known.to(scene.dtype), in_scene, "zeros") > 0.99)
        gain, offset = _fitted(shown, frames - pattern, seen * is_clear)
        gain = gain.clamp(min=0)
        # Resampling softens the scene, so a pattern must stand out from the detail that is lost.
        lost = (gain * (shown - binomial(shown))).mean(0, keepdim=True) * (seen > 0).any(0)
        pattern, if_moving = _steady_part(frames - offset - gain * shown, seen, lost)
        # Where a still picture explains the frames better than the scene does, it is hidden.
        _, if_still = _steady_part(frames - offset, seen, lost)
        is_clear = is_clear & (if_moving <= 1.5 * if_still + if_moving.mean() / 4)
    return layers


def _steady_part(maps: Tensor, weights: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, shrunk where chance or `error` explains it (Wiener), and the local variance."""
    total = weights.sum(0, keepdim=True) + TINY
    mean = (weights * maps).sum(0, keepdim=True) / total
    variance = _local_mean((weights * (maps - mean).square()).sum(0, keepdim=True) / total)
    count = total.square() / (weights.square().sum(0, keepdim=True) + TINY**2)
    chance = variance / (count - 1).clamp(min=TINY) + _local_mean(error.square())
    share = (1 - chance / (_local_mean(mean.square()) + TINY**2)).clamp(min=0)
    return mean * share * (count > 2), variance
