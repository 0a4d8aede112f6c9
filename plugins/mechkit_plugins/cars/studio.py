"""Build a random car and cast rays at it. This needs the `cars` extra."""

import itertools
from typing import Any

import numpy as np
import trimesh
from numpy.typing import NDArray
from trimesh.ray.ray_pyembree import RayMeshIntersector

_DISTANCE, _HALF_VIEW, _HALF_BASELINE = 5.0, 1.2, 0.3
_RAYS_A_PIXEL = 2  # along each side

Floats = NDArray[np.floating[Any]]


def _frustum(lower: Floats, upper: Floats) -> trimesh.Trimesh:
    """The solid between two rectangles, each given as (rear, front, half width, height)."""
    corners = [
        (x, height, side * half)
        for rear, front, half, height in (lower, upper)
        for x, side in itertools.product((rear, front), (-1, 1))
    ]
    hull: trimesh.Trimesh = trimesh.convex.convex_hull(np.array(corners))
    return hull


class Car:
    """A body, a cabin, a roof and four wheels, from saloon to van. It is about 2 units long."""

    def __init__(self, rng: np.random.Generator) -> None:
        draw = rng.uniform
        length, width, wheel = draw(0.8, 1.05), draw(0.34, 0.46), draw(0.15, 0.23)
        floor = draw(-0.3, -0.22)
        belt = floor + draw(0.22, 0.36)
        top = belt + draw(0.18, 0.36)
        rear, front = length * draw(-0.92, -0.35), length * draw(0.25, 0.6)
        roof = np.array(
            [rear + draw(0.02, 0.2), front - draw(0.1, 0.28), width * draw(0.7, 0.88), top]
        )
        deck = np.array(
            [-length * draw(0.9, 1), length * draw(0.85, 1), width * draw(0.92, 1), belt]
        )
        paint = draw(0.55, 1)
        parts = [
            (_frustum(np.array([-length, length, width, floor]), deck), paint),
            (_frustum(np.array([rear, front, 0.9 * width, belt]), roof), draw(0.25, 0.45)),
            (_frustum(roof, roof + np.array([0.02, -0.02, -0.02, 0.04])), paint),
        ]
        axle = length * draw(0.55, 0.68)
        for x, z in itertools.product((-axle, axle), (0.04 - width, width - 0.04)):
            tyre = trimesh.creation.cylinder(wheel, 0.14, sections=14)
            parts.append((tyre.apply_translation((x, floor, z)), 0.3))
        mesh: Any = trimesh.util.concatenate([part for part, _ in parts])
        self._normals = mesh.face_normals
        self._albedo = np.concatenate([np.full(len(part.faces), albedo) for part, albedo in parts])
        self._rays = RayMeshIntersector(mesh)

    def surfaces(self, rotations: Floats, size: int) -> Floats:
        """Stereo views (V, 2, 4, size, size) of the car turned by rotations (V, 3, 3).

        The four planes are albedo times the normal's x, y and z, and albedo: enough to light it.
        """
        axis = (
            (np.arange(size * _RAYS_A_PIXEL) + 0.5) / (size * _RAYS_A_PIXEL) * 2 - 1
        ) * _HALF_VIEW
        x, y = np.meshgrid(axis, -axis)
        screen = np.stack([x, y, np.zeros_like(x)], -1).reshape(1, -1, 3)
        eyes = np.array([[[side * _HALF_BASELINE, 0, _DISTANCE]] for side in (-1, 1)])
        origins, directions = (
            rays.reshape(-1, 3) @ rotations for rays in np.broadcast_arrays(eyes, screen - eyes)
        )
        faces = self._rays.intersects_first(origins.reshape(-1, 3), directions.reshape(-1, 3))
        normals = self._normals @ rotations.transpose(0, 2, 1)
        table = (
            np.concatenate([normals, np.ones_like(normals[..., :1])], -1) * self._albedo[:, None]
        )
        table = np.pad(table, ((0, 0), (0, 1), (0, 0))).astype("float32")  # a miss is face -1
        planes = table[np.arange(len(table))[:, None], faces.reshape(len(table), -1)]
        planes = planes.reshape(len(table), 2, size, _RAYS_A_PIXEL, size, _RAYS_A_PIXEL, 4)
        return np.asarray(planes.sum(3).sum(4).transpose(0, 1, 4, 2, 3) / _RAYS_A_PIXEL**2)
