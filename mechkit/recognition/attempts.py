"""The engines that a query may go through, cheapest first, each prepared once."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping

import attrs
import torch
from torch import Tensor

from mechkit.alignment.grid import Grid
from mechkit.host import registry
from mechkit.imaging import with_channels
from mechkit.interfaces import Background, Embedding, References, Tools, Verifier
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.parameters import Ranges, Space
from mechkit.mechanisms.probes import scales_tone
from mechkit.recognition.backgrounds import fit_background
from mechkit.recognition.calibration import (
    Trials,
    calibrated,
    folds,
    with_limits,
)
from mechkit.recognition.classifier import Classifier
from mechkit.recognition.cues import CLOSE, CUES, NEAR
from mechkit.recognition.decision import Calibration, misfit
from mechkit.recognition.engine import Engine, Policy
from mechkit.recognition.framing import Framer
from mechkit.recognition.library import Library
from mechkit.recognition.proposer import Proposer
from mechkit.recognition.realign import DETAIL, Realigner, with_slant
from mechkit.recognition.reranker import PRETRAINED, Reranker, Shots, to_whole
from mechkit.recognition.ridge import LocalRidge

_JUDGED = 48
_MISSING_PART = 0.35
_BY_LEAD = [0.0, 0.8, 0.0, -4.0]  # aligned look-alikes all fit, so only the lead tells
_KEPT_RANGES = 8
_MOST_DISTORTIONS = 2048  # poses
# The least side of the references at which each closer look shows more.
_CLOSE_SIDES = ((96, CLOSE), (40, NEAR))


@attrs.frozen
class Setup:
    """How to recognise, whatever the references."""

    mechanism: Mechanism
    ranges: Ranges
    """The user's, in a query's pixels."""
    size: int
    tools: Callable[[Mechanism], Tools]
    homography: Callable[[], Mechanism]
    device: torch.device
    verifier: Verifier | None
    """One that was asked for. It then has the last word, unless there is an embedding too."""
    embedding: Embedding | None
    classifier: Classifier | None
    policy: Policy


class Attempts:
    """`plain` takes the references' background away, if they have one. `cluttered` seeks them
    anywhere in a query, and `aligned` then aligns the likeliest with it in full."""

    def __init__(self, library: Library, setup: Setup, saved: Mapping[str, Calibration]) -> None:
        self.library = library.embedded(setup.embedding, setup.device)
        self.setup, self._saved = setup, saved
        self._lock = threading.Lock()
        self._prepared: dict[str, tuple[Engine, Verifier]] = {}
        self._realigning = functools.lru_cache(_KEPT_RANGES)(self._with_realigner)
        self._with_ranges = functools.lru_cache(_KEPT_RANGES)(self._retuned)
        self._mechanism = self._ranged(library.shorter_side)
        self._channels = max(len(reference.pixels) for reference in library.references)
        self._background = self._fit_background()
        tools = setup.tools(self._mechanism)
        can_look = setup.verifier is None and tools.embedding and geometry_of(self._mechanism)
        sides = (side for least, side in _CLOSE_SIDES if library.mean_side >= least)
        self._close_side = next(sides, 0) if can_look else 0
        geometry = geometry_of(self._mechanism)
        moves = geometry and geometry.shifts(self._mechanism.space)
        in_clutter = bool(self._close_side or (can_look and moves and not self._background))
        self.names = ["plain"] * bool(self._background) + ["cluttered"] * in_clutter
        self.names = self.names or ["plain"]
        if in_clutter and library.mean_side >= CLOSE and len(library.classes) > 1:
            self.names.append("aligned")
        self.engine(self.names[0], library.shorter_side)

    def engine(self, name: str, side: int) -> Engine:
        """For queries with this shorter side."""
        if name == "aligned":
            return self._realigning(self.engine("cluttered", side))
        with self._lock:
            if name not in self._prepared:
                self._prepared[name] = self._prepare(name)
            engine, _ = self._prepared[name]
            if not self.setup.ranges:
                return engine
            space = attrs.evolve(engine.framer, mechanism=self._ranged(side)).remaining().space
            return (
                engine if space == engine.tools.mechanism.space else self._with_ranges(name, space)
            )

    def calibrations(self) -> dict[str, Calibration]:
        side = self.library.shorter_side
        return {
            name: self.engine(name, side).calibration for name in self.names if name != "aligned"
        }

    def _ranged(self, side: int) -> Mechanism:
        """The user's ranges for such queries, as ranges between canvases."""
        mechanism, ranges = self.setup.mechanism, dict(self.setup.ranges)
        mechanism.space.declared(ranges, side)  # a mistake is reported in the user's own numbers
        for name in {p.name for p in mechanism.space if p.unit == "zoom"} & ranges.keys():
            low, high = (end * self.library.shorter_side / side for end in ranges[name])
            ranges[name] = low, high
        return _without_wide_distortions(mechanism.with_ranges(ranges, side))

    def _retuned(self, name: str, space: Space) -> Engine:
        engine, verifier = self._prepared[name]
        mechanism = self._mechanism.with_ranges({p.name: (p.low, p.high) for p in space})
        tools = self.setup.tools(mechanism)
        gallery = verifier.with_ranges(engine.gallery, engine.references, tools)
        return attrs.evolve(engine, tools=tools, gallery=gallery)

    def _with_realigner(self, engine: Engine) -> Engine:
        assert isinstance(engine.reranker, Reranker)
        mechanism = with_slant(engine.tools.mechanism, self.setup.homography())
        realigner = Realigner(self.library, engine.matrices, engine.reranker, mechanism)
        terms = engine.calibration.weights.keys() - {*CUES, PRETRAINED} | {DETAIL}
        calibration = attrs.evolve(
            calibrated(terms, True, None), blemish_limit=_MISSING_PART, familiarity=_BY_LEAD
        )
        return attrs.evolve(engine, reranker=realigner, calibration=calibration)

    def _fit_background(self) -> Background | None:
        if not scales_tone(self._mechanism):  # taking it away would hide that change of tone
            return None
        rows = range(min(len(self.library), _JUDGED))
        images = self.library.map(
            lambda batch, _: with_channels(batch, self._channels).split(1), rows, self.setup.device
        )
        return fit_background(list(images))

    def _prepare(self, name: str) -> tuple[Engine, Verifier]:
        library, setup, in_clutter = self.library, self.setup, name == "cluttered"
        framer = Framer(
            self._mechanism,
            setup.size,
            self._channels,
            background=None if in_clutter else self._background,
            in_clutter=in_clutter,
            close_side=max(self._close_side, NEAR) if in_clutter else self._close_side,
            keeps_whole=setup.embedding is not None,
        )
        tools = setup.tools(framer.remaining())
        verifier: Verifier = setup.verifier or max(
            registry().every("verifier"),
            key=lambda own: own.suitability(tools, len(library), in_clutter),
        )
        framer = attrs.evolve(framer, size=verifier.side or setup.size)
        references, matrices, reranker = _frame(library, framer, tools, setup)
        classifier = setup.classifier
        proposer = Proposer(classifier, library, framer, setup.device) if classifier else None
        terms = ["fit", "rarity", *(reranker.ridge.vectors if reranker else ())]
        terms += ["classifier", "upright"] * (proposer is not None and setup.policy.recheck)
        engine = Engine(
            library,
            framer,
            tools,
            references,
            matrices,
            verifier.prepare(references, tools),
            reranker,
            proposer,
            setup.policy,
            calibrated(terms, in_clutter, None),
        )
        calibration = self._saved.get(name)
        if calibration is None or calibration.weights.keys() != set(terms):
            calibration = _calibrated(engine, verifier.calibration_trials)
        return attrs.evolve(engine, calibration=calibration), verifier


