"""Checks a norm's arguments, and splits them into a hashable spec and a named tuple of arrays."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..._checks import Checker, compute_dtype
from ..._jax.arrays import present, required
from ..._jax.sharding import spec_of
from ..activation import PIECEWISE_LINEAR, Activation, activated, parse_activation
from .moments import OVERFLOW_MARK, Moments, VarianceOptions

_Shape = tuple[int, ...]

# One bit for each element, set where the activation's derivative is 1. None if it is not saved.
ReluMask = jax.Array | None


class NormKeywords(NamedTuple):
    """The keywords of the channel norms, as the user gave them."""

    epsilon: float = 1e-5
    channel_axis: int = -1
    activation: Activation = None
    residual: ArrayLike | None = None
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    backend: str | None = None


class RowKeywords(NamedTuple):
    """The keywords of the row norms other than `axis`, as the user gave them."""

    epsilon: float
    gamma_offset: float
    activation: Activation
    mask: ArrayLike | None
    dtype: DTypeLike | None
    backend: str | None


@dataclasses.dataclass(frozen=True)
class _SharedSpec:
    real: np.dtype  # the dtype of the arithmetic, the parameters and the statistics
    dtype: np.dtype  # the dtype of y
    epsilon: float
    activation: str
    negative_slope: float

    def activated(self, z: jax.Array) -> jax.Array:
        """Applies the activation, and rounds to y's dtype."""
        return activated(self.activation, self.negative_slope, z).astype(self.dtype)


def _parse_shared(
    check: Checker, keywords: NormKeywords | RowKeywords, x: np.dtype, *others: jax.Array | None
) -> tuple[np.dtype, np.dtype, float, str, float]:
    """Returns the fields of `_SharedSpec`, given x's dtype and the other float arrays."""
    dtype = x if keywords.dtype is None else check.dtype("dtype", keywords.dtype)
    real = compute_dtype(x, dtype, *others)
    epsilon = check.number("epsilon", keywords.epsilon, low=0)
    return real, dtype, epsilon, *parse_activation(check, keywords.activation)


