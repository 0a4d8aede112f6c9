"""The laws that a mechanism obeys: first those for all, then those for what it declares."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from mechkit.imaging import Shape, pixel_centres, shape_of
from mechkit.mechanisms.base import Mechanism
from mechkit.mechanisms.compose import geometry_of
from mechkit.mechanisms.probes import RESOLUTION_TOLERANCE, resolution_gap, sobol
from mechkit.testing.checks import Checks, for_all, require, require_close
from mechkit.testing.strategies import Case, Picture, cases, named_parameters

LAWS: Checks[Mechanism] = Checks()

# Interpolation loses a little of every image, so geometry is judged on large, smooth ones.
_SMOOTH: dict[str, Any] = {"patterns": ["smooth"], "min_side": 24}
_LOOSE = 0.02


def _for_cases(
    **options: Any,
) -> Callable[[Callable[[Mechanism, Case], None]], Callable[[Mechanism], None]]:
    def decorate(holds: Callable[[Mechanism, Case], None]) -> Callable[[Mechanism], None]:
        def law(mechanism: Mechanism) -> None:
            for_all(cases(mechanism, **options), functools.partial(holds, mechanism))

        law.__name__, law.__doc__ = holds.__name__, holds.__doc__
        return law

    return decorate


def _directions(mechanism: Mechanism) -> list[Callable[[Tensor, Tensor], Tensor]]:
    return [mechanism.apply, mechanism.unapply] if mechanism.invertible else [mechanism.apply]


@LAWS.add()
@_for_cases(count=2)
def keeps_shape_and_dtype(mechanism: Mechanism, case: Case) -> None:
    """The output has the shape and dtype of the input."""
    for transform in _directions(mechanism):
        for dtype in (torch.float32, torch.float64):
            out = transform(case.images.to(dtype), case.params.to(dtype))
            require(out.shape == case.images.shape, f"The shape became {tuple(out.shape)}.")
            require(out.dtype == dtype, f"{dtype} became {out.dtype}.")


@LAWS.add()
def keeps_device(mechanism: Mechanism) -> None:
    """It works on the images' device. With no GPU, torch's `meta` device stands in for one."""
    device = "cuda" if torch.cuda.is_available() else "meta"
    images, params = (
        Picture().render(2).to(device),
        mechanism.sample(2, torch.Generator()).to(device),
    )
    for transform in _directions(mechanism):
        try:
            out = transform(images, params)
        except RuntimeError as error:
            if device == "meta" and "device" not in str(error):
                return  # it reads values, which only a real device has
            raise
        require(out.device == images.device, f"Images on {device} came back on {out.device}.")


@LAWS.add()
def samples_lie_in_range(mechanism: Mechanism) -> None:
    """`sample` gives one row in range for each image, at any size."""

    def holds(drawn: dict[str, int]) -> None:
        side = drawn["side"]
        params = mechanism.sample(64, torch.Generator().manual_seed(drawn["seed"]), side)
        space = mechanism.space.fitted((side, side), (side, side))
        require(params.shape == (64, len(space)), f"The shape is {tuple(params.shape)}.")
        for p, values in zip(space, params.T, strict=True):
            slack = 1e-5 * max(abs(p.low), abs(p.high))
            inside = (values >= p.low - slack) & (values <= p.high + slack)
            require(inside.all(), f"{p.name!r} left its range.")

    for_all(st.fixed_dictionaries({"seed": st.integers(0, 99), "side": st.integers(8, 500)}), holds)


@LAWS.add()
def samples_follow_the_seed(mechanism: Mechanism) -> None:
    """`sample` draws from the generator that it is given, and from nothing else."""

    def holds(drawn: dict[str, int]) -> None:
        first, again, other = (
            mechanism.sample(8, torch.Generator().manual_seed(drawn["seed"] + offset))
            for offset in (0, 0, 1)
        )
        require(first.equal(again), "One seed gave two different draws.")
        require(not first.equal(other), "Two seeds gave the same draw.")

    for_all(st.fixed_dictionaries({"seed": st.integers(0, 99)}), holds, 5)


@LAWS.add()
@_for_cases()
def identity_changes_nothing(mechanism: Mechanism, case: Case) -> None:
    """With every parameter at its identity, the image stays as it is."""
    shape = case.picture.shape
    identity = mechanism.space.identity(case.params.device)[None]
    out = mechanism.apply(case.images, mechanism.space.rescale(identity, min(shape) / 28))
    require_close(out, case.images, "The output is not the input", 2e-3)


@LAWS.add()
@_for_cases(count=3)
def batch_equals_loop(mechanism: Mechanism, case: Case) -> None:
    """Each image's result is the same in a batch as alone."""
    for transform in _directions(mechanism):
        alone = torch.cat(list(map(transform, case.images.split(1), case.params.split(1))))
        require_close(transform(case.images, case.params), alone, "The batch is not the loop")


