"""Shear and stretch at constant area: what `affine` lacks of the six-parameter map."""

from torch import Tensor

from mechkit import MatrixMechanism, Mechanism, Parameter, affine_matrix, hookimpl


class Shear(MatrixMechanism):
    """Multiplies width over height by `aspect`, then adds `shear` times y to x."""

    name = "shear"
    parameters = (
        Parameter("shear", -0.5, 0.5),
        Parameter("aspect", 0.7, 1.3, identity=1, unit="factor"),
    )

    def matrix(self, params: Tensor) -> Tensor:
        shear, widen = params[:, 0], params[:, 1].sqrt()
        return affine_matrix(xx=widen, xy=shear / widen, yy=1 / widen)


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Shear()]
