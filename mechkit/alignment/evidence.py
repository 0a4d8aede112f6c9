"""Score: what the images say of a pose, whoever proposed it, for the identifier to weigh."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from mechkit.alignment.beam import FAR_BEHIND, RANGE_SLACK, Beam
from mechkit.alignment.direct import Level
from mechkit.alignment.identifier import PLAIN
from mechkit.alignment.matching import patch_features
from mechkit.alignment.prepare import MapPairs
from mechkit.alignment.problem import DIRECT_SIDE, Problem
from mechkit.alignment.pyramid import WhitenedPyramid
from mechkit.alignment.residual import Residual, repetition, residual, symmetry
from mechkit.alignment.tracker import Tracked, Tracking
from mechkit.alignment.tracking import Tracks
from mechkit.alignment.uncertainty import Overlap, Posterior
from mechkit.batching import rows_to_do
from mechkit.imaging import TINY, mean_side
from mechkit.mechanisms.motion import determinant

_MANY = 300  # cells; fewer may agree by chance
_RESAMPLING = 0.003  # the error that a change of resampler alone can cause


def gather(
    problem: Problem,
    pairs: MapPairs,
    level: Level,
    posterior: Posterior,
    overlap: Overlap,
    support: Tensor,
    rivals: Beam,
    tracking: Tracking | None,
) -> dict[str, Tensor]:
    """Each measure (B,) by name, scaled to vary by about 1."""
    unit, space = posterior.unit, problem.grid.space
    best = residual(level, torch.arange(len(unit), device=unit.device), unit)
    pixel = mean_side(problem.motion.target) / level.side
    distances = overlap.distances(rivals.unit)
    # A large pair's rivals have not settled, so they must lie further off to be other poses.
    is_rival = (distances > (3 if tracking else 1.5) * pixel) & space.contains(
        rivals.params, RANGE_SLACK
    )
    # The winner, moved where it is least constrained, is a rival too. Matches tell that better.
    poses = torch.cat([rivals.unit, posterior.loosest(1.5 * pixel)[:, None]], 1)
    is_close = is_rival & (rivals.scores >= FAR_BEHIND * support[:, None])
    contests = torch.cat([is_close, (posterior.spread > 0)[:, None] & (not tracking)], 1)
    one = torch.ones_like(best.error)
    can_repeat = problem.grid.shifts and not pairs.unbounded
    turns = max((p.high - p.low) / p.period if p.period else 0 for p in space)
    # A slant may hide in one image of a large pair what the other shows.
    shown = (pairs.sources, pairs.targets) if tracking else (pairs.targets,)
    scenes = [images.at(DIRECT_SIDE / mean_side(images.frame)) for images in shown]
    found = {
        "fit": -(best.misfit + _RESAMPLING).log() / 2,
        "exactness": -(best.error + _RESAMPLING).log() / 2,
        "area": (best.area + 1).log() - 5,
        "explained": 3 * (best.explained - 1) * (not pairs.unbounded),
        "lead": (2 * _lead(level, best, poses, contests)).asinh().clamp(-3, 4),
        "repetition": _nearness(map(repetition, scenes)) if can_repeat else 0 * one,
        "symmetry": _nearness(symmetry(own, turns) for own in scenes) if turns else 0 * one,
        "spread": (posterior.spread / problem.tolerance).clamp(0.01, 3).log() / 2,
        "unbounded": one * pairs.unbounded,
        "whitened": one * isinstance(pairs.targets, WhitenedPyramid),
        "freedom": (
            problem.grid.free(problem.grid.distorting, unit.device) & ~posterior.is_dropped
        ).sum(1)
        / 2,
        "side": one * math.log(min(level.side, DIRECT_SIDE) / 64),
    }
    if tracking:
        contradiction = _contradiction(tracking.patches.tracks)
        second = (rivals.scores * is_rival).amax(1)
        still = overlap.distances(problem.grid.still_pose(unit.device)[None, None])[:, 0]
        fine = _cells("fine", tracking.fine)
        found |= {
            # A ground that is all but empty goes on beyond the frame, as paper does.
            "unbounded": one * (pairs.unbounded | (fine["fine fewness"] > PLAIN)),
            **_cells("coarse", tracking.coarse),
            **fine,
            "contradiction": 4 * contradiction - 2,
            # From afar, any two pages of one layout agree all but exactly.
            "belied": 36 * contradiction.square() * (1 - best.error).clamp(min=0) ** 30,
            "rivalry": 4 * (second / (support + TINY)).clamp(0.3, 1) ** 4,
            # Pixels can speak of a tie only as far as they agree at all.
            "tie": 4
            * (
                (2 - 2 * found["lead"]).sigmoid() * (1 - best.misfit).clamp(min=0).square()
            ).square(),
            "unlearned": 2 * one * (problem.features is patch_features),
            "stillness": (-still / pixel).exp(),
        }
    return {name: value.expand_as(one).nan_to_num(0, 0, 0) for name, value in found.items()}


def _nearness(correlations: Iterable[Tensor]) -> Tensor:
    """Next to nothing, unless an image matches itself closely."""
    return 4 * torch.stack(list(correlations)).amax(0).clamp(0, 1) ** 12


def _lead(level: Level, best: Residual, poses: Tensor, is_rival: Tensor) -> Tensor:
    """How much worse the best rival fits, in units of what chance could make up."""
    errors = torch.full_like(poses[..., 0], 10.0)
    if len(places := rows_to_do(is_rival.flatten())):
        found = residual(level, places // poses.shape[1], poses.flatten(0, 1)[places]).error
        errors = errors.flatten().index_copy(0, places, found).view_as(errors).where(is_rival, 10)
    chance = (best.error - best.noise).clamp(min=0) + 0.1 * best.noise + _RESAMPLING
    return (errors.amin(1) - best.error) / chance


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / (weight.sum() + 1)


def _cells(name: str, state: Tracked) -> dict[str, Tensor]:
    tracks, agreement = state.tracks, state.agreement
    # Any two edges can be laid on each other, so a match that is sure both ways says more.
    corners = tracks.texture * determinant(tracks.matches.across).square() * tracks.prominence
    return {
        f"{name} corners": 4 * _mean(agreement, 40 * corners.clamp(min=0)) - 2,
        f"{name} sharpness": (tracks.sharpness.clamp(min=0) + 0.005).log() + 2.5,
        f"{name} share": 4 * state.share - 2,
        f"{name} fewness": 2 * (_MANY / (tracks.texture.sum() + 1)).log().clamp(0, 3),
    }


def _contradiction(tracks: Tracks) -> Tensor:
    """Detail that one image lacks, as in a blurred copy or an empty form, contradicts nothing."""
    return _mean((10 * (0.7 - tracks.likeness)).sigmoid(), tracks.prominence.square())