@LAWS.add()
@_for_cases()
def leaves_inputs_untouched(mechanism: Mechanism, case: Case) -> None:
    """Neither the images nor the parameters are changed in place."""
    for transform in _directions(mechanism):
        images, params = case.images, case.params
        transform(images, params)
        require(images.equal(case.images), "The images changed.")
        require(params.equal(case.params), "The parameters changed.")


@LAWS.add()
@_for_cases()
def outputs_are_finite(mechanism: Mechanism, case: Case) -> None:
    """No pixel is NaN or infinite."""
    for transform in _directions(mechanism):
        require(transform(case.images, case.params).isfinite().all(), "Some are.")


@LAWS.add()
@_for_cases()
def gradients_are_finite(mechanism: Mechanism, case: Case) -> None:
    """Gradients reach the images and the parameters, and none is NaN or infinite."""
    inputs = case.images.requires_grad_(), case.params.requires_grad_()
    with torch.enable_grad():
        out = mechanism.apply(*inputs)
        # Backpropagating through a NaN sampling grid can crash torch itself.
        require(out.isfinite().all(), "The output itself is not finite.")
        gradients = torch.autograd.grad(out.sum(), inputs, allow_unused=True)
    for name, gradient in zip(("images", "parameters"), gradients, strict=True):
        require(gradient is not None and gradient.isfinite().all(), f"Not so for the {name}.")


@LAWS.add()
@_for_cases(patterns=["smooth"])
def gradients_match_differences(mechanism: Mechanism, case: Case) -> None:
    """The gradient for each parameter agrees with a finite difference."""
    space = mechanism.space.fitted(case.picture.shape, case.picture.shape)
    # Interpolation has a kink at every whole pixel, so step off round values.
    offsets = 0.0171 / torch.arange(1, len(space) + 1).sqrt()
    params = space.from_unit(0.9731 * space.to_unit(case.params.double()) + offsets)
    images = case.images.double()
    weights = torch.rand(images.shape, generator=torch.Generator().manual_seed(0)).double()

    def total(params: Tensor) -> Tensor:
        return (weights * mechanism.apply(images.clone(), params.clone())).mean()

    require(total(params).isfinite(), "The output itself is not finite.")
    with torch.enable_grad():
        gradient = torch.autograd.grad(total(params.requires_grad_()), params)[0][0]
    for p, slope, axis in zip(space, gradient, torch.eye(len(space)).double(), strict=True):
        span = (p.high - p.low) or 1
        ahead, behind = (total(params.detach() + sign * 1e-7 * span * axis) for sign in (1, -1))
        difference = (ahead - behind) / (2e-7 * span)
        require(
            (slope - difference).abs() <= 0.02 * difference.abs() + 1e-3 / span,
            f"For {p.name!r} the gradient is {slope:.4g} and the difference {difference:.4g}.",
        )


@LAWS.add()
def takes_any_image(mechanism: Mechanism) -> None:
    """Odd, non-square and colour images work."""
    shapes = [(1, 16, 16), (1, 15, 15), (1, 12, 21), (1, 21, 12), (3, 16, 16), (3, 33, 20)]

    def holds(picture: Picture) -> None:
        images = picture.render(2)
        out = mechanism.apply(images, mechanism.sample(2, torch.Generator(), min(picture.shape)))
        require(out.shape == images.shape, f"The shape became {tuple(out.shape)}.")

    for_all(st.sampled_from([Picture("noise", *shape) for shape in shapes]), holds)


@LAWS.add()
def each_parameter_shows(mechanism: Mechanism) -> None:
    """Moving any one parameter across its range changes the image visibly."""
    space, images = mechanism.space, Picture("noise", channels=3).render(8)
    for index, parameter in enumerate(space):
        ends = []
        for place in (0.1, 0.45, 0.9):
            unit = sobol(len(images), len(space)).index_fill(1, torch.tensor(index), place)
            ends.append(mechanism.apply(images.clone(), space.from_unit(unit)))
        change = float(torch.stack(ends).diff(dim=0).abs().max())
        is_fixed = parameter.low == parameter.high
        require(is_fixed or change >= 2 / 255, f"{parameter.name!r} changes it by {change:.2g}.")


