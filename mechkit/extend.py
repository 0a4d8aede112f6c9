"""What plugin authors need beyond the names at the top of `mechkit`."""

from mechkit.cells import CELL, cell_features, cell_weights
from mechkit.imaging import Shape, shape_of
from mechkit.interfaces import LocalFeatures
from mechkit.mechanisms.matrix import warp_smoothly
from mechkit.mechanisms.points import PointMap, lattice, sample, within

__all__ = [
    "CELL",
    "LocalFeatures",
    "PointMap",
    "Shape",
    "cell_features",
    "cell_weights",
    "lattice",
    "sample",
    "shape_of",
    "warp_smoothly",
    "within",
]
