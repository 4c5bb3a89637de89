"""`return_argmax` gives NumPy's argmax, in every layout, and changes no other result."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import DTYPES, assert_close, kernels_in, normal, on, precision_for, run, wide
from hypothesis import given
from hypothesis import strategies as st

import jaxmps

# Long, odd and very long rows, short ones, and classes that are not the last axis.
LAYOUTS = [((9, 2568), -1), ((9, 1031), -1), ((2, 70001), -1), ((70, 21), -1), ((70, 3), -1)]
LAYOUTS += [((3, 131, 10), 1), ((7,), -1)]


def tied(rng, shape, dtype="float32"):
    """Logits whose largest value occurs a few times, anywhere."""
    logits = np.minimum(np.round(normal(rng, shape, spread=2) * 2) / 2, 2 + np.log10(max(shape)))
    return np.asarray(logits - 9, jnp.dtype(dtype))


def tops_of(backend, logits, axis, **options):
    labels = np.zeros(np.delete(logits.shape, axis), np.int32)

    def function(logits):
        keywords = dict(channel_axis=axis, return_argmax=True, backend=backend)
        return jaxmps.cross_entropy(logits, labels, **keywords, **options)

    return run(function, logits, backend=backend)[-1]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
@pytest.mark.parametrize("options", [{}, dict(soft_cap=0.5, label_smoothing=0.1)], ids=len)
def test_the_first_among_equals(backend, rng, shape, axis, options):
    logits = tied(rng, shape)
    tops = tops_of(backend, logits, axis, **options)
    assert tops.dtype == np.int32
    np.testing.assert_array_equal(tops, logits.argmax(axis))


@pytest.mark.parametrize("classes", [5, 21, 1031, 70001])
def test_infinities_and_nan(backend, rng, classes):
    logits, late = tied(rng, (6, classes)), classes - 2
    logits[0], logits[1], logits[2, :late] = -np.inf, np.nan, -np.inf
    logits[3, [2, late]] = np.inf
    logits[4, [1, late, -1]] = np.inf, np.nan, np.nan
    np.testing.assert_array_equal(tops_of(backend, logits, -1, ignore_index=0), logits.argmax(-1))


@given(data=st.data())
@pytest.mark.slow
def test_any_shape_and_type(kernel_backend, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] = data.draw(st.sampled_from([1, 2, 17, 130, 700, 4099]))
    dtype = data.draw(st.sampled_from(DTYPES))
    logits = tied(np.random.default_rng(data.draw(st.integers(0, 99))), shape, dtype)
    with precision_for(dtype):
        tops = tops_of(kernel_backend, logits, axis, reduction="none")
    np.testing.assert_array_equal(tops, wide(logits).argmax(axis))


@pytest.mark.parametrize("classes", [8, 1001])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_head_with_its_gradients(backend, rng, classes, reduction):
    # Small integers make the logits exact, and so their ties too.
    hidden, kernel = (np.float32(rng.integers(-2, 3, n)) for n in [(3, 200, 4), (4, classes)])
    bias, labels = np.float32(rng.integers(-90, -88, classes)), rng.integers(classes, size=(3, 200))
    value, logsumexp, gradients = oracle.linear_cross_entropy(
        *wide((hidden, kernel)), labels, bias=wide(bias), reduction=reduction
    )
    cotangent = normal(rng, np.shape(value), mean=2)

    def function(hidden, kernel):
        options = dict(bias=bias, reduction=reduction, backend=backend)
        value, *more = jaxmps.linear_cross_entropy(
            hidden, kernel, labels, return_logsumexp=True, return_argmax=True, **options
        )
        return value, more

    def both(*arrays):
        value, pullback, more = jax.vjp(function, *arrays, has_aux=True)
        return value, *more, *pullback(cotangent)

    with jax.default_matmul_precision("highest"):
        found = run(both, hidden, kernel, backend=backend)
    np.testing.assert_array_equal(found[2], (hidden @ kernel + bias).argmax(-1))
    expected = gradients(wide(cotangent))
    for actual, exact in zip(
        found[:2] + found[3:],
        (value, logsumexp, expected["hidden"], expected["kernel"]),
        strict=True,
    ):
        assert_close(actual, exact)


def test_under_vmap_and_forward_mode(backend, rng):
    logits, labels = tied(rng, (3, 4, 300)), np.zeros((3, 4), np.int32)

    def function(logits, labels):
        return jaxmps.cross_entropy(logits, labels, return_argmax=True, backend=backend)

    def tangents(logits):
        return jax.jvp(lambda logits: jax.vmap(function)(logits, labels), [logits], [logits])[0]

    np.testing.assert_array_equal(run(tangents, logits, backend=backend)[1], logits.argmax(-1))


def test_it_takes_no_other_pass_over_the_logits():
    def text(return_argmax):
        def function(logits):
            return jaxmps.cross_entropy(logits, np.zeros(64, int), return_argmax=return_argmax)

        with on("cpu"):
            return jax.jit(function).lower(np.zeros((64, 1000), "f")).compile().as_text()

    assert kernels_in(text(True)) == kernels_in(text(False)) != []
    assert " reduce(" not in text(True)


def test_no_classes():
    with pytest.raises(ValueError, match="cross_entropy: return_argmax needs at least 1 class"):
        jaxmps.cross_entropy(np.zeros((3, 0), "f"), np.zeros(3, int), return_argmax=True)
