"""Inputs that well-known libraries get wrong. Each stands for a kind of fault."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import PER_ELEMENT, SOFTMAX
from harness import (
    OPERATION_BACKENDS,
    SIMULATED,
    assert_close,
    normal,
    on,
    run,
    value_and_vjp,
    wide,
)
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxmps

FLT_MIN = float(np.finfo(np.float32).tiny)
LOG_2 = np.log(2)


@functools.cache
def _both(function, **options):
    """One function for each set of options, so that tests of one shape share a compilation."""

    def both(arrays, fixed, cotangent):
        return value_and_vjp(functools.partial(function, **fixed, **options))(arrays, cotangent)

    return both


def differentiate(function, arrays, cotangent, fixed=None, **options):
    both = _both(function, **options)
    return run(both, arrays, fixed or {}, cotangent, backend=options["backend"], calls=2)


def _batch_norm(**arguments):
    return jaxmps.batch_norm(**arguments)[0]


NORMS = {
    "batch": (_batch_norm, None),
    "instance": (jaxmps.instance_norm, 4),
    "group": (functools.partial(jaxmps.group_norm, num_groups=2), 2),
}


@dataclasses.dataclass
class Norm:
    """A norm of two images with four channels. Arrays are (2, 4, length), whatever the layout."""

    backend: str
    name: str
    axis: int
    length: int

    def images(self, rng, pattern, dtype="float32"):
        """The pattern, repeated, in channels 0 and 1; random numbers in the others."""
        x = normal(rng, (2, 4, self.length), dtype)
        x[:, :2] = np.resize(pattern, self.length)
        return x

    def __call__(self, x, dy, mask=None, **options):
        """Returns y and the gradients, and the oracle for an x whose NaNs are zeros."""
        function, groups = NORMS[self.name]
        vectors = dict(gamma=np.float32([1, 1, 2, -1]), beta=np.float32([0, 0.25, 1, 2]))
        fixed = {} if mask is None else dict(mask=mask)
        expected = oracle.Norm(
            np.nan_to_num(wide(x), posinf=0),
            **vectors,
            **fixed,
            **options,
            groups=groups,
            channel_axis=1,
        )
        x, dy, fixed = jax.tree.map(lambda a: a.swapaxes(1, self.axis), (x, dy, fixed))
        options.update(channel_axis=self.axis, backend=self.backend)
        y, gradients = differentiate(function, dict(vectors, x=x), dy, fixed, **options)
        gradients["x"] = gradients["x"].swapaxes(1, self.axis)
        return y.swapaxes(1, self.axis), gradients, expected


# Short statistics fit one team of threads; long ones are merged from partial results.
NORM_LAYOUTS = [(2, 28), (1, 28), (2, 2800), (1, 70000)]
SLOW_BACKENDS = {"simulator": [(2, 28), (1, 28), (2, 560), (1, 2800)], "reference": [(2, 2800)]}
SLOW_BACKENDS |= {name: SLOW_BACKENDS["simulator"] for name in SIMULATED}


@pytest.fixture(
    params=[
        (backend, name, *layout)
        for backend in OPERATION_BACKENDS
        for name in NORMS
        for layout in SLOW_BACKENDS.get(backend, NORM_LAYOUTS)
        # Group norm has batch norm's kernels, and differs in how it merges their results.
        if name != "group" or layout[1] != 28
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def norm(request):
    with on(request.param[0]) as backend:
        yield Norm(backend, *request.param[1:])


def assert_all_gradients(gradients, expected, dy):
    wanted = expected.gradients(wide(dy))
    for name, gradient in gradients.items():
        # A sum of n random terms has the digits of its typical size, the root of n.
        assert_close(gradient, wanted[name], name, scale=1 if name == "x" else dy.size**0.5)


def test_large_mean_and_small_spread(norm, rng):
    x = norm.images(rng, [10000, 10001, 10002, 10003])
    dy = normal(rng, x.shape)
    y, gradients, expected = norm(x, dy)
    assert_close(y[0, 0, 0], -1.341635)
    assert_close(y, expected.y)
    assert_all_gradients(gradients, expected, dy)


def test_constant_input_gives_exactly_beta(norm, rng):
    x = norm.images(rng, [1234.567])
    dy = normal(rng, x.shape)
    y, gradients, expected = norm(x, dy)
    assert (y[:, 0] == 0).all() and (y[:, 1] == 0.25).all() and (gradients["gamma"][:2] == 0).all()
    assert_close(gradients["x"], expected.gradients(wide(dy))["x"])


def test_a_nan_stays_in_its_own_statistic(norm, rng):
    x = norm.images(rng, [1, 2, 3, 4])
    x[0, 0, 5] = np.nan
    dy = normal(rng, x.shape)
    y, gradients, expected = norm(x, dy)
    reached = np.zeros(x.shape, bool)
    reached[{"batch": np.s_[:, 0], "instance": np.s_[0, 0], "group": np.s_[0, :2]}[norm.name]] = (
        True
    )
    assert_close(y, np.where(reached, np.nan, expected.y))
    assert_close(gradients["x"], np.where(reached, np.nan, expected.gradients(wide(dy))["x"]))
    np.testing.assert_array_equal(np.isnan(gradients["gamma"]), reached.any((0, 2)))


def test_padding_that_holds_nan_or_infinity(norm, rng):
    for padding in np.nan, np.inf:
        x = norm.images(rng, [1, 2, 3, padding])
        mask = np.isfinite(x)
        dy = normal(rng, x.shape) * mask
        y, gradients, expected = norm(x, dy, mask, activation="silu")
        assert_close(y[mask], expected.y[mask])
        assert (gradients["x"][~mask] == 0).all()
        assert_all_gradients(gradients, expected, dy)


@pytest.fixture(params=[(name, axis) for name in NORMS for axis in (1, 2)][1:5], ids=str)
def small_norm(request, backend):
    return Norm(backend, *request.param, 28)


def test_squares_that_overflow_float16(small_norm, rng):
    x = small_norm.images(rng, [-512, 512], "float16")
    dy = normal(rng, x.shape, "float16")
    y, gradients, expected = small_norm(x, dy)
    np.testing.assert_array_equal(y[0, 0, :4], [-1, 1, -1, 1])
    assert_all_gradients(gradients, expected, dy)


def test_a_constant_image_with_the_smallest_epsilon(small_norm, rng):
    x = small_norm.images(rng, [1234.567])
    y, gradients, _ = small_norm(x, normal(rng, x.shape), epsilon=FLT_MIN)
    assert (y[:, 0] == 0).all() and (y[:, 1] == 0.25).all()
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize("name", NORMS)
def test_one_element_per_statistic(backend, name):
    arrays = dict(x=np.float32([[3, -7]]), gamma=np.float32([2, 3]), beta=np.float32([0.5, -1]))
    y, gradients = differentiate(NORMS[name][0], arrays, np.float32([[1.7, 0.3]]), backend=backend)
    np.testing.assert_array_equal(y, [[0.5, -1]])
    assert_close(gradients["x"], [[0, 0]])
    assert_close(gradients["gamma"], [0, 0])


def test_inference_with_a_variance_beyond_float16(backend):
    arrays = dict(x=np.float16([[300]]), mean=np.float32([0]), variance=np.float32([90000]))
    options = dict(gamma=None, beta=None, backend=backend)
    y, gradients = differentiate(
        jaxmps.batch_norm_inference, arrays, np.float16([[300]]), **options
    )
    assert y == 1 and gradients["x"] == 1
    assert_close(gradients["variance"] * 600, [-1])


def test_the_slope_beside_nan_padding(backend):
    x = np.float32([[1], [2], [3], [np.nan]])
    arrays, first = dict(x=x, gamma=np.float32([1])), np.float32([[1], [0], [0], [0]])
    _, gradients = differentiate(_batch_norm, arrays, first, dict(mask=x > 0), backend=backend)
    assert_close(gradients["x"][:, 0], [0.20413, -0.40825, 0.20411, 0])
    assert_close(gradients["gamma"], [-1.224736])


@pytest.mark.parametrize("mapping", ["vmap", "shard_map"])
def test_shards_of_unequal_count(backend, mapping):
    x = np.float32([[1, 2, 3], [10, np.nan, np.nan]])[..., None]

    def local(x):
        return jaxmps.batch_norm(x, mask=x > 0, axis_name="shards", backend=backend)[1]

    if mapping == "vmap":
        function = jax.vmap(local, out_axes=None, axis_name="shards")
    elif backend == "cuda":
        pytest.skip("needs two devices")
    else:
        mesh = Mesh(jax.devices("cpu")[:2], ("shards",))
        function = jax.shard_map(local, mesh=mesh, in_specs=P("shards"), out_specs=P())
    assert run(function, x, backend=backend) == (4, 12.5, 4)


@pytest.mark.parametrize("name", ["batch", "instance"])
def test_derivatives_through_saved_statistics(x64, backend, name):
    def first(x0):
        x = jnp.stack([x0, 2, 4]).reshape(1, 3, 1)
        return NORMS[name][0](x=x, backend=backend)[0, 0, 0]

    def orders(x0):
        slope = jax.grad(first)
        return slope(x0), *jax.value_and_grad(jax.grad(slope))(x0)

    found = run(orders, np.float64(1), backend=backend)
    np.testing.assert_allclose(found, [0.229082, 0.196355, 0.182328], atol=5e-7)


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


def test_a_64_bit_index_does_not_wrap_onto_a_class(backend):
    labels = np.int64([2**32, 0])
    value = jaxmps.loss(np.zeros((2, 2)), labels, kind=SOFTMAX, reduction="none", backend=backend)
    assert_close(value, [np.nan, LOG_2])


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


def test_sums_of_tens_of_millions_keep_five_digits(native_backend):
    """A float32 sum of these that runs from left to right is wrong in its first digit."""
    backend = native_backend
    pattern = np.float32([0.1, 0.7, 1.3, 0.3, 0.9])
    repeats, exact = 1 << 22, wide(pattern)

    def sums(pattern):
        x = jnp.tile(pattern, repeats)
        moments = jaxmps.batch_norm(x[:, None], backend=backend)[1]
        beta = jax.grad(
            lambda beta: (
                jaxmps.batch_norm_inference(x[:, None], 1, beta, 0, 1, backend=backend)[:, 0] @ x
            )
        )
        scale = jax.grad(lambda scale: jaxmps.multiply(x, scale, backend=backend).sum())
        loss = functools.partial(jaxmps.loss, backend=backend)
        return dict(
            moments=jnp.concatenate([moments.mean, moments.variance]),
            count=moments.count,
            dbeta=beta(0.0),
            dscale=scale(1.0),
            squares=loss(x, 0.0, kind="mean_squared_error"),
            rows=loss(x[:, None], x[:, None], kind="cosine_distance"),
        )

    found = run(sums, pattern, backend=backend)
    assert found["count"] == 5 * repeats
    assert_close(found["moments"], [exact.mean(), exact.var()], scale=0)
    assert_close([found["dbeta"], found["dscale"]], [exact.sum() * repeats] * 2)
    assert_close([found["squares"], 1 - found["rows"]], [(exact**2).mean()] * 2, scale=0)


def _alternating(shape):
    """-1, 1, -1, ... along axis 1, made on the device in half precision."""
    odd = jax.lax.broadcasted_iota("int32", shape, 1) % 2
    return (2 * odd - 1).astype("float16")


@pytest.mark.huge
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("batch", (8193, 1 << 18, 1), 2),
        ("batch", (1025, 1 << 18, 8), 2),
        ("instance", (1025, 1 << 18, 8), 2),
    ],
)
def test_norms_of_more_than_2_to_the_31_elements(native_backend, name, shape, axis):
    def tail():
        options = dict(channel_axis=axis, epsilon=0.5625, backend=native_backend)
        return NORMS[name][0](x=_alternating(shape), **options)[-1, -2:, -1]

    assert_close(run(tail, backend=native_backend), [-0.8, 0.8])


@pytest.mark.huge
@pytest.mark.parametrize("kind", [SOFTMAX, "mean_squared_error"])
def test_losses_of_more_than_2_to_the_31_elements(native_backend, kind):
    rows, classes = (1 << 21) + 1, 1024

    def tail():
        labels = jnp.ones(rows, "int32") if kind == SOFTMAX else 0.5
        loss = functools.partial(jaxmps.loss, labels=labels, kind=kind, backend=native_backend)
        value, pullback = jax.vjp(loss, _alternating((rows, classes)))
        return value, pullback(jnp.float32(rows))[0][-1]

    row = np.resize([-1.0, 1.0], (1, classes))
    expected, gradients_for = oracle.loss(row, np.array([1] if kind == SOFTMAX else 0.5), kind=kind)
    value, gradient = run(tail, backend=native_backend)
    assert_close(value, expected)
    assert_close(gradient, gradients_for(1.0)["predictions"][0], scale=0)
