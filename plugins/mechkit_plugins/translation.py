"""A shift, right and down."""

from torch import Tensor

from mechkit import MatrixMechanism, Mechanism, Parameter, affine_matrix, hookimpl


class Translation(MatrixMechanism):
    name = "translation"
    parameters = (Parameter("dx", -5, 5, unit="pixels"), Parameter("dy", -5, 5, unit="pixels"))

    def matrix(self, params: Tensor) -> Tensor:
        return affine_matrix(dx=params[:, 0], dy=params[:, 1])

    def combine(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Translation()]
