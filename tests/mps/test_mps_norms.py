"""The norm kernels of jaxmps.mps, and their states."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_close, kernels_in, normal, run, wide
from jax import lax
from jax.sharding import PartitionSpec

from jaxmps import mps

FLT_MIN = 1.1754943508222875e-38
SHAPE = (6, 3, 5, 4)

pytestmark = pytest.mark.usefixtures("native_backend")


@pytest.fixture
def arrays(rng):
    """x, whose images differ in their means, dy, gamma and beta."""
    x = normal(rng, SHAPE) + normal(rng, (6, 1, 1, 4), mean=2, spread=3)
    return x, normal(rng, SHAPE), normal(rng, 4), normal(rng, 4)


def batch_norm(gamma, beta, mean=None, variance=None, **options):
    source = mps.BatchNormalizationDataSource(gamma, beta, mean, variance, epsilon=1e-5)
    return mps.BatchNormalization(source, **options)


def image_norm(gamma, beta, groups, **options):
    if groups == 4:
        return mps.InstanceNormalization(
            mps.InstanceNormalizationDataSource(gamma, beta), **options
        )
    return mps.GroupNormalization(mps.GroupNormalizationDataSource(gamma, beta, groups), **options)


def in_parts(bn, xs, dys):
    state = bn.result_state()
    for x in xs:
        state = bn.statistics(x, state)
    assert state.gradient_for_gamma is None and state.gradient_for_beta is None
    y = jnp.concatenate([bn(x, state) for x in xs])
    for x, dy in zip(xs, dys, strict=True):
        state = bn.statistics_gradient(dy, x, state)
    dx = jnp.concatenate([bn.gradient(dy, x, state) for x, dy in zip(xs, dys, strict=True)])
    return y, dx, state


def check_batch(found, arrays, activation=None):
    y, dx, state = found
    x, dy, gamma, beta = wide(arrays)
    norm = oracle.Norm(x, gamma, beta, activation=activation)
    gradients = norm.gradients(dy)
    assert_close(y, norm.y)
    assert_close(dx, gradients["x"])
    assert_close(state.mean, norm.mean[:, 0])
    assert_close(state.variance, norm.variance[:, 0])
    assert_close(state.gradient_for_gamma, gradients["gamma"])
    assert_close(state.gradient_for_beta, gradients["beta"])
    np.testing.assert_array_equal([state.gamma, state.beta], [gamma, beta])


def test_batch_norm_in_unequal_parts(backend, arrays):
    x, dy, gamma, beta = arrays
    bn = batch_norm(gamma, beta, activation=["leaky_relu", 0.2], backend=backend)
    found = run(in_parts, bn, np.split(x, [1]), np.split(dy, [1]), backend=backend, calls=8)
    check_batch(found, arrays, ("leaky_relu", 0.2))


@pytest.mark.parametrize(("spread", "cotangent"), [(1e15, 1e-9), (1e18, 1)])
def test_batch_norm_beyond_the_range_of_the_variances_gradient(arrays, spread, cotangent):
    x, dy, gamma, beta = spread * arrays[0], cotangent * arrays[1], *arrays[2:]
    y, dx, _ = jax.jit(in_parts)(batch_norm(gamma, beta), np.split(x, [1]), np.split(dy, [1]))
    norm = oracle.Norm(*wide((x, gamma, beta)))
    assert_close(y, norm.y)
    assert_close(dx, norm.gradients(wide(dy))["x"], scale=0)


def test_batch_norm_eagerly_and_again_after_reset(arrays):
    x, dy, gamma, beta = arrays
    bn = batch_norm(gamma, beta)
    found = in_parts(bn, [x], [dy])
    check_batch(found, arrays)
    assert isinstance(found[2].batch_normalization, mps.BatchNormalization)

    bn = bn.reload_gamma_and_beta(mps.GammaAndBetaState(2 * gamma))
    state = bn.statistics(dy, found[2].reset())
    assert state.gradient_for_gamma is None
    assert_close(state.mean, wide(dy).mean((0, 1, 2)))
    np.testing.assert_array_equal([state.gamma, state.beta], [2 * gamma, beta])


def test_batch_norm_folded_with_scan(native_backend, arrays):
    def scanned(bn, x, dy):
        parts = dy.reshape(3, 2, *SHAPE[1:]), x.reshape(3, 2, *SHAPE[1:])
        state, _ = lax.scan(lambda s, x: (bn.statistics(x, s), None), bn.result_state(), parts[1])
        y = lax.map(lambda x: bn(x, state), parts[1])
        state, _ = lax.scan(
            lambda s, part: (bn.statistics_gradient(*part, s), None),
            state.with_zero_gradients(),
            parts,
        )
        dx = lax.map(lambda part: bn.gradient(*part, state), parts)
        return y.reshape(SHAPE), dx.reshape(SHAPE), state

    x, dy, gamma, beta = arrays
    bn = batch_norm(gamma, beta, activation="silu")
    check_batch(run(scanned, bn, x, dy, backend=native_backend, calls=4), arrays, "silu")


def test_parts_with_a_large_mean_lose_nothing():
    bn, x = batch_norm([1], [0]), np.float32([10000, 10001, 10002, 10003]).reshape(4, 1, 1, 1)
    y, _, state = jax.jit(in_parts)(bn, np.split(x, 2), np.split(x, 2))
    assert (state.mean, state.variance) == (10001.5, 1.25)
    assert y[0].item() == pytest.approx(-1.341635, abs=1e-6)


def test_batch_norm_by_autodiff_and_in_inference(native_backend, arrays):
    def both(bn, x, dy):
        _, pullback = jax.vjp(lambda bn, x: bn(x, bn.statistics(x, bn.result_state())), bn, x)
        return *pullback(dy), bn(x)

    x, dy, gamma, beta = arrays
    bn = batch_norm(gamma, beta, beta, gamma**2, activation="relu")
    dbn, dx, inferred = run(both, bn, x, dy, backend=native_backend, calls=4)
    x, dy, gamma, beta = wide(arrays)
    gradients = oracle.Norm(x, gamma, beta, activation="relu").gradients(dy)
    for name, found in dict(x=dx, gamma=dbn.gamma, beta=dbn.beta).items():
        assert_close(found, gradients[name], name)
    assert_close(inferred, oracle.Norm(x, gamma, beta, 0, beta, gamma**2, activation="relu").y)


@pytest.mark.parametrize("groups", [4, 2], ids=["instance", "group"])
def test_image_norms_keep_each_images_gradients(backend, arrays, groups):
    def both(norm, x, dy):
        y, states = norm(x)
        return y, *norm.gradient(dy, x, states), jax.vjp(lambda n: n(x)[0], norm)[1](dy)[0]

    x, dy, gamma, beta = arrays
    norm = image_norm(gamma, beta, groups, backend=backend)
    y, dx, states, dnorm = run(both, norm, x, dy, backend=backend, calls=2)
    x, dy, gamma, beta = wide(arrays)
    rows = np.tile(gamma, (6, 1)), np.tile(beta, (6, 1))
    expected = oracle.Norm(x, *rows, groups=groups, epsilon=FLT_MIN)
    gradients = expected.gradients(dy)
    assert_close(y, expected.y)
    assert_close(dx, gradients["x"])
    assert_close(states.gradient_for_gamma, gradients["gamma"])
    assert_close([state.gradient_for_beta for state in states], gradients["beta"])
    assert_close(dnorm.gamma, gradients["gamma"].sum(0))
    assert_close(dnorm.beta, gradients["beta"].sum(0))
    assert len(states) == 6 and states[-1].gamma.shape == (4,)


def test_a_constant_image_gives_beta_with_the_default_epsilon(backend):
    gamma, beta = np.float32([3, -40]), np.float32([0.5, -1])
    x = np.full((2, 7, 1, 2), 1234.567, np.float32)
    norm = mps.InstanceNormalization(
        mps.InstanceNormalizationDataSource(gamma, beta), backend=backend
    )
    bn = mps.BatchNormalization(mps.BatchNormalizationDataSource(gamma, beta), backend=backend)
    assert norm.epsilon == bn.epsilon == FLT_MIN

    def both(x, dy):
        y, states = norm(x)
        return (y, *norm.gradient(dy, x, states)), in_parts(bn, [x[:1], x[1:]], [dy[:1], dy[1:]])

    for y, dx, state in run(both, x, np.ones_like(x), backend=backend):
        np.testing.assert_array_equal(y, np.broadcast_to(beta, x.shape))
        np.testing.assert_array_equal(state.gradient_for_gamma, 0)
        assert np.isfinite(dx).all()


def test_gradient_steps_launch_no_forward_kernel(arrays):
    x, dy, gamma, beta = arrays
    bn, norm = batch_norm(gamma, beta), image_norm(gamma, beta, 4)
    state, states = in_parts(bn, [x], [dy])[2], norm(x)[1]
    for step, carried in (
        (bn.statistics_gradient, state),
        (bn.gradient, state),
        (norm.gradient, states),
    ):
        kernels = kernels_in(jax.jit(step).lower(dy, x, carried).as_text())
        assert kernels and all("backward" in name for name in kernels), kernels


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_types(arrays, dtype):
    with jax.enable_x64(dtype == "float64"):
        x, dy = (array.astype(jnp.dtype(dtype)) for array in arrays[:2])
        gamma, beta = wide(arrays[2:]) if dtype == "float64" else arrays[2:]
        found = jax.jit(in_parts)(batch_norm(gamma, beta), np.split(x, 2), np.split(dy, 2))
        assert found[0].dtype == found[1].dtype == dtype and found[2].mean.dtype == gamma.dtype
        check_batch(found, (x, dy, gamma, beta))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_batch(arrays, axis_type):
    x, dy, gamma, beta = arrays
    kinds = (getattr(jax.sharding.AxisType, axis_type),)
    mesh = jax.make_mesh((2,), ("batch",), kinds, devices=jax.devices("cpu")[:2])

    def both(x, dy):
        norm = image_norm(gamma, beta, 4)
        return in_parts(batch_norm(gamma, beta), [x], [dy]), norm.gradient(dy, x, norm(x)[1])[1]

    with jax.default_device(None), jax.set_mesh(mesh):
        found, states = jax.jit(both)(*jax.device_put((x, dy), PartitionSpec("batch")))
    check_batch(found, arrays)
    assert_close(states.gradient_for_beta, wide(dy).sum((1, 2)))


def test_under_shard_map_a_state_keeps_to_its_own_images(arrays):
    x, dy, gamma, beta = arrays
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "batch")

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec("batch"), out_specs=PartitionSpec("batch"))
    def both(x, dy):
        norm = image_norm(gamma, beta, 4)
        state = in_parts(batch_norm(gamma, beta), [x], [dy])[2]
        return state.gradient_for_beta[None], norm.gradient(dy, x, norm(x)[1])[1].gradient_for_beta

    with jax.default_device(None):
        of_shards, of_images = jax.jit(both)(x, dy)
    assert_close(of_shards, wide(dy).reshape(2, -1, 4).sum(1))
    assert_close(of_images, wide(dy).sum((1, 2)))


X = np.ones(SHAPE, np.float32)


def measured(bn):
    return bn.statistics(X, bn.result_state())


@pytest.mark.parametrize("under_jit", [False, True])
@pytest.mark.parametrize(
    "call, message",
    [
        (lambda bn: bn(X, bn.result_state()), r"normalising needs .* statistics\(source"),
        (lambda bn: bn(X, measured(bn).reset()), r"normalising needs .* statistics\(source"),
        (lambda bn: bn.statistics_gradient(X, X, bn.result_state()), r"through statistics\("),
        (lambda bn: bn.gradient(X, X, measured(bn)), r"through statistics_gradient\("),
        (lambda bn: bn.gradient(X, X, measured(bn).with_zero_gradients()), "has seen 0 images"),
        (
            lambda bn: bn.gradient(
                X, X, bn.statistics_gradient(X, X, bn.statistics(X, measured(bn)))
            ),
            "has seen 6 images, and statistics 12",
        ),
        (lambda bn: bn.statistics(X, bn.statistics_gradient(X, X, measured(bn))), r"state.reset\("),
        (lambda bn: bn(X), "inference needs the data source's mean"),
    ],
)
def test_a_step_out_of_order_names_the_missing_one(call, message, under_jit):
    with pytest.raises(ValueError, match=message):
        (jax.jit(call) if under_jit else call)(batch_norm(np.ones(4), np.zeros(4)))


def test_a_step_out_of_order_that_tracing_cannot_see_gives_nan():
    bn = batch_norm(np.ones(4), np.zeros(4))
    assert np.isnan(jax.jit(lambda state: bn(X, state))(bn.result_state())).all()
    unfinished = measured(bn).with_zero_gradients()
    assert np.isnan(jax.jit(bn.gradient)(X, X, unfinished)).all()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda bn, norm: mps.BatchNormalizationState(), "only its kernel"),
        (lambda bn, norm: mps.InstanceNormalizationGradientState(), "only its kernel"),
        (lambda bn, norm: norm(X[..., :3]), r"4 feature channels on its last; got \(6, 3, 5, 3\)"),
        (lambda bn, norm: bn.statistics(X[..., :3], bn.result_state()), "4 feature channels"),
        (lambda bn, norm: bn(X, batch_norm([1], [0]).result_state()), "this kernel's 4 feature"),
        (lambda bn, norm: bn(X, norm(X)[1]), "result_state"),
        (lambda bn, norm: norm.gradient(X[:2], X[:2], norm(X)[1]), "come from a source of shape"),
        (lambda bn, norm: norm.gradient(X[:2], X, norm(X)[1]), "must have the source's shape"),
        (lambda bn, norm: norm.gradient(X, X, bn.result_state()), "states must be the Instance"),
        (lambda bn, norm: norm.reload_gamma_and_beta(mps.GammaAndBetaState([1])), "each of the 4"),
        (lambda bn, norm: norm.reload_gamma_and_beta((None, None)), "returns the pair"),
        (lambda bn, norm: norm.replace(epsilon=-1), "epsilon must be"),
        (lambda bn, norm: bn.replace(activation="tanh"), "activation must be"),
        (lambda bn, norm: mps.GroupNormalization(norm), "the attribute 'number_of_groups'"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=f"jaxmps.mps.*{message}"):
        call(batch_norm(np.ones(4), np.zeros(4)), image_norm(np.ones(4), np.zeros(4), 4))


def test_objects_are_immutable():
    bn = batch_norm(np.ones(4), np.zeros(4))
    with pytest.raises(AttributeError, match=r"replace\(epsilon="):
        bn.epsilon = 1.0
    assert (bn.replace(epsilon=1.0).epsilon, bn.epsilon) == (1.0, 1e-5)


def test_help_shows_the_constructors_arguments():
    parameters = inspect.signature(mps.BatchNormalization).parameters
    assert list(parameters) == ["data_source", "activation", "backend"]


@pytest.mark.parametrize("epsilon, scale", [(None, 9.2e18), (1e-5, 316)])
def test_the_documented_gradient_of_a_constant_channel(epsilon, scale):
    norm = mps.InstanceNormalization(mps.InstanceNormalizationDataSource([1], [0], epsilon=epsilon))
    x, dy = np.ones((1, 2, 1, 1), np.float32), np.float32([1, -1]).reshape(1, 2, 1, 1)
    np.testing.assert_allclose(norm.gradient(dy, x, norm(x)[1])[0], scale * dy, rtol=0.01)


@pytest.mark.parametrize("name, approximate", [("gelu_exact", False), ("gelu", True)])
def test_both_gelus_of_the_porting_page(name, approximate):
    source = mps.BatchNormalizationDataSource(None, None, [0], [1])
    x = np.linspace(-3, 3, 13, dtype=np.float32)[:, None]
    y = mps.BatchNormalization(source, activation=name)(x)
    np.testing.assert_allclose(y, jax.nn.gelu(x, approximate), atol=1e-5)
