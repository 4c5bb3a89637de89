"""Apple's arithmetic kernels, which broadcast by strides instead of by shapes."""

import functools
from collections.abc import Callable
from typing import ClassVar, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._ops import arithmetic as functional
from ._immutable import ImmutablePytree, checked_gradient

FLT_MAX = float(np.finfo(np.float32).max)

_SIDES = ("primary", "secondary")
_STRIDES = {"stride_in_pixels_y": 1, "stride_in_pixels_x": 2, "stride_in_feature_channels": 3}


class ArithmeticOptions(TypedDict, total=False):
    """The keywords of the arithmetic kernels and nodes. See `Add`."""

    primary_scale: float
    secondary_scale: float
    bias: float
    minimum_value: float
    maximum_value: float
    primary_stride_in_pixels_x: int
    primary_stride_in_pixels_y: int
    primary_stride_in_feature_channels: int
    secondary_stride_in_pixels_x: int
    secondary_stride_in_pixels_y: int
    secondary_stride_in_feature_channels: int


DEFAULTS: dict[str, float] = dict.fromkeys(ArithmeticOptions.__annotations__, 1) | dict(
    bias=0.0, minimum_value=-FLT_MAX, maximum_value=FLT_MAX
)


class Arithmetic(ImmutablePytree):
    """The base of the four arithmetic kernels."""

    _STATIC = (*DEFAULTS, "backend")
    _function: ClassVar[Callable[..., jax.Array]]

    primary_scale: float
    secondary_scale: float
    bias: float
    minimum_value: float
    maximum_value: float

    def __init__(self, *, backend: str | None = None, **options: Unpack[ArithmeticOptions]) -> None:
        """`clamp((primary_scale * primary) OP (secondary_scale * secondary) + bias)`.

        The scales default to 1 and the bias to 0. `minimum_value` and `maximum_value` default to
        -FLT_MAX and FLT_MAX, which mean no limit. Strides such as `primary_stride_in_pixels_x`
        default to 1, and a stride of 0 broadcasts the operand's first entry along that axis.
        """
        vars(self).update(DEFAULTS | dict(options))
        self.backend = backend

    def _validate(self) -> None:
        check = self._check
        for name, default in DEFAULTS.items():
            value = getattr(self, name)
            if "stride" in name:
                value = check.integer(name, value)
                if value not in (0, 1):
                    raise check.value_error(f"{name} must be 0, to broadcast, or 1; got {value}")
            elif name.endswith("_value"):
                value = check.limit(name, default if value is None else value)
            else:
                value = check.number(name, value)
            setattr(self, name, value)
        if self.minimum_value > self.maximum_value:
            raise check.value_error(
                f"minimum_value must not exceed maximum_value; got {self.minimum_value} and "
                f"{self.maximum_value}"
            )

    def _result_shape(self, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """Each axis has the size of an operand whose stride is 1, or else the primary's."""
        both = f"got shapes {shapes[0]} and {shapes[1]}"
        if shapes[0] == shapes[1] and not any(map(self._broadcast_axes, _SIDES)):
            return shapes[0]
        if any(len(shape) != 4 for shape in shapes) or shapes[0][0] != shapes[1][0]:
            raise self._check.value_error(
                "the sources must have the axes (images, height, width, channels) and equally "
                f"many images; {both}"
            )
        result = list(shapes[0])
        for stride, axis in _STRIDES.items():
            strides = [getattr(self, f"{side}_{stride}") for side in _SIDES]
            sizes = [shape[axis] for shape in shapes]
            if all(strides) and sizes[0] != sizes[1]:
                raise self._check.value_error(
                    f"the sources must have one size along an axis where both strides are 1; {both}"
                    f". To broadcast, set {_SIDES[sizes[1] < sizes[0]]}_{stride}=0."
                )
            result[axis] = sizes[strides[1]]
        return tuple(result)

    def _broadcast_axes(self, side: str) -> list[int]:
        return [axis for stride, axis in _STRIDES.items() if not getattr(self, f"{side}_{stride}")]

    def __call__(self, primary: ArrayLike, secondary: ArrayLike) -> jax.Array:
        """Computes the result, broadcasting each operand along the axes where its stride is 0."""
        operands = list(map(self._check.floating, _SIDES, (primary, secondary)))
        shape = self._result_shape(*(operand.shape for operand in operands))
        for index, side in enumerate(_SIDES):
            for axis in self._broadcast_axes(side):
                operands[index] = jax.lax.slice_in_dim(operands[index], 0, 1, axis=axis)
        result = type(self)._function(
            *operands,
            primary_scale=self.primary_scale,
            secondary_scale=self.secondary_scale,
            bias=self.bias,
            minimum=None if self.minimum_value == -FLT_MAX else self.minimum_value,
            maximum=None if self.maximum_value == FLT_MAX else self.maximum_value,
            backend=self.backend,
        )
        return jnp.broadcast_to(result, shape)

    def gradient(
        self,
        gradient: ArrayLike,
        primary: ArrayLike,
        secondary: ArrayLike,
        *,
        is_secondary_source_filter: bool = False,
    ) -> jax.Array:
        """Returns the gradient with respect to one operand, summed over its broadcast axes."""
        operands = tuple(map(self._check.floating, _SIDES, (primary, secondary)))
        shape = self._result_shape(*(operand.shape for operand in operands))
        dz = checked_gradient(self._check, gradient, shape, "result")
        kernel = self._with(backend=self._check.backend_name(self.backend))
        return _vjp(kernel, bool(is_secondary_source_filter), dz, operands)


@functools.partial(jax.jit, static_argnums=1)
def _vjp(
    kernel: Arithmetic, is_secondary: bool, dz: jax.Array, operands: tuple[jax.Array, ...]
) -> jax.Array:
    def of_one(x: jax.Array) -> jax.Array:
        return kernel(operands[0], x) if is_secondary else kernel(x, operands[1])

    # Only the result's dtype is used, so jit removes the forward kernel.
    result, pullback = jax.vjp(of_one, operands[is_secondary])
    return pullback(dz.astype(result.dtype))[0]


class Add(Arithmetic):
    """MPSCNNAdd and its gradient kernel."""

    _function = functional.add


class Subtract(Arithmetic):
    """MPSCNNSubtract and its gradient kernel."""

    _function = functional.subtract


class Multiply(Arithmetic):
    """MPSCNNMultiply and its gradient kernel."""

    _function = functional.multiply


class Divide(Arithmetic):
    """MPSCNNDivide, with the gradient that MPS lacks."""

    _function = functional.divide