def _without_wide_distortions(mechanism: Mechanism) -> Mechanism:
    """Under any slant at all, most things explain each other. The re-ranker allows a mild one."""
    grid = Grid.of(mechanism)
    if math.prod(grid.counts(grid.distorting)) <= _MOST_DISTORTIONS:
        return mechanism
    fixed = (p for p in grid.space if p.name in grid.distorting and p.can_rest)
    return mechanism.with_ranges({p.name: (p.identity, p.identity) for p in fixed})


def _frame(
    library: Library, framer: Framer, tools: Tools, setup: Setup
) -> tuple[References, Tensor, Reranker | None]:
    """Read each reference once, and keep only its canvas, its matrix and its vectors."""
    canvases, placements = [], []

    def close_ups() -> Iterator[Tensor]:
        plain = attrs.evolve(framer, keeps_whole=False)
        for reading in library.readings(plain, range(len(library)), setup.device):
            canvases.append(reading.canvas)
            placements.append(reading.matrix)
            yield reading.close_up

    vectors, views = Shots.of(close_ups(), framer, tools)
    if setup.embedding:
        vectors[PRETRAINED] = library.vectors().to(setup.device)
    number = {label: k for k, label in enumerate(library.classes)}
    classes = torch.tensor([number[r.label] for r in library.references], device=setup.device)
    matrices, ridge = torch.stack(placements), LocalRidge(vectors, classes, len(number))
    wholes = to_whole(matrices, library.frames)
    reranker = Reranker(framer, tools, ridge, views, setup.embedding, wholes) if vectors else None
    return References(torch.stack(canvases), classes, len(number)), matrices, reranker


def _calibrated(engine: Engine, most_trials: int) -> Calibration:
    images, classes, class_count = engine.references
    device = classes.device
    held_out = folds(classes.cpu(), most_trials, thorough=engine.reranker is not None)
    parts = [engine.try_out(rows.to(device)) for rows in held_out]
    tried = Trials.of(parts) if parts else None
    trials = tried if tried and tried.are_telling else None
    calibration = calibrated(engine.calibration.weights, engine.framer.in_clutter, trials)
    if engine.framer.in_clutter:  # even a true member fits poorly there
        return calibration
    if tried:
        strangers = tried.rival_misfits
    else:
        others = classes[:most_trials, None] != torch.arange(class_count, device=device)
        strangers = misfit(engine.gallery.verify(images[:most_trials], others).score).amin(1).cpu()
    sees_blemishes = bool(engine.framer.background and engine.framer.close_side)
    return with_limits(calibration, strangers, trials, sees_blemishes)
