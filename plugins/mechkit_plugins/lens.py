"""Radial lens distortion: the first term of Brown's model."""

from torch import Tensor

from mechkit import Mechanism, Parameter, hookimpl
from mechkit.extend import PointMap, Shape, lattice, sample, shape_of


class Lens(Mechanism):
    """The pixel at p comes from p (1 + `k1` r²), where r is 1 in the corners."""

    name = "lens"
    parameters = (Parameter("k1", -0.25, 0.25),)

    def point_map(self, params: Tensor, shape: Shape) -> PointMap:
        k1 = params[:, :, None] * 4 / (shape[0] ** 2 + shape[1] ** 2)
        return lambda points: points * (1 + k1 * points.square().sum(1, keepdim=True))

    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        shape = shape_of(images)
        points = self.point_map(params, shape)(lattice(shape, shape, images))
        return sample(images, points, shape).view_as(images)


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Lens()]
