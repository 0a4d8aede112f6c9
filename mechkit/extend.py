"""What plugin authors need beyond the names at the top of `mechkit`."""

from mechkit.imaging import Shape, shape_of
from mechkit.interfaces import LocalFeatures
from mechkit.mechanisms.points import PointMap, lattice, sample, within

__all__ = ["LocalFeatures", "PointMap", "Shape", "lattice", "sample", "shape_of", "within"]
