import functools

import jax
import numpy as np
import oracle
import pytest
from cases import REDUCTIONS, SOFTMAX, check_cross_entropy
from harness import DTYPES, assert_close, differentiate, normal, run, wide
from hypothesis import given
from hypothesis import strategies as st
from plans import each_device, plans_of, with_gradient

import jaxmps

EXTRAS = dict(z_loss=0.05, soft_cap=3.0, logsumexp=True)
# Long rows, odd ones, short ones, and classes that are not the last axis.
LAYOUTS = [((5, 2568), -1), ((3, 1031), -1), ((70, 21), -1), ((3, 131, 10), 1)]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
@pytest.mark.parametrize("form", ["indices", "weighted", "dense"])
@pytest.mark.slow
def test_everything_at_once(backend, shape, axis, form):
    weighted = dict(weights_shape=tuple(np.delete(shape, axis)), class_weights=True)
    options = dict(
        indices=dict(ignore_index=-100),
        weighted=dict(weighted, label_smoothing=0.1, reduction="sum_by_nonzero_weights"),
        dense=dict(weighted, dense=True, reduction="none"),
    )
    check_cross_entropy(backend, shape, channel_axis=axis, **EXTRAS, **options[form])


@pytest.mark.parametrize("shape", [(4, 1032), (40, 9)], ids=str)
@pytest.mark.parametrize("name", EXTRAS)
def test_each_alone(kernel_backend, shape, name):
    check_cross_entropy(kernel_backend, shape, **{name: EXTRAS[name]})


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_types(backend, dtype):
    check_cross_entropy(backend, (4, 600), dtype, **EXTRAS, reduction="sum")


@pytest.mark.parametrize("shape", [(7,), (0, 7)], ids=str)
def test_one_position_and_none(backend, shape):
    check_cross_entropy(backend, shape, **EXTRAS, weights_shape=())


@each_device
def test_without_extras_it_is_loss(device):
    arrays = jax.ShapeDtypeStruct((64, 1000), "float32"), jax.ShapeDtypeStruct((64,), "int32")
    functions = jaxmps.cross_entropy, functools.partial(jaxmps.loss, kind=SOFTMAX)
    ours, released = (plans_of(device, with_gradient(f), *arrays) for f in functions)
    assert ours == released


@given(data=st.data())
@pytest.mark.slow
def test_any_combination(kernel_backend, data):
    draw = data.draw
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    axis = draw(st.integers(0, len(shape) - 1))
    shape[axis] = draw(st.sampled_from([2, 3, 17, 130, 700, 1100]))
    options = dict(EXTRAS, label_smoothing=0.2, class_weights=True, weights_shape=())
    options |= draw(st.sampled_from([dict(dense=True), dict(ignore_index=1)]))
    chosen = {name: value for name, value in options.items() if draw(st.booleans())}
    reduction = draw(st.sampled_from(REDUCTIONS))
    check_cross_entropy(
        kernel_backend, tuple(shape), channel_axis=axis, reduction=reduction, **chosen
    )


@pytest.mark.parametrize("classes", [4, 600, 1100])
def test_only_the_logsumexp_is_used(backend, rng, classes):
    """It does not depend on the labels, so rows that are left out have theirs too."""
    logits, cotangent = normal(rng, (3, classes)), normal(rng, 3)

    def logsumexp(logits):
        options = dict(weights=[1, 0, 1], ignore_index=-1, return_logsumexp=True, backend=backend)
        return jaxmps.cross_entropy(logits, np.int32([1, -7, -1]), **options)[1]

    value, pullback = (run(logsumexp, logits, backend=backend), jax.vjp(logsumexp, logits)[1])
    _, expected, gradients = oracle.cross_entropy(wide(logits), np.zeros(3, int))
    assert_close(value, expected)
    assert_close(pullback(cotangent)[0], gradients(0.0, wide(cotangent))["logits"])


# The rest are inputs that libraries get wrong.


def passes(backend, logits, labels, **options):
    arrays, fixed = dict(logits=np.float32(logits)), dict(labels=np.int32(labels))
    value, found = differentiate(
        jaxmps.cross_entropy, arrays, np.float32(1), fixed, **options, backend=backend
    )
    return value, found["logits"]


@pytest.mark.parametrize("padding", [1, 997])
def test_a_cap_leaves_padding_out(backend, padding):
    logits = np.tile([0, 0, 0, *[-np.inf] * padding], (2, 1))
    value, gradient = passes(backend, logits, [0, 0], soft_cap=2)
    assert_close(value, 1.098612)
    assert_close(gradient, np.tile([-1 / 3, 1 / 6, 1 / 6, *[0] * padding], (2, 1)))


@pytest.mark.parametrize("cap", [0.01, 30, 1e4, 1e20])
def test_a_cap_keeps_digits_far_below_and_above_it(backend, rng, cap):
    logits, labels = normal(rng, (6, 40), spread=4), rng.integers(40, size=6)
    value, gradient = passes(backend, logits, labels, soft_cap=cap)
    with np.errstate(over="ignore"):
        expected, _, gradients = oracle.cross_entropy(wide(logits), labels, soft_cap=cap)
    assert_close(value, expected)
    np.testing.assert_allclose(gradient, gradients(1.0)["logits"], rtol=2e-5, atol=1e-30)


def test_z_loss_beside_an_ignored_row(backend):
    logits = [[10, 10], [np.nan, 50]]
    value, gradient = passes(backend, logits, [0, -100], z_loss=0.01, ignore_index=-100)
    assert_close(value, 1.836581)
    assert_close(gradient, [[-0.393069, 0.606931], [0, 0]])
