"""How far an estimate can be trusted, judged from the images, whichever estimator made it.

The constants separate solved from unsolved and unrelated pairs of validation images.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mechkit.imaging import Pyramid, mean_side, shape_of, smooth
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import Geometry, geometry_of
from mechkit.mechanisms.parameters import DECLARED_SIDE
from mechkit.search.beam import RANGE_SLACK
from mechkit.search.grid import Grid
from mechkit.search.levels import GreyPairs, Level, RenderedLevel, WarpedLevel
from mechkit.search.pairs import Greys, same_channels
from mechkit.search.probes import alters_tone
from mechkit.search.refine import in_pieces
from mechkit.search.residual import Residual, contradiction, repetition, residual

_SIDE = 120
_CLOSE_SIDE = 480
_LOOSEST_SIDE = 32
_EXACT = 0.02  # a misfit
_CLEARLY = 3.0  # log-odds
_RESAMPLING = 0.003  # the error that a change of resampler alone can cause
_STEPS_IN_A_PIXEL = 0.6  # of a 28 px image


class Trust(NamedTuple):
    """Each is (B,)."""

    related: Tensor
    """The probability that the target shows the source."""
    unique: Tensor
    """The probability that no other pose explains it as well."""
    in_range: Tensor


@torch.no_grad()
def assess(mechanism: Mechanism, sources: Tensor, targets: Tensor, candidates: Tensor) -> Trust:
    """Judge the first of each pair's candidate poses (B, K, P) against the images and the rest."""
    grid = Grid.of(mechanism).fitted(shape_of(sources), shape_of(targets))
    sources, targets = same_channels(sources, targets)
    geometry = geometry_of(mechanism)
    if geometry and not grid.still:
        odds = _odds_of_matrices(geometry, grid, Greys(sources, targets, _CLOSE_SIDE), candidates)
    else:
        pyramids = Pyramid(sources), Pyramid(targets)
        free_tone = not alters_tone(mechanism)
        level = partial(
            RenderedLevel, mechanism, grid.space, *pyramids, free_tone=free_tone, detail=1
        )
        odds, _ = _log_odds(level, grid, candidates)
    related, unique = odds.nan_to_num(-30).sigmoid().unbind(1)
    return Trust(related, unique, grid.space.contains(candidates[:, 0], RANGE_SLACK))


def _odds_of_matrices(geometry: Geometry, grid: Grid, greys: Greys, candidates: Tensor) -> Tensor:
    def judge(rows: Tensor, pairs: GreyPairs) -> Tensor:
        level_at = partial(WarpedLevel, geometry, grid.space, pairs)
        odds, misfit = _log_odds(level_at, grid, candidates[rows])
        if not pairs.on_paper and geometry.shifts(grid.space):
            # The search keeps too few poses to meet each repeat of a pattern.
            scenes = pairs.targets.at(_SIDE / mean_side(pairs.targets.frame))
            odds[:, 1] = odds[:, 1].minimum(40 * (0.88 - repetition(scenes)))
        # From afar, any two pages on a dark ground match by their outline and their lines.
        is_large = all(mean_side(p.frame) > 2 * _SIDE for p in (pairs.sources, pairs.targets))
        if is_large and len(exact := ((misfit < _EXACT) & (odds[:, 1] > 0)).nonzero()[:, 0]):
            unit = grid.space.to_unit(candidates[rows[exact], 0])
            share = contradiction(level_at(_CLOSE_SIDE, every_pixel=True), exact, unit)
            allowed = 0.22 + 10 * misfit[exact]  # a slip that hardly shows from afar does so here
            odds[exact, 0] = odds[exact, 0].minimum(40 * (allowed - share))
        return odds

    odds = candidates.new_empty(len(candidates), 2)
    for rows, pairs in greys.likeliest():
        odds[rows] = judge(rows, pairs)
    if len(rows := (greys.is_doubtful & (odds[:, 0] < 0)).nonzero()[:, 0]):
        as_scenes = judge(rows, greys.read(rows, on_paper=False))
        odds[rows] = as_scenes.where(as_scenes[:, :1] > _CLEARLY, odds[rows])
    return odds


def _log_odds(
    level_at: Callable[[float], Level], grid: Grid, candidates: Tensor
) -> tuple[Tensor, Tensor]:
    """Those (B, 2) of being related and of being unique, and the winners' misfits."""
    rows = torch.arange(len(candidates), device=candidates.device)
    level = level_at(_SIDE)
    best = residual(level, rows, grid.space.to_unit(candidates[:, 0]))
    # A simple shape fits another by chance; a scene full of detail does not.
    allowed = (0.9 * (best.area + 1).log() - 7.2).clamp(-3.5, -0.8)
    related = 4 * (allowed - (best.misfit + _RESAMPLING).log())
    unique = 3 * (
        _lead(level, level_at(_LOOSEST_SIDE), grid, candidates, best).clamp(min=1e-3).log() + 0.7
    )
    return torch.stack([related, unique], 1), best.misfit


def _lead(level: Level, coarse: Level, grid: Grid, candidates: Tensor, best: Residual) -> Tensor:
    """How much worse the best rival is, in units of what chance could make up.

    The rivals are the other candidates, and the winner moved where it is least constrained.
    """
    space, rows = grid.space, torch.arange(len(candidates), device=candidates.device)
    pixel = _STEPS_IN_A_PIXEL * DECLARED_SIDE / mean_side((level.shape[1], level.shape[2]))
    unit = space.to_unit(candidates)
    moved = unit[:, 0] + 1.5 * pixel * _loosest_direction(coarse, grid, rows, unit[:, 0])
    rivals = torch.cat([unit[:, 1:], moved[:, None]], 1)
    is_rival = grid.distance(space.from_unit(rivals), candidates[:, :1]) > pixel
    is_rival[:, :-1] &= space.contains(candidates[:, 1:], RANGE_SLACK)
    errors = torch.full_like(rivals[..., 0], 10.0)
    if is_rival.any():
        errors[is_rival] = residual(level, is_rival.nonzero()[:, 0], rivals[is_rival]).error
    # The jagged edges of a large, sharp image favour its own pose even if its shape does not.
    aliasing = _RESAMPLING * (1 if level.shape.numel() <= 32**2 else 4)
    chance = (best.error - best.noise).clamp(min=0) + 0.1 * best.noise + aliasing
    return (errors.amin(1) - best.error) / chance


def _loosest_direction(level: Level, grid: Grid, rows: Tensor, unit: Tensor) -> Tensor:
    """The change (M, P) of one grid step that the prediction responds to least."""
    # A parameter that moves nothing, or whose whole range hardly shows, is no pose to doubt.
    shows = [name for name, steps in zip(grid.space.names, grid.steps, strict=True) if steps >= 1.5]
    matters = grid.free(set(shows) - grid.still, unit.device)
    step = grid.step_sizes(unit.device) * matters

    def weakest(rows: Tensor, unit: Tensor) -> Tensor:
        _, _, weight, jacobian, _ = level.predict(rows, unit, linearise=True)
        assert jacobian is not None
        response = smooth((jacobian * weight[:, None]).unflatten(2, level.shape), 1.0)
        response = response.flatten(2) * step[:, None]
        gram = (response @ response.mT).nan_to_num()
        gram = gram + (~matters * (1 + 2 * gram.amax((1, 2))[:, None])).diag_embed()
        direction: Tensor = torch.linalg.eigh(gram).eigenvectors[..., 0]
        return step * direction / direction.abs().amax(1, keepdim=True)

    return in_pieces(level, weakest, rows, unit)
