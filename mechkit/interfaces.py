"""The parts that plugins supply. The core knows them only by these interfaces."""

import abc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import attrs
import torch
from torch import Tensor, nn

from mechkit.data.sets import ImageSet
from mechkit.mechanisms.base import ImageSource, Mechanism, PairSource, Transformation
from mechkit.mechanisms.parameters import Space

Network = TypeVar("Network", bound=nn.Module)


class Candidates(NamedTuple):
    """`params` (B, K, P) in the targets' pixels and their `scores` (B, K), best first."""

    params: Tensor
    scores: Tensor


class Estimator(Protocol):
    def __call__(self, sources: Tensor, targets: Tensor, /) -> Candidates:
        """Which parameters take each source to its target? The two may differ in shape."""


class Identifier(Protocol):
    def __call__(self, reconstructions: Tensor, targets: Tensor, /) -> Tensor:
        """The probability (B,) that each pair of images shows the same thing."""


class Embedding(Protocol):
    def __call__(self, images: Tensor, /) -> Tensor:
        """Unit vectors (B, D) whose dot products say how alike the images are."""


class LocalFeatures(Protocol):
    def __call__(self, images: Tensor, /) -> Tensor:
        """Unit vectors (B, D, H / 4, W / 4) for grey images (B, 1, H, W) with sides of 8n px.

        A quarter turn of the image must turn the map and roll each run of four channels by one.
        """


class Features(abc.ABC):
    """A way to show pairs of images to the search, such as their ink alone."""

    name: str
    unbounded: bool = False
    """Whether the maps are zero beyond their frames. If not, only the overlap is compared."""

    @abc.abstractmethod
    def __call__(self, sources: Tensor, targets: Tensor, /) -> tuple[Tensor, Tensor, Tensor]:
        """For grey pairs (B, 1, H, W): the rows (M,) that it suits, and their maps (M, 1, H, W)."""


@attrs.frozen
class EstimatorSource:
    """More proposals for pairs that stay unsure. `build` gives None if it cannot serve."""

    name: str
    build: Callable[[Mechanism], Estimator | None]


class Renderer(Protocol):
    def __call__(self, images: Tensor, params: Tensor, /) -> Tensor:
        """The images as these parameters would change them."""


@attrs.frozen
class Roles:
    """What a trained model can do. The mechanism and pixel correlation fill the gaps."""

    estimator: Estimator | None = None
    identifier: Identifier | None = None
    embedding: Embedding | None = None
    renderer: Renderer | None = None
    features: LocalFeatures | None = None
    appearance: Embedding | None = None
    """For photographs of things, each centred and upright, whatever their light and ground."""


@attrs.frozen
class Tools:
    """What a verifier works with: the ranges to search, and the roles with their gaps filled."""

    mechanism: Mechanism
    estimator: Estimator | None
    identifier: Identifier
    embedding: Embedding | None
    renderer: Renderer
    features: LocalFeatures | None = None
    appearance: Embedding | None = None


class References(NamedTuple):
    """Square `images` (N, C, H, W) and their `classes` (N,), each below `class_count`."""

    images: Tensor
    classes: Tensor
    class_count: int


class Evidence(NamedTuple):
    """The best case for each query and class.

    `reference` (B, K) indexes the references; `params` (B, K, P) take it to the query; `score`
    (B, K) lies in [0, 1], and is 0 for a class that was not a hypothesis.
    """

    reference: Tensor
    params: Tensor
    score: Tensor

    def select(self, index: Tensor | slice | tuple[Tensor, ...]) -> "Evidence":
        return Evidence(*(column[index] for column in self))


class Gallery(Protocol):
    """References that a verifier has prepared."""

    def verify(self, queries: Tensor, hypotheses: Tensor, /) -> Evidence:
        """Test queries, sized like the references, against the classes marked in (B, K)."""

    def keeping(self, kept: Tensor, /) -> "Gallery":
        """This gallery with only the references marked in (N,), which leave no class empty."""


