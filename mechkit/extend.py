"""What plugin authors need beyond the names at the top of `mechkit`."""

from mechkit.alignment.attempts import attempts_for
from mechkit.alignment.identifier import PoseIdentifier, bundled_identifier
from mechkit.batching import chosen, chunk_size, constant, rows_to_do
from mechkit.cells import CELL, cell_features, cell_weights
from mechkit.data.pixels import Array
from mechkit.imaging import TINY, Shape, mean_side, pixel_centres, reduced, shape_of
from mechkit.interfaces import (
    Background,
    BackgroundModel,
    EmbeddingSource,
    EstimatorSource,
    Features,
    Foreground,
    LocalFeatures,
)
from mechkit.mechanisms.matrix import warp_smoothly
from mechkit.mechanisms.points import PointMap, lattice, sample, within
from mechkit.runtime import fast_type

__all__ = [
    "CELL",
    "TINY",
    "Array",
    "Background",
    "BackgroundModel",
    "EmbeddingSource",
    "EstimatorSource",
    "Features",
    "Foreground",
    "LocalFeatures",
    "PointMap",
    "PoseIdentifier",
    "Shape",
    "attempts_for",
    "bundled_identifier",
    "cell_features",
    "cell_weights",
    "chosen",
    "chunk_size",
    "constant",
    "fast_type",
    "lattice",
    "mean_side",
    "pixel_centres",
    "reduced",
    "rows_to_do",
    "sample",
    "shape_of",
    "warp_smoothly",
    "within",
]
