"""Runs the norms' forward and backward kernels separately, as MPS does. Channels are last.

In `jaxmps.batch_norm` and the other functions, autodiff launches these kernels. Gradients here are
never summed over shard_map's axes: as in MPS, a state covers only the images that it has seen.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from .._backends.choice import Request
from .._checks import Checker
from .._jax.arrays import required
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
from .._ops.norm.moments import Moments, reported
from .._ops.norm.spec import NormInputs, NormKeywords, NormSpec, ReluMask, count_type, parse
from ._immutable import ArrayTree
from ._norm_kernel import NormKernel

ImagesSaved = tuple[Moments, ReluMask]

_Pass = TypeVar("_Pass", bound=Callable[..., object])


class Setup(NamedTuple):
    spec: NormSpec
    backend: Request


def prepare(
    check: Checker,
    kernel: NormKernel,
    x: jax.Array,
    groups: int | None = None,
    **statistics: jax.Array,
) -> tuple[Setup, NormInputs]:
    """Parses the arguments. With `groups` each image is normalised separately."""
    keywords = NormKeywords(kernel.epsilon, -1, getattr(kernel, "activation", None))
    spec, inputs = parse(
        check, x, dict(gamma=kernel.gamma, beta=kernel.beta, **statistics), keywords
    )
    elements = math.prod(x.shape[:-1])
    if groups is not None:
        size = x.shape[-1] // groups
        elements = math.prod(x.shape[1:-1]) * size
        spec = dataclasses.replace(spec, channel_axis=x.ndim - 2, group_size=size)
    spec = dataclasses.replace(spec, count_dtype=count_type(check, elements))
    return Setup(spec, check.backend(kernel.backend)), inputs


def _pass(function: _Pass) -> _Pass:
    """Compiles a pass. Under shard_map, its operands must all vary over the same axes."""

    @functools.wraps(function)
    def run(setup: Setup, *operands: ArrayTree) -> object:
        return function(setup, *vary_together(operands))

    return cast(_Pass, jax.jit(run, static_argnums=0))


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
    setup: Setup, inputs: NormInputs, dy: jax.Array, shares: tuple[jax.Array, ...] | None
) -> jax.Array:
    """`shares` has the gradients of mean, variance and gamma per element, or is None if fixed."""
    if shares is None:
        return _backward(Normalize(setup.spec), setup.backend, inputs, None, ("x",), dy)["x"]
    # The caller has divided by the count, which over many parts may overflow the kernel's integer.
    inputs = inputs._replace(count=jnp.ones(required(inputs.mean).shape, setup.spec.count_dtype))
    dmean, dvariance, dgamma = (share.astype(setup.spec.real) for share in shares)
    # Where dvariance overflows or underflows, the standard deviation's gradient is used instead.
    ddeviation = -(required(inputs.gamma) / deviation_of(setup.spec, inputs)) * dgamma
    in_range = jnp.isfinite(dvariance) & (abs(dvariance) >= jnp.finfo(dvariance.dtype).tiny)
    cotangents: tuple[jax.Array | None, ...] = (
        dy,
        dmean,
        jnp.where(in_range, dvariance, 0),
        jnp.where(in_range, 0, ddeviation),
    )
    operation = NormalizeAndContribute(setup.spec)
    return _backward(operation, setup.backend, inputs, None, ("x",), cotangents)["x"]


@_pass
def normalize_images(setup: Setup, inputs: NormInputs) -> tuple[jax.Array, ImagesSaved]:
    """Returns the result, and the saved values that `image_gradients` needs."""
    each = functools.partial(apply_and_save, NormalizeImage(setup.spec), backend=setup.backend)
    return jax.vmap(each, (inputs.mapped_axes("x"),))(inputs)


@_pass
def image_gradients(
    setup: Setup, inputs: NormInputs, saved: ImagesSaved, dy: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the gradient of x, and the gradients of gamma and beta for each image."""

    def each(inputs: NormInputs, saved: ImagesSaved, dy: jax.Array) -> tuple[jax.Array, ...]:
        wanted = ("x", "gamma", "beta")
        found = _backward(NormalizeImage(setup.spec), setup.backend, inputs, saved, wanted, dy)
        return tuple(found[name] for name in wanted)

    return jax.vmap(each, (inputs.mapped_axes("x"), 0, 0))(
        inputs, *batched_like((saved, dy), inputs.x)
    )