class Verifier(abc.ABC):
    name: str
    calibration_trials: int = 200
    """How many references the engine may try as queries, to learn what a good match scores."""

    side: int | None = None
    """The side of the canvases that it wants, if not the model's size."""

    @abc.abstractmethod
    def prepare(self, references: References, tools: Tools) -> Gallery:
        """Do, once, all the work that does not depend on a query."""

    def with_ranges(self, gallery: Gallery, references: References, tools: Tools) -> Gallery:
        """One of its galleries again, for tools that differ only in their mechanism's ranges."""
        return self.prepare(references, tools)

    def suitability(self, tools: Tools, count: int, in_clutter: bool) -> float:
        """The highest is the default for `count` references, to be sought `in_clutter` or not."""
        return 0


class Foreground(NamedTuple):
    """Light on zero (C, H, W), with something erased that may, with this `doubt`, have belonged."""

    pixels: Tensor
    doubt: float
    hidden: Tensor | None = None
    """(1, H, W): 1 where something lay across it, so that its own ink there is unknown."""


class Background(Protocol):
    """The plain ground that some references share."""

    def remove(self, images: Tensor, alternatives: bool, /) -> list[list[Foreground]]:
        """Each image's likeliest foreground, and then any `alternatives`."""

    def restore(self, foregrounds: Tensor, /) -> Tensor:
        """Foregrounds (B, C, H, W) laid on this ground."""


@attrs.frozen
class BackgroundModel:
    """`fit` gets some references, each (1, C, H, W), and returns None if it does not suit them."""

    name: str
    fit: Callable[[Sequence[Tensor]], Background | None]
    is_plain: Callable[[Tensor], Tensor]
    """Which images (B,) lie on such a ground."""


@attrs.frozen
class EmbeddingSource:
    """Pretrained embeddings by name. `open` gets what follows the colon in `source:model`."""

    name: str
    open: Callable[[str, torch.device], Embedding]
    takes_any: bool = False
    """Whether it also gets, whole, the names that start with no source's."""


def one_cycle(progress: float) -> float:
    """A share of the peak learning rate: a short warm-up, then a cosine to zero."""
    return min(0.04 + progress / 0.1, (1 + math.cos(math.pi * progress)) / 2)


@attrs.frozen
class Stage:
    """A part of training: `module` is fitted to `loss`, which draws its own batch."""

    name: str
    module: nn.Module
    loss: Callable[[torch.Generator], Tensor]
    steps: int
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    schedule: Callable[[float], float] = one_cycle
    """From the share of the steps done to a share of the optimizer's learning rate."""


@attrs.frozen
class Task:
    """What a model is trained for: a transformation of `size` px images."""

    transformation: Transformation
    size: int
    channels: int

    @property
    def space(self) -> Space:
        """The parameters, in the pixels of the task's images."""
        return self.transformation.space.fitted((self.size, self.size), (self.size, self.size))

    def pairs(self, images: ImageSource) -> PairSource:
        return self.transformation.pair_source(images, self.size)


@attrs.frozen
class Learner(abc.ABC, Generic[Network]):
    """A way to learn. Its attrs fields are its settings: JSON values, kept in the model file."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Subclasses give this as a class attribute."""

    @abc.abstractmethod
    def build(self, task: Task) -> Network:
        """An untrained network. Raises `MechkitError` for a task that it does not support."""

    @abc.abstractmethod
    def stages(self, network: Network, task: Task, images: ImageSet) -> Sequence[Stage]:
        """How to train the network, in order. `task.pairs(images)` draws the usual pairs."""

    @abc.abstractmethod
    def roles(self, network: Network, task: Task, in_use: Transformation) -> Roles:
        """The trained network at work. `in_use` is the task's, perhaps with other ranges."""


@attrs.frozen
class DataSource:
    """Images by name. `open` gets what follows the colon in `mnist:test`, or an empty string."""

    name: str
    open: Callable[[str], ImageSet]
