"""The public batch, instance and group norm."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ... import _policy
from ..._backends.choice import Request
from ..._checks import Checker
from ..._jax.arrays import required
from ..._jax.derivatives import apply
from ..._jax.sharding import batched_like, replicated, spec_of
from ..._plan.device import is_static
from ..activation import Activation
from . import named_axes
from .channel_operations import (
    Normalize,
    NormalizeBatch,
    NormalizeImage,
    NormalizeShiftedImage,
    with_shift_added,
)
from .moments import Moments, reported
from .named_axes import Shards
from .row_norms import RowNorm
from .spec import (
    NormInputs,
    NormKeywords,
    NormSpec,
    RowInputs,
    RowNormSpec,
    channel_divisor,
    count_type,
    parse,
)

UNBOUND_ADVICE = "Under plain jit leave it out: the statistics already cover every device."
_EXAMPLES = "jaxmps_examples"  # the name of the vmap axis in `_map_examples`

_Result = TypeVar("_Result")


def _suits_rows(spec: NormSpec, backend: Request, inputs: NormInputs) -> bool:
    shape, axis = inputs.x.shape, spec.channel_axis
    if inputs.mask is not None or inputs.residual is not None or inputs.per_example:
        return False
    if not is_static(shape) or any(spec_of(inputs.x)[1:]):
        return False
    before, after = math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])
    has_rows = before * after * spec.group_size > 1 and inputs.x.size > 0
    return has_rows and _policy.runs_as_rows(backend, shape[0], before * after, before == 1)


def _normalize_as_rows(spec: NormSpec, backend: Request, inputs: NormInputs) -> jax.Array:
    """Runs instance or group norm of small images as a layer norm, with a row for each group.

    The image kernels store several numbers for each channel of each image, which can be more than
    a small image holds. They also load each plane separately, which is slow if it is unaligned.
    """
    x, axis = inputs.x, spec.channel_axis
    before, groups = math.prod(x.shape[1:axis]), x.shape[axis] // spec.group_size

    def by_group(images: jax.Array) -> jax.Array:
        parts = images.reshape(len(images), before, groups, -1)
        return parts.swapaxes(1, 2).reshape(len(images), groups, -1)

    def per_element(parameter: jax.Array | None) -> jax.Array:
        along = jnp.expand_dims(required(parameter), [i for i in range(x.ndim) if i != axis])
        return by_group(jnp.broadcast_to(along, (1, *x.shape[1:])))

    rows = RowInputs(by_group(x), gamma=per_element(inputs.gamma), beta=per_element(inputs.beta))
    options = RowNormSpec(spec.real, spec.dtype, spec.epsilon, spec.activation, spec.negative_slope)
    y = apply(RowNorm(options), rows, backend).y
    return y.reshape(len(x), groups, before, -1).swapaxes(1, 2).reshape(x.shape)


def _map_examples(
    function: Callable[[NormInputs], _Result],
    inputs: NormInputs,
    out_axes: int | tuple[int, None] = 0,
) -> _Result:
    """Applies the function to each example, with a vmap over the inputs that have a batch axis."""
    mapped = ["x", "residual", *inputs.per_example]
    if inputs.mask is not None and inputs.mask.shape[0] != 1:
        mapped.append("mask")
    elif inputs.mask is not None:
        inputs = inputs._replace(mask=inputs.mask[0])
    inputs = inputs._replace(**batched_like({n: getattr(inputs, n) for n in mapped}, inputs.x))
    return jax.vmap(function, (inputs.mapped_axes(*mapped),), out_axes, _EXAMPLES)(inputs)


def _for_one_example(spec: NormSpec) -> NormSpec:
    return dataclasses.replace(spec, channel_axis=spec.channel_axis - 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _batch_norm(
    spec: NormSpec, shards: Shards, backend: Request, inputs: NormInputs
) -> tuple[jax.Array, Moments]:
    if inputs.per_example:
        spanned = Shards((*shards.axis_name, _EXAMPLES))
        one = functools.partial(named_axes.train, _for_one_example(spec), spanned, backend)
        y, moments = _map_examples(one, inputs, out_axes=(0, None))
    elif shards.axis_name:
        y, moments = named_axes.train(spec, shards, backend, inputs)
    else:
        y, moments = apply(NormalizeBatch(spec), inputs, backend)
    return y, replicated(reported(moments))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _batch_norm_inference(spec: NormSpec, backend: Request, inputs: NormInputs) -> jax.Array:
    if not inputs.per_example:
        return apply(Normalize(spec), inputs, backend)
    one = functools.partial(apply, Normalize(_for_one_example(spec)), backend=backend)
    return _map_examples(one, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _image_norm(spec: NormSpec, backend: Request, inputs: NormInputs) -> jax.Array:
    if inputs.shift is not None:
        as_rows = _suits_rows(spec, backend, inputs._replace(shift=None))
        if as_rows or not _policy.fuses_shift(spec.group_size):
            inputs = with_shift_added(spec, inputs)
    if _suits_rows(spec, backend, inputs):
        return _normalize_as_rows(spec, backend, inputs)
    operation = NormalizeImage if inputs.shift is None else NormalizeShiftedImage
    one = functools.partial(apply, operation(_for_one_example(spec)), backend=backend)  # type: ignore[misc]
    return _map_examples(one, inputs)


def norm_over_shards(
    check: Checker, spec: NormSpec, inputs: NormInputs, shards: Shards, backend: str | None
) -> tuple[jax.Array, Moments]:
    """Runs batch norm on parsed arguments. With named axes, the spec may also have groups."""
    others = [size for axis, size in enumerate(inputs.x.shape) if axis != spec.channel_axis]
    elements = math.prod([*others, *map(lax.axis_size, shards.axis_name), spec.group_size])
    spec = dataclasses.replace(spec, count_dtype=count_type(check, elements), elements=elements)
    return _batch_norm(spec, shards, check.backend(backend), inputs)


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis_name: Hashable | None = None,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, Moments]:
    """Normalises each channel by its statistics over the batch, as in training.

    `y = activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta + residual)`

    Pass the activation and the residual here instead of applying them afterwards: XLA cannot fuse
    anything into a custom call, so they would each cost another pass over memory.

    Args:
        x: Two or more axes.
        gamma: One number per channel; by default 1. It may also come in a shape that broadcasts to
            x, such as (1, 1, 1, C), or (N, 1, 1, C) to differ by example.
        beta: Likewise; by default 0.
        axis_name: One or a tuple of shard_map or vmap axes that the statistics also span.
        epsilon: Added to the variance, inside the root.
        channel_axis: Statistics are taken over every other axis.
        activation: "relu", "relu6", "leaky_relu", ("leaky_relu", slope), "silu" or "swish", "gelu",
            "gelu_exact" or "hard_swish", each as in `jax.nn`; or that function itself.
        residual: Has x's shape, and is added before the activation.
        mask: Broadcasts to x. False leaves an element out of the statistics, whatever it holds;
            it is still normalised, as in flax.
        dtype: The result's dtype; by default x's.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        `y`, and the batch's `Moments`, from which the caller updates running statistics. The
        variance is biased, as in flax.
    """
    check = Checker("batch_norm")
    keywords = NormKeywords(epsilon, channel_axis, activation, residual, mask, dtype, backend)
    spec, inputs = parse(check, x, dict(gamma=gamma, beta=beta), keywords)
    shards = Shards(check.named_axes(axis_name, UNBOUND_ADVICE))
    return norm_over_shards(check, spec, inputs, shards, backend)


def batch_norm_inference(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    mean: ArrayLike,
    variance: ArrayLike,
    *,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`batch_norm` with given statistics, one per channel. Differentiable in all six arrays.

    `mask` does not change y. It declares that x has padding, which may hold NaN: an element whose
    cotangent is zero then adds nothing to any gradient.
    """
    check = Checker("batch_norm_inference")
    keywords = NormKeywords(epsilon, channel_axis, activation, residual, mask, dtype, backend)
    vectors = dict(gamma=gamma, beta=beta, mean=mean, variance=variance)
    spec, inputs = parse(check, x, vectors, keywords)
    return _batch_norm_inference(spec, check.backend(backend), inputs)


