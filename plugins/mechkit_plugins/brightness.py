"""A change of exposure: intensities are multiplied, then clipped."""

from torch import Tensor

from mechkit import Mechanism, Parameter, hookimpl


class Brightness(Mechanism):
    name = "brightness"
    parameters = (Parameter("gain", 0.5, 1.5, identity=1, unit="factor"),)
    in_place = True

    def apply(self, images: Tensor, params: Tensor) -> Tensor:
        from kornia.enhance import adjust_brightness_accumulative  # slow to import

        return adjust_brightness_accumulative(images, params[:, 0], clip_output=True)

    def unapply(self, images: Tensor, params: Tensor) -> Tensor:
        return self.apply(images, 1 / params)


@hookimpl
def mechkit_mechanisms() -> list[Mechanism]:
    return [Brightness()]
