"""What describes a norm: its static options, and its arrays."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from ..activation import PIECEWISE_LINEAR
from .statistics import OVERFLOW_MARK, Moments, VarianceOptions

# A bit for each element, if any are saved: whether the activation's derivative there is 1.
ReluMask = jax.Array | None


class NormInputs(NamedTuple):
    """Most operations use only some."""

    x: jax.Array
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    residual: jax.Array | None = None
    mask: jax.Array | None = None  # of x's rank
    mean: jax.Array | None = None
    variance: jax.Array | None = None
    count: jax.Array | None = None  # type: ignore[assignment]
    # sqrt(variance + epsilon). If it is given, derivatives go through it and not the variance,
    # whose gradient is smaller by another such factor and can underflow.
    deviation: jax.Array | None = None
    shift: jax.Array | None = None  # see shifted.py

    @property
    def has_mask_per_example(self) -> bool:
        return self.mask is not None and self.mask.shape[0] != 1

    @property
    def per_example(self) -> list[str]:
        """The parameters and statistics that are (N, C)."""
        names = ("gamma", "beta", "mean", "variance", "shift")
        return [name for name in names if np.ndim(getattr(self, name)) == 2]

    @property
    def moments(self) -> Moments:
        return Moments(*map(required, (self.mean, self.variance, self.count)))

    def with_moments(self, moments: Moments) -> "NormInputs":
        return self._replace(**moments._asdict())

    def mapped_axes(self, *names: str) -> object:
        """`in_axes` for a vmap over axis 0 of the named inputs."""
        return NormInputs._make(0 if name in names else None for name in self._fields)


def required(array: jax.Array | None) -> jax.Array:
    """An input that the operation at hand always has."""
    assert array is not None
    return array


@dataclasses.dataclass(frozen=True)
class NormSpec:
    channel_axis: int  # not negative
    real: np.dtype  # of the arithmetic, the parameters and the statistics
    dtype: np.dtype  # of the result
    epsilon: float = 0.0
    activation: str = "identity"
    negative_slope: float = 0.0
    group_size: int = 1
    count_dtype: np.dtype = dataclasses.field(default=np.dtype("int32"))
    elements: int = 0  # in one statistic of a batch norm, over any named axes too
    # The ReLU mask's second axis joins all of x's but the first, so it cannot be sharded alike.
    allows_relu_mask: bool = True
    has_given_variance: bool = False  # from the caller, and not measured

    @property
    def variance_options(self) -> VarianceOptions:
        return VarianceOptions(
            self.epsilon, -math.inf if self.has_given_variance else OVERFLOW_MARK
        )

    def relu_mask_shape(self, shape: tuple[int, ...], has_residual: bool) -> tuple[int, int] | None:
        """The shape of the ReLU mask for an x of this shape. It saves reading the residual again.

        This must not depend on the backend: the two passes could be lowered for different ones.
        """
        if not (has_residual and self.allows_relu_mask) or self.activation not in PIECEWISE_LINEAR:
            return None
        inner = math.prod(shape[self.channel_axis + 1 :])
        run, rest = shape[self.channel_axis] if inner == 1 else inner, math.prod(shape[1:])
        if self.real != "float32" or not all(
            isinstance(n, int) and n % 8 == 0 for n in (run, rest)
        ):
            return None
        return shape[0], rest // 8