def _require_alike(
    mechanism: Mechanism, route: Callable[[Tensor], Tensor], images: Tensor, wanted: Tensor
) -> None:
    """Compare loosely, and only where the route kept the image in the frame."""
    flat = route(torch.full_like(images, 0.3))
    kept = (flat >= 0.99 * flat.max()) | mechanism.in_place
    gap = float(((route(images) - wanted).abs() * kept).sum() / kept.sum())
    require(gap <= _LOOSE, f"They differ by {gap:.3f} on average.")


@LAWS.add(lambda mechanism: mechanism.invertible)
@_for_cases(**_SMOOTH)
def unapply_undoes_apply(mechanism: Mechanism, case: Case) -> None:
    """`unapply` with the same parameters brings the image back."""

    def round_trip(images: Tensor) -> Tensor:
        return mechanism.unapply(mechanism.apply(images, case.params), case.params)

    _require_alike(mechanism, round_trip, case.images, case.images)


@LAWS.add(lambda mechanism: type(mechanism).combine is not Mechanism.combine)
@_for_cases(count=2, **_SMOOTH)
def combine_equals_both(mechanism: Mechanism, case: Case) -> None:
    """The combined parameters do what the first and then the second do."""
    first, second = case.params.split(1)
    both, images = mechanism.combine(first, second), case.images[:1]
    if geometry := geometry_of(mechanism):
        product = geometry.matrix(second) @ geometry.matrix(first)
        require_close(geometry.matrix(both), product, "The matrix is not the product")

    def in_turn(images: Tensor) -> Tensor:
        return mechanism.apply(mechanism.apply(images, first), second)

    _require_alike(mechanism, in_turn, images, mechanism.apply(images.clone(), both))


@LAWS.add(lambda mechanism: any(p.period for p in mechanism.space))
@_for_cases(**_SMOOTH)
def repeats_each_period(mechanism: Mechanism, case: Case) -> None:
    """Adding its period to a parameter changes nothing."""
    for step in torch.tensor([p.period or 0.0 for p in mechanism.space]).diag():
        later = mechanism.apply(case.images, case.params + step)
        require_close(later, mechanism.apply(case.images, case.params), "A period on", 1e-3)


def _spot(shape: Shape, centre: Tensor) -> Tensor:
    points = pixel_centres(shape, shape, centre.device)[:2]
    return 0.5 * torch.exp(-(points - centre[:, None]).square().sum(0) / 4).view(1, 1, *shape)


def _centroid(image: Tensor) -> Tensor:
    """Of whatever stands out from the image's usual tone."""
    mass = (image - image.median()).abs().flatten()
    return pixel_centres(shape_of(image), shape_of(image), image.device)[:2] @ mass / mass.sum()


def _require_spot_moves(mechanism: Mechanism, matrix: Callable[[Tensor], Tensor]) -> None:
    def holds(values: dict[str, float]) -> None:
        params = torch.tensor([list(values.values())])
        for start in torch.tensor([[4.0, -2.0, 1.0], [-3.0, -5.0, 1.0]]):
            x, y, depth = matrix(params)[0] @ start
            wanted = torch.stack([x, y]) / depth
            found = _centroid(mechanism.apply(_spot((96, 96), start[:2]), params))
            require(
                wanted.abs().max() > 36 or (found - wanted).norm() <= 0.25,
                f"A spot at {start[:2].tolist()} went to {found.tolist()}, not {wanted.tolist()}.",
            )

    for_all(named_parameters(mechanism), holds)


@LAWS.add(geometry_of)
def matrix_agrees_with_pixels(mechanism: Mechanism) -> None:
    """A spot goes where the matrix says."""
    geometry = geometry_of(mechanism)
    assert geometry is not None
    _require_spot_moves(mechanism, geometry.matrix)


@LAWS.add(lambda mechanism: mechanism.in_place)
def in_place_moves_nothing(mechanism: Mechanism) -> None:
    """A spot stays where it is."""
    _require_spot_moves(mechanism, lambda _: torch.eye(3)[None])


@LAWS.add(lambda m: geometry_of(m) or any("pixels" in p.unit for p in m.space))
@_for_cases(**_SMOOTH)
def same_at_another_resolution(mechanism: Mechanism, case: Case) -> None:
    """At twice the size, with parameters in pixels doubled, the picture is the same."""
    gap = resolution_gap(mechanism, case.images, case.params)
    require(gap <= RESOLUTION_TOLERANCE, f"They differ by {gap:.3f} on average. Check each `unit`.")
