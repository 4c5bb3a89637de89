"""Inputs to the losses and arithmetic that libraries get wrong. Each is a kind of fault."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import PER_ELEMENT, SOFTMAX
from harness import (
    assert_close,
    differentiate,
    run,
    wide,
)

import jaxmps

pytestmark = pytest.mark.slow

LOG_2 = np.log(2)


@dataclasses.dataclass
class Softmax:
    """Cross entropy of four rows. Arrays are (4, classes), whatever the layout."""

    backend: str
    axis: int
    classes: int

    def rows(self, *rows, rest=-np.inf):
        """Further classes are impossible, and further rows repeat the last."""
        rows = [*rows, *rows[-1:] * (4 - len(rows))]
        return np.float32([[*row, *[rest] * (self.classes - len(row))] for row in rows])

    def __call__(self, logits, labels, cotangent=(1, 1, 1, 1), weights=(1, 1, 1, 1), **options):
        def arranged(array):
            return array.T if self.axis == 0 else array

        labels = np.asarray(labels, np.int32 if np.ndim(labels) == 1 else np.float32)
        if labels.ndim == 1:
            options["ignore_index"] = -100
        options = dict(reduction="none", channel_axis=self.axis, backend=self.backend) | options
        arrays = dict(predictions=arranged(logits))
        fixed = dict(labels=arranged(labels), weights=np.float32(weights))
        value, gradients = differentiate(
            jaxmps.loss, arrays, np.float32(cotangent), fixed, kind=SOFTMAX, **options
        )
        return value, arranged(gradients["predictions"])


@pytest.fixture(
    params=[(1, 3), (1, 21), (1, 3001), (0, 3)],
    ids=["tiny rows", "short rows", "long rows", "classes first"],
)
def softmax(request, backend):
    return Softmax(backend, *request.param)


@pytest.fixture(params=["indices", "dense"])
def labels_for(request, softmax):
    return lambda *indices: (
        np.eye(softmax.classes)[list(indices)] if request.param == "dense" else indices
    )


def test_zero_label_on_an_impossible_class(softmax, labels_for):
    value, gradient = softmax(softmax.rows([-np.inf, 0]), labels_for(1, 1, 1, 0))
    np.testing.assert_array_equal(value, [0, 0, 0, np.inf])
    assert_close(gradient[:3], np.zeros_like(gradient[:3]))


def test_large_logits(softmax, labels_for):
    logits = softmax.rows([1e8, 1e8], [-1e8, -1e8], [3e38, 3e38], [-3e38, -3e38])
    value, gradient = softmax(logits, labels_for(0, 0, 0, 0))
    assert_close(value, [0.693147] * 4)
    assert_close(gradient, softmax.rows([-0.5, 0.5], rest=0))


def test_one_cotangent_per_row(softmax, labels_for):
    _, gradient = softmax(softmax.rows([0, 0]), labels_for(0, 0, 0, 0), [0, 2, -4, 0])
    assert_close(gradient, softmax.rows([0, 0], [-1, 1], [2, -2], [0, 0], rest=0))


def test_a_nan_stays_in_its_row_and_a_zero_weight_hides_it(softmax, labels_for):
    logits = softmax.rows([0, np.nan], [0, np.nan], [np.inf, 0], [0, 0])
    value, gradient = softmax(logits, labels_for(0, 0, 0, 0), weights=[1, 0, 0, 1])
    assert_close(value, [np.nan, 0, 0, LOG_2])
    assert np.isnan(gradient[0, :2]).all()
    assert_close(gradient[1:], softmax.rows([0, 0], [0, 0], [-0.5, 0.5], rest=0)[:3])


def test_class_indices_out_of_range_and_ignored(softmax):
    logits = softmax.rows([0, 0], [0, 0], [np.nan, np.inf], [0, 0])
    value, gradient = softmax(logits, [-1, softmax.classes, -100, 0])
    assert_close(value, [np.nan, np.nan, 0, LOG_2])
    assert np.isnan(gradient[:2]).all()
    assert_close(gradient[2:], softmax.rows([0, 0], [-0.5, 0.5], rest=0)[:2])


def test_smoothing_beside_ignored_rows(softmax):
    logits = softmax.rows([0, 1, 2], [np.nan, 5, 1], rest=-3)
    options = dict(reduction="mean", label_smoothing=0.2)
    value, gradient = softmax(logits, [2, -100, -100, -100], 1, **options)
    expected, gradients_for = oracle.loss(wide(logits[:1]), np.array([2]), kind=SOFTMAX, **options)
    assert_close(value, 0.607606 if softmax.classes == 3 else expected)
    assert_close(gradient[:1], gradients_for(1.0)["predictions"])
    assert (gradient[1:] == 0).all()


def test_a_confident_row_keeps_its_small_term_and_gradient(softmax, labels_for):
    logits = softmax.rows([20, 0], [0, 60], [1000, 980, 980], [20, 20])
    value, gradient = softmax(logits, labels_for(0, 1, 0, 0))
    small = np.exp([-20, -60, -20]) * [1, 1, 2]
    np.testing.assert_allclose(value, [2.061154e-9, *small[1:], LOG_2], rtol=1e-5)
    wanted = [[-1, 1, 0], [1, -1, 0], [-1, 0.5, 0.5]] * small[:, None]
    np.testing.assert_allclose(gradient[:3, :3], wanted, rtol=1e-5)


def test_an_infinite_logit_gives_nan_wherever_it_is(softmax, labels_for):
    logits = softmax.rows([np.inf, 0, 0], [0, np.inf, 0], [0, 0, np.inf], [0, 0])
    value, gradient = softmax(logits, labels_for(1, 1, 1, 0))
    assert_close(value, [np.nan, np.nan, np.nan, LOG_2])
    assert np.isnan(gradient[:3]).all()


def test_an_ignored_row_may_have_any_weight(softmax):
    value, _ = softmax(softmax.rows([0, 0]), [-100, -100, 0, 0], weights=[np.nan, np.inf, 1, 1])
    assert_close(value, [0, 0, LOG_2, LOG_2])


def in_both_modes(function, x, backend):
    """The value, and the derivative of its sum by reverse and by forward mode."""
    function = functools.partial(function, backend=backend)

    def all_three(x):
        value, pullback = jax.vjp(function, x)
        tangents = jax.vmap(lambda t: jax.jvp(function, (x,), (t,))[1].sum())
        directions = jnp.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
        return value, pullback(jnp.ones_like(value))[0], tangents(directions).reshape(x.shape)

    return run(all_three, np.float32(x), backend=backend)


def unreduced(predictions, labels, kind, **options):
    return jaxmps.loss(predictions, labels, kind=kind, reduction="none", **options)


def pair(first, second):
    return np.float32([first, second])


# A function of x, that x, the value, and the derivative of the value's sum.
IN_BOTH_MODES = {
    "a confident row": (
        lambda x, **on: unreduced(x, 0, SOFTMAX, **on),
        [20, 0],
        2.061154e-9,
        [-2.061154e-9, 2.061154e-9],
    ),
    "a confident row with class weights": (
        lambda x, **on: unreduced(x, 0, SOFTMAX, weights=pair(0.7, 3), **on),
        [20, 0],
        0.7 * 2.061154e-9,
        [-0.7 * 2.061154e-9, 0.7 * 2.061154e-9],
    ),
    "a small epsilon, and logarithms near 1": (
        lambda x, **on: unreduced(x, np.float32([0, 0, 1]), "log", epsilon=1e-8, **on),
        [1, 3e-8, 1],
        [18.420681, 2e-8, -1e-8],
        [1e8, 1, -1],
    ),
    "a small epsilon after the caller's constant": (
        lambda x, **on: unreduced(1 - x, 1.0, "log", epsilon=1e-8, **on),
        [1],
        [18.420681],
        [1e8],
    ),
    "a small smoothing": (
        lambda x, **on: unreduced(x, 1.0, "sigmoid_cross_entropy", label_smoothing=2e-9, **on),
        [100],
        [1e-7],
        [1e-9],
    ),
    "a small bias": (lambda x, **on: jaxmps.add(x, 1.0, bias=1e-8, **on), [-1], [1e-8], [1]),
    "scales that keep a product in range": (
        lambda x, **on: jaxmps.multiply(x, x, primary_scale=1e-15, secondary_scale=1e-15, **on),
        [1e25],
        [1e20],
        [2e-5],
    ),
    "a dropped term": (
        lambda x, **on: unreduced(x, pair(0, np.nan), "mean_squared_error", **on)[0],
        [0.5, 0.5],
        0.25,
        [1, 0],
    ),
    "a dropped row": (
        lambda x, **on: unreduced(x, np.int32([0, 0]), SOFTMAX, **on)[0],
        [[0, 0], [np.nan, 0]],
        LOG_2,
        [[-0.5, 0.5], [0, 0]],
    ),
    "a clamped division by zero": (
        lambda x, **on: jaxmps.divide(x, pair(1, 0), maximum=2, **on),
        1,
        [1, 2],
        1,
    ),
    "an infinite cotangent at a clamp": (
        lambda x, **on: jnp.sqrt(jaxmps.add(x, 0.0, minimum=0, **on)),
        [-1, 4],
        [0, 2],
        [0, 0.25],
    ),
    "a label of 0 under a weight of 0": (
        lambda x, **on: unreduced(pair(-1, -1), x, "kl_divergence", weights=pair(0, 1), **on),
        [0, 1],
        [0, 1],
        [0, 2],
    ),
    "the hinge of NaN": (
        lambda x, **on: unreduced(x, 1.0, "hinge", **on),
        [np.nan, 0],
        [np.nan, 1],
        [np.nan, -1],
    ),
}


@pytest.mark.parametrize("case", IN_BOTH_MODES)
def test_in_both_modes(backend, case):
    function, x, value, derivative = IN_BOTH_MODES[case]
    found, by_reverse, by_forward = in_both_modes(function, x, backend)
    np.testing.assert_allclose(found, value, rtol=1e-5)
    np.testing.assert_allclose(by_reverse, derivative, rtol=1e-5)
    # In forward mode it is the caller's own square root that multiplies 0 by infinity.
    if case != "an infinite cotangent at a clamp":
        np.testing.assert_allclose(by_forward, derivative, rtol=1e-5)


def test_a_confident_rows_second_derivatives(backend):
    hessian = jax.hessian(lambda x: unreduced(x, 0, SOFTMAX, backend=backend))
    found = run(hessian, pair(20, 0), backend=backend, calls=0)
    np.testing.assert_allclose(found, 2.061154e-9 * np.array([[1, -1], [-1, 1]]), rtol=1e-5)


def test_a_second_derivative_beside_a_weight_of_zero(backend):
    def penalty(x):
        weights = np.float32([1, 0])
        terms = lambda x: (  # noqa: E731
            unreduced(x, np.int32([0, 0]), SOFTMAX, weights=weights, backend=backend)
            + unreduced(x[:, 0], 1.0, "sigmoid_cross_entropy", weights=weights, backend=backend)
        )
        return jax.grad(lambda x: terms(x).sum())(x)[:, 0].sum()

    found = run(jax.grad(penalty), np.float32([[0, 0], [np.nan, 0]]), backend=backend, calls=0)
    assert_close(found, [[0.5, -0.25], [0, 0]])


@pytest.mark.parametrize(
    ("logit", "smoothing", "value"), [(0, 0.1, 10.82491), (17, 0, 0.002078407)]
)
def test_many_classes_before_the_last_axis(backend, logit, smoothing, value):
    logits, labels = np.zeros((1, 50257, 2), np.float32), np.zeros((1, 2), np.int32)
    logits[:, 0] = logit
    options = dict(kind=SOFTMAX, channel_axis=1, label_smoothing=smoothing)
    arrays, fixed = dict(predictions=logits), dict(labels=labels)
    found, gradients = differentiate(
        jaxmps.loss, arrays, np.float32(1), fixed, **options, backend=backend
    )
    np.testing.assert_allclose(found, value, rtol=1e-5)
    expected = oracle.loss(wide(logits), labels, **options)[1](1.0)["predictions"]
    assert_close(gradients["predictions"], expected, scale=0)


def elementwise(backend, kind, predictions, labels, weights, cotangent, **options):
    arrays = dict(predictions=np.float32(predictions))
    fixed = dict(labels=np.float32(labels), weights=np.float32(weights))
    options.update(kind=kind, reduction="none", backend=backend)
    value, gradients = differentiate(jaxmps.loss, arrays, np.float32(cotangent), fixed, **options)
    return value, gradients["predictions"]


@pytest.mark.parametrize("kind", PER_ELEMENT)
def test_each_term_keeps_its_own_nan_weight_and_cotangent(backend, kind):
    predictions, labels = [np.nan, np.nan, np.inf, 0.25], [0.75] * 4
    value, gradient = elementwise(backend, kind, predictions, labels, [1, 0, 0, 1], [1, 1, 1, 3])
    term, gradients_for = oracle.loss(np.float64(0.25), np.float64(0.75), kind=kind)
    assert_close(value, [np.nan, 0, 0, term])
    assert_close(gradient[1:], [0, 0, gradients_for(3.0)["predictions"]])


@pytest.mark.parametrize("label", [0, 1])
def test_a_logarithm_keeps_six_digits_at_any_distance_from_one(backend, label, rng):
    small = 10 ** rng.uniform(-30, 0, 1000)
    seams = np.outer([0.5, 2], 1 + 2.0**-23 * np.arange(-4, 5)).ravel()
    gaps = np.concatenate([small, -small, 1 / small, rng.uniform(-1, 2, 2000), seams - 1])
    y = np.float32(np.append(1 + gaps, small) if label else -gaps)
    y = y[y != 1 - label]
    ones, cotangent = np.ones_like(y), rng.uniform(1, 2, y.shape)
    value, gradient = elementwise(backend, "log", y, label * ones, ones, cotangent, epsilon=0)
    y = wide(y)
    np.testing.assert_allclose(value, -np.log(y) if label else -np.log1p(-y), rtol=1e-6)
    np.testing.assert_allclose(gradient, cotangent / (1 - label - y), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "predictions", "labels", "terms", "slopes"),
    [
        (
            "sigmoid_cross_entropy",
            [-np.inf, np.inf, 1e8, -1e8],
            [0, 1, 0, 0],
            [0, 0, 1e8, 0],
            [0, 0, 1, 0],
        ),
        ("categorical_cross_entropy", [0, 1, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0], [0, -1, 0, 0]),
        ("kl_divergence", [-np.inf, 0, -5, -2], [0, 1, 0, 1], [0, 0, 0, 2], [0, -1, 0, -1]),
        ("log", [0, 1, 0, 1], [0, 1, 0, 1], [0, 0, 0, 0], [1, -1, 1, -1]),
        ("huber", [1e30, -1e30, 0, 1], [0, 0, 0, 0], [1e30, 1e30, 0, 0.5], [1, -1, 0, 1]),
    ],
)
def test_certain_and_impossible_predictions(backend, kind, predictions, labels, terms, slopes):
    options = dict(epsilon=0) if kind == "log" else {}
    found = elementwise(backend, kind, predictions, labels, [1] * 4, [1] * 4, **options)
    np.testing.assert_allclose(found, [terms, slopes], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "predictions", "labels", "expected"),
    [
        ("mean_squared_error", [300, 0, 0, 0], [0, 0, 0, 0], 22500),
        ("mean_absolute_error", [60000] * 4, [-60000] * 4, 120000),
        ("cosine_distance", [300, 0, 0, 0], [300, 0, 0, 0], -89999),
        (SOFTMAX, [60000, -60000, 0, 0], [0, 1, 0, 0], 120000),
    ],
)
def test_losses_that_overflow_float16(backend, kind, predictions, labels, expected):
    function = functools.partial(jaxmps.loss, kind=kind, backend=backend)
    assert run(function, np.float16(predictions), np.float16(labels), backend=backend) == expected


def test_arithmetic_that_overflows_float16_on_the_way(backend):
    function = functools.partial(jaxmps.multiply, bias=-89000, backend=backend)
    assert run(function, np.float16(300), np.float16(300), backend=backend) == 1000


def test_overflow_inside_a_gradient(backend):
    arrays = dict(primary=np.float32([1e-25, 1e25]), secondary=np.float32([1e-25, 1e25]))
    _, gradients = differentiate(jaxmps.divide, arrays, np.float32([1, 1]), backend=backend)
    np.testing.assert_allclose(gradients["secondary"], [-1e25, -1e-25], rtol=1e-6)


@pytest.mark.parametrize("classes", [10, 600])
@pytest.mark.parametrize("name", ["class weights", "head", "column of weights", "per element"])
def test_sum_by_nonzero_weights_counts_positions(backend, name, classes):
    logits, labels, kept = np.zeros((8, classes), np.float32), np.zeros(8, int), np.arange(8) < 4
    options = dict(reduction="sum_by_nonzero_weights", backend=backend)
    weighted = dict(options, weights=kept, class_weights=np.float32(np.arange(classes) < 7))
    softmax = dict(options, kind="softmax_cross_entropy")
    function = {
        "class weights": lambda z: jaxmps.cross_entropy(z, labels, **weighted),
        "head": lambda z: jaxmps.linear_cross_entropy(z[:, :8], z, labels, **weighted),
        "column of weights": lambda z: jaxmps.loss(z, labels, weights=kept[:, None], **softmax),
        "per element": lambda z: jaxmps.loss(
            z, labels, weights=kept[:, None] * weighted["class_weights"], **softmax
        ),
    }[name]
    assert_close(run(function, logits, backend=backend), np.log(classes))
