"""What plugin authors need beyond the names at the top of `mechkit`."""

from mechkit.alignment.attempts import attempts_for
from mechkit.alignment.clutter import without_clutter
from mechkit.alignment.identifier import PoseIdentifier, bundled_identifier
from mechkit.alignment.paper import Paper
from mechkit.cells import CELL, cell_features, cell_weights
from mechkit.imaging import Shape, shape_of
from mechkit.interfaces import EstimatorSource, Features, LocalFeatures
from mechkit.mechanisms.matrix import warp_smoothly
from mechkit.mechanisms.points import PointMap, lattice, sample, within

__all__ = [
    "CELL",
    "EstimatorSource",
    "Features",
    "LocalFeatures",
    "Paper",
    "PointMap",
    "PoseIdentifier",
    "Shape",
    "attempts_for",
    "bundled_identifier",
    "cell_features",
    "cell_weights",
    "lattice",
    "sample",
    "shape_of",
    "warp_smoothly",
    "within",
    "without_clutter",
]
