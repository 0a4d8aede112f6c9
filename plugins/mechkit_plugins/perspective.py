"""Perspective: what `affine+shear` lacks of a homography."""

import torch
from torch import Tensor
from torch.nn import functional

from mechkit import MatrixMechanism, Mechanism, Parameter, hookimpl


class Perspective(MatrixMechanism):
    """Divides a point by 1 + `tilt_x` x + `tilt_y` y, so a positive tilt moves that side away."""

    name = "perspective"
    parameters = (
        Parameter("tilt_x", -0.01, 0.01, unit="1/pixels"),
        Parameter("tilt_y", -0.01, 0.01, unit="1/pixels"),
    )

    def matrix(self, params: Tensor) -> Tensor:
        still = torch.eye(3, dtype=params.dtype, device=params.device)
        return still + functional.pad(params[:, None], (0, 1, 2, 0))


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Perspective()]
