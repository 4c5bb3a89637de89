"""The norms' kernels, one pass at a time, as MPS exposes them. Channels are last.

The functional interface leaves the order of these passes to autodiff. Gradients here are never
summed over shard_map's axes: as in MPS, a state describes the images that went through it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from .._backends.choice import Request
from .._checks import Checker
from .._jax.derivatives import apply, apply_and_save, tangent
from .._jax.operation import Gradients, Operation, Outputs, Saved
from .._jax.sharding import batched_like, replicated, sharded_like, vary_together
from .._ops.norm.channel_operations import (
    Measure,
    Normalize,
    NormalizeAndContribute,
    NormalizeImage,
)
from .._ops.norm.channel_reference import deviation_of
from .._ops.norm.channel_spec import NormInputs, NormSpec, ReluMask, count_type, parse, required
from .._ops.norm.moments import Moments, reported

ImagesSaved = tuple[Moments, ReluMask]

_More = ParamSpec("_More")
_Result = TypeVar("_Result")


class Setup(NamedTuple):
    spec: NormSpec
    backend: Request


def prepare(
    check: Checker, kernel: Any, x: jax.Array, groups: int | None = None, **statistics: object
) -> tuple[Setup, NormInputs]:
    """With `groups`, for a norm of each image on its own."""
    spec, inputs = parse(
        check,
        x,
        dict(gamma=kernel.gamma, beta=kernel.beta, **statistics),
        epsilon=kernel.epsilon,
        channel_axis=-1,
        activation=getattr(kernel, "activation", None),
        residual=None,
        mask=None,
        dtype=None,
    )
    elements = math.prod(x.shape[:-1])
    if groups is not None:
        size = x.shape[-1] // groups
        elements = math.prod(x.shape[1:-1]) * size
        spec = dataclasses.replace(spec, channel_axis=x.ndim - 2, group_size=size)
    spec = dataclasses.replace(spec, count_dtype=count_type(check, elements))
    return Setup(spec, check.backend(kernel.backend)), inputs


_Pass = Callable[Concatenate[Setup, NormInputs, _More], _Result]


def _pass(function: _Pass[_More, _Result]) -> _Pass[_More, _Result]:
    @functools.wraps(function)
    def run(setup: Setup, *operands: Any) -> _Result:
        return function(setup, *vary_together(operands))  # type: ignore[call-arg]

    return jax.jit(run, static_argnums=0)


def _backward(
    operation: Operation[NormInputs, Outputs, Saved],
    backend: Request,
    inputs: NormInputs,
    saved: Saved,
    wanted: tuple[str, ...],
    cotangents: Outputs,
) -> Gradients:
    """Runs the backward kernels alone, without the forward pass that `jax.vjp` would repeat."""
    varied = {name: getattr(inputs, name) for name in wanted}
    linear = functools.partial(tangent, operation, inputs, saved, backend=backend)
    cotangents = jax.tree.map(sharded_like, cotangents, jax.eval_shape(linear, varied))
    return jax.linear_transpose(linear, varied)(cotangents)[0]


@_pass
def measure(setup: Setup, inputs: NormInputs) -> Moments:
    return replicated(reported(apply(Measure(setup.spec), NormInputs(x=inputs.x), setup.backend)))


@_pass
def normalize(setup: Setup, inputs: NormInputs) -> jax.Array:
    return apply(Normalize(setup.spec), inputs, setup.backend)


@_pass
def channel_gradients(setup: Setup, inputs: NormInputs, dy: jax.Array) -> Gradients:
    wanted = ("gamma", "beta", "mean", "variance")
    return replicated(_backward(Normalize(setup.spec), setup.backend, inputs, None, wanted, dy))


@_pass
def source_gradient(
    setup: Setup, inputs: NormInputs, dy: jax.Array, feedback: tuple[jax.Array, ...] | None
) -> jax.Array:
    """`feedback` is the gradients of mean, variance and gamma over the count, or None if fixed."""
    if feedback is None:
        return _backward(Normalize(setup.spec), setup.backend, inputs, None, ("x",), dy)["x"]
    # The caller has divided, since a count over many parts may not fit the kernel's integer.
    inputs = inputs._replace(count=jnp.ones(required(inputs.mean).shape, setup.spec.count_dtype))
    by_mean, by_variance, by_gamma = (share.astype(setup.spec.real) for share in feedback)
    # Where the variance's gradient has left the range, gamma's still gives the deviation's.
    by_deviation = -(required(inputs.gamma) / deviation_of(setup.spec, inputs)) * by_gamma
    in_range = jnp.isfinite(by_variance) & (abs(by_variance) >= jnp.finfo(by_variance.dtype).tiny)
    cotangents: tuple[jax.Array | None, ...] = (
        dy,
        by_mean,
        jnp.where(in_range, by_variance, 0),
        jnp.where(in_range, 0, by_deviation),
    )
    operation = NormalizeAndContribute(setup.spec)
    return _backward(operation, setup.backend, inputs, None, ("x",), cotangents)["x"]


@_pass
def normalize_images(setup: Setup, inputs: NormInputs) -> tuple[jax.Array, ImagesSaved]:
    """The result, and what `image_gradients` needs saved."""
    each = functools.partial(apply_and_save, NormalizeImage(setup.spec), backend=setup.backend)
    return jax.vmap(each, (inputs.mapped_axes("x"),))(inputs)


@_pass
def image_gradients(
    setup: Setup, inputs: NormInputs, saved: ImagesSaved, dy: jax.Array
) -> tuple[jax.Array, ...]:
    """The gradient of x, and each image's of gamma and of beta."""

    def each(inputs: NormInputs, saved: ImagesSaved, dy: jax.Array) -> tuple[jax.Array, ...]:
        wanted = ("x", "gamma", "beta")
        found = _backward(NormalizeImage(setup.spec), setup.backend, inputs, saved, wanted, dy)
        return tuple(found[name] for name in wanted)

    return jax.vmap(each, (inputs.mapped_axes("x"), 0, 0))(
        inputs, *batched_like((saved, dy), inputs.x)
    )
