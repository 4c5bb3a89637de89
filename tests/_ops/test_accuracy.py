"""Sums of any length keep five digits, in every operation, layout and backend.

Each case has two kinds of data. Equal terms make roundings pile up instead of cancelling, and
terms that rise slowly move a softmax's maximum, or a norm's mean, at every step.
"""

import functools

import jax
import numpy as np
import oracle
import pytest
from cases import SOFTMAX
from harness import BACKENDS, assert_close, compile_for, custom_calls_in, on, value_and_vjp, wide

import jaxmps

pytestmark = pytest.mark.slow

# About the longest that one thread sums in one piece, and two that take ever more partial sums.
LENGTHS = [127, 16400, 2**20 + 3]


def series(rng, shape, axis, low, high):
    """Along the axis: constant at even positions of the last other axis, and rising at odd ones."""
    index = np.indices(shape, sparse=True)
    other = index[-1 if axis != len(shape) - 1 else -2]
    rising = low + (high - low) * (index[axis] + rng.random(shape)) / shape[axis]
    return np.float32(np.where(other % 2, rising, low + 0.3 * (high - low)))


def norm(name, shape, axis, rng):
    """The statistics are long along axis 1 or 2, whichever does not hold the channels."""
    channels, long = shape[axis], 3 - axis
    arrays = dict(
        x=series(rng, shape, long, 1, 2) + np.float32(0.1) * (np.indices(shape)[long] % 3),
        gamma=rng.uniform(1, 2, channels),
        beta=rng.normal(size=channels),
    )
    if name == "batch_norm_inference":
        arrays |= dict(mean=rng.random(channels), variance=rng.uniform(1, 2, channels))
    arrays = jax.tree.map(np.float32, arrays)
    options = dict(num_groups=1) if name == "group_norm" else {}
    groups = {"instance_norm": channels, "group_norm": 1}.get(name)
    expected = oracle.Norm(**wide(arrays), groups=groups, channel_axis=axis)

    def function(**arguments):
        result = getattr(jaxmps, name)(**arguments, **options, channel_axis=axis)
        return result[0] if name == "batch_norm" else result

    # It goes with x, so that dgamma is no small difference of large terms.
    dy = np.float32(0.1 + 0.7 * (expected.restore(expected.standard) > 0))
    return function, arrays, dy, expected.y, expected.gradients(wide(dy))


def row_norm(name, shape, axis, rng):
    x = series(rng, shape, axis, 1, 2) + np.float32(0.1) * (np.indices(shape).sum(0) % 3)
    arrays = jax.tree.map(np.float32, dict(x=x, gamma=rng.uniform(1, 2, shape[1])))
    expected = oracle.RowNorm(**wide(arrays), centred=name == "layer_norm")
    dy = np.float32(0.1 + 0.7 * (expected.standard > expected.standard.mean()))
    return getattr(jaxmps, name), arrays, dy, expected.y, expected.gradients(wide(dy))


def loss(kind, shape, axis, rng, dense=True, weights=None, **options):
    arrays, fixed = dict(predictions=series(rng, shape, axis, -0.5, 2)), {}
    if dense:
        arrays["labels"] = series(rng, shape, axis, 0.1, 0.9)
    else:
        fixed["labels"] = rng.integers(shape[axis], size=np.delete(shape, axis), dtype=np.int32)
    if weights:
        arrays["weights"] = np.float32(rng.uniform(1, 2, weights))
    value, gradients_for = oracle.loss(**wide(arrays), **fixed, kind=kind, **options)
    cotangent = np.float32(rng.uniform(1, 2, np.shape(value)))
    function = functools.partial(jaxmps.loss, **fixed, kind=kind, **options)
    return function, arrays, cotangent, value, gradients_for(wide(cotangent))


def over_classes(kind, shape, axis, rng, **options):
    return loss(kind, shape, axis, rng, channel_axis=axis, reduction="none", **options)


def arithmetic(name, shape, axis, rng):
    secondary = rng.uniform(1, 2, [1 if i == axis else n for i, n in enumerate(shape)])
    arrays = dict(primary=series(rng, shape, axis, 1, 2), secondary=np.float32(secondary))
    value, _, gradients_for = oracle.arithmetic(name, **wide(arrays))
    cotangent = series(rng, shape, axis, 0.1, 0.2)
    return getattr(jaxmps, name), arrays, cotangent, value, gradients_for(wide(cotangent))


def case(make, name, shape, axis, **options):
    """None in the shape stands for the length."""
    return lambda rng, n: make(name, tuple(size or n for size in shape), axis, rng, **options)


LAST, FIRST = ((1, None, 2), 2), ((1, 2, None), 1)
CASES = {
    "batch norm, channels last": case(norm, "batch_norm", *LAST),
    "batch norm, channels first": case(norm, "batch_norm", *FIRST),
    "inference": case(norm, "batch_norm_inference", *LAST),
    "instance norm": case(norm, "instance_norm", *FIRST),
    "group norm": case(norm, "group_norm", *LAST),
    "layer norm, long rows": case(row_norm, "layer_norm", (2, None), 1),
    "RMS norm, many rows": case(row_norm, "rms_norm", (None, 2), 0),
    "softmax, rows": case(over_classes, SOFTMAX, (2, None), 1, dense=False),
    "softmax, dense rows": case(over_classes, SOFTMAX, (2, None), 1),
    "softmax, classes first": case(over_classes, SOFTMAX, (None, 2), 0, dense=False),
    "softmax, dense and first": case(over_classes, SOFTMAX, (None, 2), 0, label_smoothing=0.1),
    "cosine, classes first": case(over_classes, "cosine_distance", (None, 2), 0),
    "softmax, many rows": case(loss, SOFTMAX, (None, 2), 1, dense=False, weights=(1, 2)),
    "elementwise loss": case(loss, "huber", (2, None), 1, weights=(2, 1)),
    "arithmetic, by rows": case(arithmetic, "multiply", (2, None), 1),
    "arithmetic, by columns": case(arithmetic, "divide", (None, 2), 0),
}


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", CASES)
def test_against_float64(name, length, rng):
    function, arrays, cotangent, expected, gradients = CASES[name](rng, length)
    for place in BACKENDS:
        with on(place) as backend:
            both = value_and_vjp(functools.partial(function, backend=backend))
            compiled = compile_for(backend, both, arrays, cotangent)
            value, found = compiled(arrays, cotangent)
        assert bool(custom_calls_in(compiled.as_text())) == (backend != "reference")
        assert_close(value, expected, f"{place}: the value", scale=0)
        for key, gradient in found.items():
            assert_close(gradient, gradients[key], f"{place}: d{key}", scale=0)
