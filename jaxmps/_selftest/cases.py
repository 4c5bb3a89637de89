"""Calls that between them reach every operation and every kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._ops.arithmetic import add, divide, multiply, subtract
from .._ops.loss.api import loss
from .._ops.loss.cross_entropy import cross_entropy
from .._ops.loss.head_api import linear_cross_entropy
from .._ops.norm.channel_api import (
    batch_norm,
    batch_norm_inference,
    group_norm,
    instance_norm,
    shifted_group_norm,
)
from .._ops.norm.row_api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from . import formulas

SIDE = CHANNELS = 32
# More than any device holds in one threadgroup.
_LONG_ROW = 20000

_SOFTMAX = "softmax_cross_entropy"
_OTHER_LOSSES = (
    "mean_absolute_error",
    "mean_squared_error",
    "sigmoid_cross_entropy",
    "categorical_cross_entropy",
    "hinge",
    "huber",
    "cosine_distance",
    "log",
    "kl_divergence",
)


class Case(NamedTuple):
    name: str
    function: Callable[..., jax.Array]  # of `backend`, and of arrays between 0 and 1
    shapes: Sequence[tuple[int, ...]]
    dtype: str = "float32"
    usual: Callable[..., jax.Array] | None = None  # the same as flax or optax computes it


def _batch_norm(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    residual: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    return batch_norm(x, gamma, beta, residual=residual, **options)[0]


def _shifted(
    x: jax.Array, gamma: jax.Array, beta: jax.Array, shift: jax.Array, backend: str
) -> jax.Array:
    return shifted_group_norm(x, gamma, beta, shift=shift, num_groups=8, backend=backend)


def _indices(positions: int, classes: int) -> jax.Array:
    return jnp.arange(positions) % classes


def _classify(logits: jax.Array, backend: str) -> jax.Array:
    """With the last class ruled out, since Metal's fast functions promise nothing for infinity."""
    labels = _indices(len(logits), logits.shape[1] - 1)
    return loss(logits.at[:, -1].set(-jnp.inf), labels, kind=_SOFTMAX, backend=backend)


def _of_indices(logits: jax.Array, backend: str) -> jax.Array:
    return cross_entropy(logits, _indices(*logits.shape), backend=backend)


def _add_and_normalize(
    norm: Callable[..., tuple[jax.Array, jax.Array]], *arrays: jax.Array, backend: str
) -> jax.Array:
    return jnp.subtract(*norm(*arrays, backend=backend))


def _capped(logits: jax.Array, backend: str) -> jax.Array:
    labels = _indices(*logits.shape)
    results = cross_entropy(
        logits, labels, z_loss=0.1, soft_cap=0.5, return_logsumexp=True, backend=backend
    )
    return jnp.add(*results)


def _head(hidden: jax.Array, kernel: jax.Array, backend: str) -> jax.Array:
    # A GPU's usual products keep only three digits of float32.
    with jax.default_matmul_precision("highest"):
        labels = _indices(len(hidden), kernel.shape[1])
        return linear_cross_entropy(hidden - 0.5, kernel - 0.5, labels, backend=backend)


def _square(x: jax.Array, backend: str) -> jax.Array:
    """One buffer in two slots, which the language specification frowns on."""
    return multiply(x, x, backend=backend)


def first_use_cases() -> list[Case]:
    """Small, with barriers, several launches in a call, and results that share a page."""
    # ReLU only on arrays so small that no element is within rounding of its kink.
    block = functools.partial(_batch_norm, activation="relu")
    return [
        Case("batch_norm, residual, relu", block, [(40, 24), (24,), (24,), (40, 24)]),
        Case("loss, class indices", _classify, [(7, 1001)]),
    ]


def _usual_batch_norm(*arrays: jax.Array) -> jax.Array:
    return jax.nn.silu(formulas.norm(*arrays, axes=(0, 1, 2)))


def _usual_instance_norm(*arrays: jax.Array) -> jax.Array:
    return jax.nn.gelu(formulas.norm(*arrays, axes=(2, 3), axis=1))


def _usual_cross_entropy(logits: jax.Array) -> jax.Array:
    return formulas.cross_entropy(logits, _indices(*logits.shape))


def _training_case(batch: int, dtype: str = "float32") -> Case:
    shapes = [(batch, SIDE, SIDE, CHANNELS), (CHANNELS,), (CHANNELS,)]
    function = functools.partial(_batch_norm, activation="silu")
    return Case(f"batch_norm, silu, {dtype}", function, shapes, dtype, _usual_batch_norm)


def all_cases(batch: int) -> list[Case]:
    images, vector = (batch, SIDE, SIDE, CHANNELS), (CHANNELS,)
    norm = [images, vector, vector]
    tokens, width = (batch * SIDE, SIDE * CHANNELS), (SIDE * CHANNELS,)
    planes = functools.partial(instance_norm, channel_axis=1, activation="gelu")
    groups = functools.partial(group_norm, num_groups=8)
    usual_layer_norm = functools.partial(formulas.norm, axes=(1,))
    usual_per_pixel = functools.partial(formulas.cross_entropy, axis=1)
    per_pixel = functools.partial(loss, kind=_SOFTMAX, channel_axis=1)
    arithmetic = dict(add=add, subtract=subtract, multiply=multiply, divide=divide)
    return [
        *first_use_cases(),
        *(_training_case(batch, dtype) for dtype in ("float32", "float16", "bfloat16")),
        Case(
            "batch_norm_inference",
            batch_norm_inference,
            [*norm, vector, vector],
            usual=formulas.frozen_norm,
        ),
        Case("instance_norm, channels first, gelu", planes, norm, usual=_usual_instance_norm),
        Case("group_norm", groups, norm, usual=functools.partial(formulas.group_norm, groups=8)),
        Case("group_norm, shifted", _shifted, [*norm, (batch, CHANNELS)]),
        Case("layer_norm", layer_norm, [tokens, width, width], usual=usual_layer_norm),
        Case("rms_norm", rms_norm, [tokens, width], usual=formulas.rms_norm),
        Case("rms_norm, long rows", rms_norm, [(batch, _LONG_ROW), (_LONG_ROW,)]),
        *(
            Case(f.__name__, functools.partial(_add_and_normalize, f), [tokens, tokens, width])
            for f in (add_layer_norm, add_rms_norm)
        ),
        Case("cross_entropy", _of_indices, [tokens], usual=_usual_cross_entropy),
        Case("cross_entropy, z-loss, soft cap", _capped, [tokens]),
        Case("linear_cross_entropy", _head, [(tokens[0], CHANNELS), (CHANNELS, 1001)]),
        *(
            Case(f"loss, {kind}", functools.partial(loss, kind=kind), [images, images])
            for kind in (_SOFTMAX, *_OTHER_LOSSES)
        ),
        Case("loss, classes first", per_pixel, [images, images], usual=usual_per_pixel),
        *(Case(name, function, [images, vector]) for name, function in arithmetic.items()),
        Case("multiply(x, x)", _square, [images]),
    ]