@dataclasses.dataclass(frozen=True)
class NormSpec(_SharedSpec):
    """The static options of a channel norm."""

    channel_axis: int  # never negative
    # The ReLU mask flattens all of x's axes but the first, so none of those may be sharded.
    allows_relu_mask: bool
    has_given_variance: bool  # whether the caller passed the variance, as in inference
    group_size: int = 1  # how many adjacent channels share their statistics
    count_dtype: np.dtype = dataclasses.field(default=np.dtype("int32"))
    elements: int = 0  # how many one statistic of a batch norm covers, across named axes too

    @property
    def variance_options(self) -> VarianceOptions:
        mark = -math.inf if self.has_given_variance else OVERFLOW_MARK
        return VarianceOptions(self.epsilon, mark)

    def relu_mask_shape(self, shape: _Shape, has_residual: bool) -> tuple[int, int] | None:
        """The mask is saved only where it spares the backward pass from reading the residual.

        This must not depend on the backend: the two passes could be lowered for different ones.
        """
        if not (has_residual and self.allows_relu_mask) or self.activation not in PIECEWISE_LINEAR:
            return None
        inner = math.prod(shape[self.channel_axis + 1 :])
        run, rest = shape[self.channel_axis] if inner == 1 else inner, math.prod(shape[1:])
        fills_bytes = all(isinstance(n, int) and n % 8 == 0 for n in (run, rest))
        return (shape[0], rest // 8) if fills_bytes and self.real == "float32" else None


class NormInputs(NamedTuple):
    """The arrays of a channel norm. Most operations use only some of them."""

    x: jax.Array
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    residual: jax.Array | None = None
    mask: jax.Array | None = None  # has x's rank
    mean: jax.Array | None = None
    variance: jax.Array | None = None
    count: jax.Array | None = None  # type: ignore[assignment]
    # sqrt(variance + epsilon). If it is given, derivatives go through it and not the variance,
    # whose gradient is smaller by another such factor and can underflow.
    deviation: jax.Array | None = None
    shift: jax.Array | None = None  # see `NormalizeShiftedImage`

    @property
    def per_example(self) -> list[str]:
        """The names of the parameters and statistics that have shape (N, C)."""
        names = ("gamma", "beta", "mean", "variance", "shift")
        return [name for name in names if np.ndim(getattr(self, name)) == 2]

    @property
    def moments(self) -> Moments:
        return Moments(*map(required, (self.mean, self.variance, self.count)))

    def with_moments(self, moments: Moments) -> "NormInputs":
        return self._replace(**moments._asdict())

    def mapped_axes(self, *names: str) -> tuple[int | None, ...]:
        """Returns `in_axes` for a vmap over axis 0 of the named inputs."""
        return NormInputs._make(0 if n in names else None for n in self._fields)  # type: ignore[return-value]


def count_type(check: Checker, elements: int) -> np.dtype:
    """Returns a dtype that can count the elements of one statistic."""
    if not isinstance(elements, int) or elements < 2**31:
        return np.dtype("int32")
    if elements < 2**32:
        return np.dtype("uint32")
    raise check.value_error(
        f"one statistic can cover at most 2^32 - 1 elements; got {elements}. Split x."
    )


def channel_divisor(check: Checker, name: str, value: object, channels: int) -> int:
    divisor = check.integer(name, value)
    if divisor < 1 or channels % divisor != 0:
        raise check.value_error(
            f"{name} must be a positive divisor of the {channels} channels; got {value}"
        )
    return divisor


def _from_broadcasting_shape(array: jax.Array, shape: _Shape, axis: int) -> jax.Array | None:
    """Reshapes to (C,) or (N, C). Returns None unless it broadcasts to x along those axes alone."""
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    allowed = [(1, size) if i in (0, axis) else (1,) for i, size in enumerate(shape)]
    if array.ndim > len(shape) or any(n not in allowed[i] for i, n in enumerate(padded)):
        return None
    if axis == 0 or padded[0] == 1:
        return jnp.broadcast_to(array.reshape(padded[axis]), shape[axis : axis + 1])
    return jnp.broadcast_to(array.reshape(padded[0], padded[axis]), (shape[0], shape[axis]))


def parse(
    check: Checker,
    x: ArrayLike,
    per_channel: Mapping[str, ArrayLike | None],
    keywords: NormKeywords,
    per_image: bool = False,
) -> tuple[NormSpec, NormInputs]:
    """Parses a channel norm's call. Each array of `per_channel` gets shape (C,) or (N, C)."""
    _, channel_axis, _, residual, mask, *_ = keywords
    x = check.floating("x", x)
    if x.ndim < 2:
        raise check.value_error(f"x must have at least 2 axes; got shape {x.shape}")
    axis = check.axis("channel_axis", channel_axis, x.shape)
    if per_image and axis == 0:
        raise check.value_error(
            f"channel_axis must be another axis than 0, the batch; got {channel_axis}"
        )

    channels = x.shape[axis]
    shapes = [(channels,), (x.shape[0], channels)] if per_image else [(channels,)]
    vectors: dict[str, jax.Array] = {}
    for name, value in per_channel.items():
        if value is None and name in ("gamma", "beta"):
            continue
        vector = check.floating(name, value)
        if vector.ndim != 0 and vector.shape not in shapes:
            if (squeezed := _from_broadcasting_shape(vector, x.shape, axis)) is None:
                raise check.value_error(
                    f"{name} must be a scalar, have shape {' or '.join(map(str, shapes))}, or "
                    f"broadcast to x along its channels and batch alone, for x of shape {x.shape} "
                    f"with channel_axis={channel_axis}; got shape {vector.shape}"
                )
            vector = squeezed
        vectors[name] = vector
    if residual is not None:
        residual = check.same_shape("residual", check.floating("residual", residual), x.shape)
    if mask is not None:
        mask = check.broadcasts("mask", check.boolean("mask", mask), x.shape, "x's shape")

    shared = _parse_shared(check, keywords, x.dtype, residual, *vectors.values())
    spec = NormSpec(*shared, axis, not any(spec_of(x)[1:]), "variance" in vectors)
    defaults = {"gamma": np.ones((), spec.real), "beta": np.zeros((), spec.real)}
    given: dict[str, jax.Array | np.ndarray] = {**defaults, **vectors}
    vectors = {
        name: jnp.broadcast_to(jnp.asarray(v, spec.real), v.shape or (channels,))
        for name, v in given.items()
    }
    if residual is not None and residual.dtype.itemsize > spec.real.itemsize:
        residual = residual.astype(spec.real)
    return spec, NormInputs(x=x.astype(x.dtype), residual=residual, mask=mask, **vectors)


@dataclasses.dataclass(frozen=True)
class RowNormSpec(_SharedSpec):
    centred: bool = True  # True for layer norm, and False for RMS norm
    returns_total: bool = False


class RowInputs(NamedTuple):
    """All have x's rank. The `ROW_PARAMETERS` have the compute dtype, and span a whole row."""

    x: jax.Array
    branch: jax.Array | None = None
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    mask: jax.Array | None = None
    # For `accelerate`: one number, without a derivative, that replaces the spec's epsilon.
    epsilon: jax.Array | None = None
    branch_bias: jax.Array | None = None
    branch_scale: jax.Array | None = None
    branch_mask: jax.Array | None = None

    @property
    def has_branch_parts(self) -> bool:
        return any(getattr(self, name) is not None for name in BRANCH_PARTS)


ROW_PARAMETERS = ("gamma", "beta", "branch_bias", "branch_scale")
BRANCH_PARTS = ("branch_bias", "branch_scale", "branch_mask")


class RowOutputs(NamedTuple):
    y: jax.Array
    total: jax.Array | None  # the sum of x and the branch, if there is one


class RowStatistics(NamedTuple):
    """What the forward pass saves for each row."""

    means: jax.Array | None  # only in layer norm
    rstds: jax.Array  # 1 / standard deviation
    counts: jax.Array | None  # only with a mask


def _with_rank(check: Checker, name: str, array: jax.Array, shape: _Shape) -> jax.Array:
    """Adds leading axes of size 1. `RowLayout` handles any broadcast, so none is materialised."""
    check.broadcasts(name, array, shape, "x's shape")
    return jnp.expand_dims(array, range(len(shape) - array.ndim))


def _row_parameter(
    check: Checker, name: str, array: jax.Array, shape: _Shape, axes: _Shape
) -> jax.Array:
    """Gives a parameter x's rank. A vector lies along the row, wherever its axes are."""
    if array.ndim != 1 or array.shape == (1,):
        return _with_rank(check, name, array, shape)
    along = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    if array.shape[0] == shape[axes[-1]]:
        return jnp.expand_dims(array, [axis for axis in range(len(shape)) if axis != axes[-1]])
    if array.shape[0] == math.prod(along):
        return array.reshape(along)
    raise check.value_error(
        f"{name} goes along axis if it is a vector, and must then have shape "
        f"({shape[axes[-1]]},), for x of shape {shape}; got shape {array.shape}"
    )


def parse_rows(
    check: Checker,
    centred: bool,
    x: jax.Array,
    others: Mapping[str, ArrayLike | None],
    axes: _Shape,
    keywords: RowKeywords,
) -> tuple[RowNormSpec, RowInputs]:
    """Parses a row norm's call. `others` has all arrays but x and mask. No axis is moved yet."""
    branch = None
    if "branch" in others:
        branch = check.same_shape("branch", check.floating("branch", others["branch"]), x.shape)
    length = math.prod(x.shape[axis] for axis in axes)
    if isinstance(length, int) and length >= 2**31:
        raise check.value_error(f"a row must have fewer than 2^31 elements; got {length}")
    parameters = {
        name: _row_parameter(check, name, check.floating(name, value), x.shape, axes)
        for name, value in present(others).items()
        if name in ROW_PARAMETERS
    }
    with jax.numpy_dtype_promotion("standard"):
        total = jnp.result_type(x, x if branch is None else branch)
    shared = _parse_shared(check, keywords, total, *parameters.values())
    spec = RowNormSpec(*shared, centred, returns_total=branch is not None)

    arrays = {name: array.astype(spec.real) for name, array in parameters.items()}
    if (offset := check.number("gamma_offset", keywords.gamma_offset)) and "gamma" in arrays:
        arrays["gamma"] += offset
    masks = present(dict(mask=keywords.mask, branch_mask=others.get("branch_mask")))
    for name, mask in masks.items():
        arrays[name] = _with_rank(check, name, check.boolean(name, mask), x.shape)
    # A weakly typed term takes the other's dtype.
    for name, term in present(dict(x=x, branch=branch)).items():
        arrays[name] = term.astype(total if term.weak_type else term.dtype)
    return spec, RowInputs(**arrays)
