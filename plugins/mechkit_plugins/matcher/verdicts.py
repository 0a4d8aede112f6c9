"""How the identifier of poses learns: the search runs on noise, and each finding is marked."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from mechkit import Grid, Mechanism, SearchEstimator
from mechkit.extend import (
    LocalFeatures,
    PoseIdentifier,
    attempts_for,
    bundled_identifier,
    lattice,
    within,
)
from mechkit_plugins.matcher.puzzles import draw_puzzles
from mechkit_plugins.matcher.scenes import Dice

# The kind, the frame and how many pairs, in turn.
_ROUNDS = (
    ("figures", (28, 28), 8),
    ("scenes", (200, 256), 4),
    ("scenes", (64, 64), 16),
    ("scenes", (320, 400), 3),
    ("pages", (360, 280), 1),
    ("scenes", (112, 128), 3),
    ("figures", (64, 64), 8),
    ("scenes", (256, 256), 4),
    ("figures", (144, 144), 2),
    ("scenes", (32, 40), 12),
    ("pages", (480, 400), 1),
    ("patterns", (224, 224), 2),
    ("figures", (28, 28), 24),
)
_WRONG_OK, _MISS = 3.0, 4.0  # costs
_DECAY, _DECAY_IF_LARGE = 0.5, 6.0  # real scenes differ more from these than real symbols do


class Verdicts(NamedTuple):
    evidence: Tensor
    """(N, M)"""
    truth: Tensor
    """(N, 2): whether the images are related, and whether the pose is right and the only one."""
    weight: Tensor
    """(N, 2)"""


def _poses(grid: Grid, dice: Dice) -> Tensor:
    """Most changes are small, and most keep shapes."""
    space, device = grid.space, dice.generator.device
    has_period = torch.tensor([bool(p.period) for p in space], device=device)
    reach = (3 * grid.step_sizes(device)).where(
        ~has_period, dice.uniform(-1, 0.6, 1).clamp(min=0.05)
    )
    distorts = grid.free(grid.distorting, device)
    slant = torch.where(dice.chance(0.15, 1), 1.5, 0.3 * dice.chance(0.3, 1))
    reach = reach.where(~distorts, reach * slant)
    unit = grid.still_pose(device) + reach * dice.uniform(-1, 1, len(space))
    return space.from_unit(unit.clamp(0, 1))


def _costs(is_plain: bool, is_large: bool, truth: Tensor, repeats: Tensor) -> Tensor:
    """What each mistake (N, 2) costs."""
    if not is_large:
        return torch.where(truth, 1, _WRONG_OK)
    # Most large pairs that people bring are related, and more faintly than these. But what looks
    # right and is not, as a repeat or another plain picture does, must never pass.
    looks_right = torch.stack([torch.full_like(repeats, is_plain), repeats], 1)
    misses = torch.tensor([(2 if is_plain else 6) * _MISS, _MISS], device=truth.device)
    return misses.where(truth, torch.where(looks_right, _WRONG_OK * _MISS, 1))


def _round(
    search: SearchEstimator, index: int, scenes: int, generator: torch.Generator
) -> list[Verdicts]:
    cycle, place = divmod(index, len(_ROUNDS))
    kind, frame, count = _ROUNDS[place]
    mechanism, dice = search.mechanism, Dice(count, generator)
    params = _poses(Grid.of(mechanism).fitted(frame, frame), dice)
    to_source = mechanism.point_map(params, frame)
    puzzles = draw_puzzles(dice, kind, frame, to_source, scenes, min(frame) > 100)
    whole, found = search.problem(puzzles.sources, puzzles.targets), []
    points = lattice((8, 8), frame, params) * (0.6 if kind == "figures" else 1)
    wanted = to_source(points)
    parts = torch.arange(count, device=params.device).split(1 if whole.is_large else count)
    for number, part in enumerate(parts):
        problem = whole.select(part)
        attempts = [a for a in attempts_for(problem) if problem.is_large or not a.matches]
        if problem.is_large:  # the first few, and one of the dearer ones
            dear = [a for a in attempts if a.is_long_shot]
            attempts = [a for a in attempts if not a.is_long_shot] + [
                dear[(cycle + number) % len(dear)]
            ]
        for own, finding, _ in search.trials(problem, attempts):
            rows = part[own]
            gaps = mechanism.point_map(finding.params[:, 0], frame)(points) - wanted[rows]
            seen = within(wanted[rows], frame)
            error = (gaps.norm(dim=1).nan_to_num(1e3) * seen).sum(1) / seen.sum(1).clamp(min=1)
            is_near = error < problem.tolerance * (2 if problem.is_large else 0.6)
            is_related, repeats = puzzles.is_related[rows], puzzles.repeats[rows]
            truth = torch.stack([is_related, is_near & ~repeats], 1)
            # A wrong pose says nothing of how related images look.
            counts = torch.stack([is_near | ~is_related, is_related], 1)
            weight = counts * _costs(kind != "scenes", problem.is_large, truth, repeats)
            if search.features is None and problem.is_large:  # patches are not for faint matches
                weight = counts * torch.where(truth, _MISS, _WRONG_OK * _MISS)
            found.append(Verdicts(finding.evidence, truth.float(), weight))
    return found


@torch.no_grad()
def collect(
    mechanism: Mechanism,
    features: LocalFeatures,
    rounds: int,
    scenes: int,
    device: torch.device,
    seed: int = 0,
) -> Verdicts:
    """The same on every call. Some rounds use plain patches, as a model without features must."""
    search = SearchEstimator(mechanism, features)
    generator, found = torch.Generator(device).manual_seed(seed), []
    for index in range(rounds):
        own = attrs.evolve(search, features=None) if index % 7 == 6 else search
        found += _round(own, index, scenes, generator)
    return Verdicts(*map(torch.cat, zip(*found, strict=True)))


def loss(identifier: PoseIdentifier, verdicts: Verdicts, prior: float) -> Tensor:
    """Cross-entropy with weight decay, and a `prior` pull to the bundled weights."""
    evidence, truth, weight = verdicts
    odds = identifier(evidence)
    # Whether a pose is the one matters only where the images pass for related.
    weight = weight * functional.pad(odds[:, :1].detach().sigmoid(), (1, 0), value=1.0)
    errors = functional.binary_cross_entropy_with_logits(odds, truth, weight, reduction="sum")
    start = bundled_identifier(evidence.device).parameters()
    drift = torch.stack(
        [
            (new - old).square().sum()
            for new, old in zip(identifier.parameters(), start, strict=True)
        ]
    )
    sizes = identifier.inner.square().sum((1, 2)) + identifier.outer.square().sum((1, 2))
    decay = _DECAY * sizes[:2].sum() + _DECAY_IF_LARGE * sizes[2:].sum()
    return (errors + decay + prior * drift.sum()) / max(1, len(truth))
