"""Inputs to the norms that libraries get wrong. Each stands for a kind of fault."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    OPERATION_BACKENDS,
    SIMULATED,
    assert_close,
    differentiate,
    normal,
    on,
    run,
    wide,
)
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxmps

pytestmark = pytest.mark.slow

FLT_MIN = float(np.finfo(np.float32).tiny)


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


def assert_each_channel_close(actual, expected, name):
    """To five digits of the channel's own size, however far that is from the others'."""
    for channel in range(4):
        index = np.s_[:, channel] if actual.ndim > 1 else channel
        assert_close(actual[index], expected[index], f"{name}, channel {channel}", scale=0)


@pytest.mark.parametrize(
    ("spread", "cotangent"),
    [(1e18, 1), (1.5e19, 1e22), (1e20, 1), (1e30, 1e9), (1e15, 1e-9), (1e-17, 1e-25)],
)
def test_intermediates_beyond_the_range(norm, rng, spread, cotangent):
    """The sum of squares, the variance, its gradient, and the sum of dy * (x - mean)."""
    x = norm.images(rng, [spread, -spread, spread / 2, -spread / 2])
    dy = np.float32(cotangent * (np.sign(x) + rng.random(x.shape)))
    y, gradients, expected = norm(x, dy, **({} if spread > 1 else dict(epsilon=0)))
    assert_close(y, expected.y)
    for name, gradient in gradients.items():
        assert_each_channel_close(gradient, expected.gradients(wide(dy))[name], name)


def test_one_square_beyond_the_range_beside_padding(norm, rng):
    x = norm.images(rng, [1, 2, 3, np.inf])
    x[:, 0, 4], mask = 5e19, np.isfinite(x)
    y, _, expected = norm(x, normal(rng, x.shape) * mask, mask, activation="silu")
    assert_close(y[mask], expected.y[mask])


@pytest.mark.parametrize("shards", [None, "shards"])
def test_a_variance_beyond_the_range_is_nan_and_the_result_is_right(backend, shards, rng):
    x = np.float32(rng.normal(size=(64, 3)) * [1e20, 1e30, 1])
    # One shard is constant, so only the gap between the shards overflows.
    x[:32, 0], x[32:, 0] = 1e20, -1e20
    each = functools.partial(jaxmps.batch_norm, axis_name=shards, backend=backend)
    parts, expected = x.reshape(2 if shards else 1, -1, 3), oracle.Norm(wide(x))
    y, moments = run(jax.vmap(each, axis_name=shards), parts, backend=backend)
    assert_close(y.reshape(x.shape), expected.y)
    assert_close(moments.variance[0], [np.nan, np.nan, expected.variance[2, 0]])


@pytest.mark.parametrize("shape", [(2, 3, 4), (4096, 4, 4), (2, 300, 4)], ids=str)
def test_every_norm_has_one_range(native_backend, shape, rng):
    """The image norms run as rows on some shapes. Only `accelerate` gives a norm a shift."""
    x, shift = np.float32(rng.normal(0, 1e25, shape)), np.float32([[[0, 1e26, 0, 0]]])

    def shifted(x):
        return jaxmps.group_norm(x + shift, num_groups=2)

    for function, expected in [
        (jaxmps.instance_norm, oracle.Norm(wide(x), groups=4)),
        (jaxmps.accelerate(shifted), oracle.Norm(wide(x) + shift, groups=2)),
        (jaxmps.layer_norm, oracle.RowNorm(wide(x), centred=True)),
    ]:
        assert_close(run(function, x, backend=native_backend), expected.y)


@pytest.mark.parametrize("shards", [None, "shards"])
def test_huge_spreads_in_both_modes_and_over_shards(backend, shards, rng):
    x = np.float32(np.stack([np.resize([1e18, -1e18], 4096), rng.normal(0, 1e15, 4096)], 1))
    dy = np.float32(rng.normal(0, 1e-9, x.shape))

    def both(x, dy):
        def norm(x):
            each = functools.partial(jaxmps.batch_norm, axis_name=shards, backend=backend)
            parts = x.reshape(2 if shards else 1, -1, 2)
            y, moments = jax.vmap(each, axis_name=shards)(parts)
            return y.reshape(x.shape), moments.variance[0]

        y, pullback, variance = jax.vjp(norm, x, has_aux=True)
        return y, variance, pullback(dy)[0], jax.jvp(norm, (x,), (1e35 * dy,))[1][0]

    y, variance, dx, tangent = run(both, x, dy, backend=backend, calls=2)
    expected = oracle.Norm(wide(x))
    assert_close(y, expected.y)
    np.testing.assert_allclose(variance, expected.variance[:, 0], rtol=1e-5)
    # With a gamma of 1, the Jacobian is symmetric.
    for found in dx, np.float32(tangent / 1e35):
        for channel, wanted in enumerate(expected.gradients(wide(dy))["x"].T):
            assert_close(found[:, channel], wanted, scale=0)


def test_frozen_statistics_beside_nan_padding(backend, rng):
    x, mask = normal(rng, (6, 4)), rng.random((6, 1)) < 0.5
    arrays = dict(x=np.where(mask, x, np.nan), residual=np.where(mask, x, np.inf))
    arrays |= {
        name: np.float32(rng.uniform(1, 2, 4)) for name in ("gamma", "beta", "mean", "variance")
    }
    dy, options = normal(rng, x.shape) * mask, dict(activation="gelu")
    _, gradients = differentiate(
        jaxmps.batch_norm_inference, arrays, dy, dict(mask=mask), **options, backend=backend
    )
    expected = oracle.Norm(**wide(arrays | dict(x=x, residual=x)), **options)
    for name, gradient in gradients.items():
        assert_close(gradient, expected.gradients(wide(dy))[name], name)


def test_a_small_gelu_keeps_its_digits(backend):
    z = np.float32([[-5], [-7]])
    options = dict(epsilon=0, activation="gelu", backend=backend)
    y = run(lambda z: jaxmps.batch_norm_inference(z, 1, 0, 0, 1, **options), z, backend=backend)
    inner = np.sqrt(2 / np.pi) * (wide(z) + 0.044715 * wide(z) ** 3)
    np.testing.assert_allclose(y, z / (1 + np.exp(-2 * inner)), rtol=1e-5)


@pytest.mark.parametrize("function", [_batch_norm, jaxmps.layer_norm], ids=["batch", "layer"])
def test_the_reference_at_every_scale(function, rng):
    """Its sums of squares change their unit with the size. Each statistic has its own here."""
    sizes = 2.0 ** np.arange(-40, 62, 3)[:, None]
    outlier = np.r_[-1, np.full(299, 1e-7)] * sizes
    x = np.float32(np.r_[rng.normal(3, 1, (len(sizes), 300)) * sizes, outlier])
    constants = np.float32(np.outer([1.1e9, -1.3e21, 7e29, -3e37, 3e38], np.ones(300)))
    options = dict(channel_axis=0) if function is _batch_norm else {}
    with on("reference") as backend:
        norm = functools.partial(function, backend=backend, **options)
        y = run(lambda x: norm(x=x, epsilon=0), x, backend=backend)
        assert not run(lambda x: norm(x=x), constants, backend=backend).any()
    assert_close(y, oracle.Norm(wide(x), channel_axis=0, epsilon=0).y)
