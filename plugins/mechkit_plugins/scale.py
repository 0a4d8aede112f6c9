"""Magnification about the centre."""

from torch import Tensor

from mechkit import MatrixMechanism, Mechanism, Parameter, affine_matrix, hookimpl


class Scale(MatrixMechanism):
    name = "scale"
    parameters = (Parameter("scale", 0.7, 1.3, identity=1, unit="zoom"),)

    def matrix(self, params: Tensor) -> Tensor:
        return affine_matrix(xx=params[:, 0], yy=params[:, 0])

    def combine(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Scale()]
