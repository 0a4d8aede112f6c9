"""The joint mechanism: rotation and scale about the centre, then a shift."""

from torch import Tensor

from mechkit import MatrixMechanism, Mechanism, affine_matrix, hookimpl
from mechkit_plugins.rotation import Rotation
from mechkit_plugins.scale import Scale
from mechkit_plugins.translation import Translation


class Affine(MatrixMechanism):
    name = "affine"
    parameters = Rotation.parameters + Scale.parameters + Translation.parameters

    def matrix(self, params: Tensor) -> Tensor:
        angle, scale, dx, dy = params.unbind(1)
        cos, sin = scale * angle.deg2rad().cos(), scale * angle.deg2rad().sin()
        return affine_matrix(xx=cos, xy=sin, yx=-sin, yy=cos, dx=dx, dy=dy)


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Affine()]