def _normalize_images(
    check: Checker,
    x: ArrayLike,
    vectors: Mapping[str, ArrayLike | None],
    keywords: NormKeywords,
    num_groups: int | None = None,
) -> jax.Array:
    spec, inputs = parse(check, x, vectors, keywords, per_image=True)
    channels = inputs.x.shape[spec.channel_axis]
    group_size = 1
    if num_groups is not None:
        group_size = max(1, channels // channel_divisor(check, "num_groups", num_groups, channels))
    elements = math.prod(inputs.x.shape[1:]) // max(channels, 1) * group_size
    spec = dataclasses.replace(spec, group_size=group_size, count_dtype=count_type(check, elements))
    return _image_norm(spec, check.backend(keywords.backend), inputs)


def instance_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Normalises each channel of each image by its own statistics. Axis 0 is the batch.

    gamma and beta have shape (C,), or (N, C) to differ by image. The formula and the other
    arguments are those of `batch_norm`. flax's layer defaults to an epsilon of 1e-6.
    """
    keywords = NormKeywords(epsilon, channel_axis, activation, residual, mask, dtype, backend)
    return _normalize_images(Checker("instance_norm"), x, dict(gamma=gamma, beta=beta), keywords)


def group_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Normalises each group of adjacent channels of each image. Axis 0 is the batch.

    `num_groups` must divide the channels. gamma and beta have shape (C,), or (N, C) to differ by
    image. The formula and the other arguments are those of `batch_norm`. flax's layer defaults to
    an epsilon of 1e-6.
    """
    check = Checker("group_norm")
    keywords = NormKeywords(epsilon, channel_axis, activation, residual, mask, dtype, backend)
    groups = check.integer("num_groups", num_groups)
    return _normalize_images(check, x, dict(gamma=gamma, beta=beta), keywords, groups)


def shifted_group_norm(
    x: jax.Array,
    gamma: jax.Array | None = None,
    beta: jax.Array | None = None,
    *,
    shift: jax.Array,
    num_groups: int,
    **keywords: object,
) -> jax.Array:
    """`group_norm(x + shift, ...)` without a mask. The shift has a shape that gamma could have."""
    given = NormKeywords(mask=None, **keywords)  # type: ignore[arg-type]
    vectors = dict(gamma=gamma, beta=beta, shift=shift)
    return _normalize_images(Checker("group_norm"), x, vectors, given, num_groups)
