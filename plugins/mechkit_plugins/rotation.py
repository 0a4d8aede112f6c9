"""Rotation about the centre, counter-clockwise as displayed."""

from torch import Tensor

from mechkit import MatrixMechanism, Mechanism, Parameter, affine_matrix, hookimpl


class Rotation(MatrixMechanism):
    name = "rotation"
    parameters = (Parameter("angle", -90, 90, unit="degrees", period=360),)

    def matrix(self, params: Tensor) -> Tensor:
        angle = params[:, 0].deg2rad()
        cos, sin = angle.cos(), angle.sin()
        return affine_matrix(xx=cos, xy=sin, yx=-sin, yy=cos)

    def combine(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Rotation()]
