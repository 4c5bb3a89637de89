"""The frameworks' norms, hand-written ones and jaxmps's own, with their neighbours."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerated import assert_becomes, assert_rounds_like, outcomes
from flax import nnx
from frameworks import assert_trees_close, randomized
from harness import normal, run, wide
from jax import lax

import jaxmps

SHAPE = (3, 4, 5, 6)


def mean(x):
    return x.mean(-1, keepdims=True)


def rms(x, gamma):
    return x * lax.rsqrt(mean(x**2) + 1e-2) * gamma


def layer(x, gamma):
    return (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-2) * gamma


def batch(x, gamma):
    centred = x - x.mean((0, 1, 2), keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean((0, 1, 2), keepdims=True) + 1e-2) * gamma


def batch_moments(x):
    return x.mean((0, 1, 2), keepdims=True), x.var((0, 1, 2), keepdims=True)


def folded(x, mean, variance, gamma, beta):
    factor = gamma * lax.rsqrt(variance + 1e-2)
    return x * factor + (beta - mean * factor)


@pytest.fixture
def arrays(rng):
    """x, a gamma, and another array like x."""
    return [normal(rng, shape, "float64", 0.5) for shape in (SHAPE, (1, 1, 1, 6), SHAPE)]


LINEN = {
    "batch": (nn.BatchNorm(False), "batch_norm"),
    "batch, two passes": (nn.BatchNorm(False, use_fast_variance=False), "batch_norm"),
    "batch, channels first": (nn.BatchNorm(False, axis=1, use_bias=False), "batch_norm"),
    "batch, frozen": (nn.BatchNorm(True), "batch_norm_inference"),
    "group": (nn.GroupNorm(2), "group_norm"),
    "group, by size": (nn.GroupNorm(None, 2, use_scale=False), "group_norm"),
    "instance": (nn.InstanceNorm(epsilon=0.1), "instance_norm"),
    "layer": (nn.LayerNorm(), "layer_norm"),
    "layer, two axes": (nn.LayerNorm(reduction_axes=(2, 3), feature_axes=(2, 3)), "layer_norm"),
    "RMS": (nn.RMSNorm(), "rms_norm"),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen(exact_backend, rng, arrays, name):
    module, outcome = LINEN[name]
    types = jax.eval_shape(module.init, jax.random.key(0), arrays[0])
    variables = jax.tree.map(lambda like: rng.uniform(0.5, 1.5, like.shape), types)
    apply = functools.partial(module.apply, mutable=["batch_stats"])
    assert_becomes(outcome, apply, variables, arrays[0], backend=exact_backend)


@pytest.mark.parametrize(
    ("name", "shapes", "outcome"),
    [
        ("batch", [(1, 1, 1, 6)], "batch_norm + shift"),
        ("batch, frozen", [(1, 1, 1, 6)], "batch_norm_inference + shift"),
        ("instance", [(3, 1, 1, 6)], "instance_norm + shift"),
        ("group", [(1, 1, 1, 6), (3, 1, 1, 6)], "group_norm + shift"),
        ("group", [(3, 1, 1, 1)], "group_norm + shift"),
        ("batch", [(1, 1, 1, 1)], "batch_norm + shift"),
        ("batch", [(3, 1, 1, 6)], "batch_norm"),
        ("group", [(1, 4, 1, 6)], "group_norm"),
    ],
)
def test_a_bias_or_an_embedding_before(exact_backend, rng, arrays, name, shapes, outcome):
    module, _ = LINEN[name]
    types = jax.eval_shape(module.init, jax.random.key(0), arrays[0])
    variables = jax.tree.map(lambda like: rng.uniform(0.5, 1.5, like.shape), types)

    def apply(variables, x, shifts):
        return module.apply(variables, sum(shifts, x), mutable=["batch_stats"])

    shifts = [normal(rng, shape, "float64") for shape in shapes]
    assert_becomes(outcome, apply, variables, arrays[0], shifts, backend=exact_backend)


def test_a_shift_is_not_fused_if_the_sum_is_needed(exact_backend, arrays):
    def both(x, gamma):
        total = x + gamma
        return batch(total, gamma), total

    assert_becomes("batch_norm", both, *arrays[:2], backend=exact_backend)


def test_our_own_norm_fuses_a_shift(exact_backend, arrays):
    def own(x, shift):
        return jaxmps.group_norm(shift + x, num_groups=2)

    assert_becomes("group_norm + shift", own, *arrays[:2], backend=exact_backend)


def test_a_shift_is_not_fused_before_a_masked_norm(exact_backend, rng, arrays):
    mask = rng.random(arrays[0].shape) < 0.7

    def own(x, shift):
        return jax.nn.silu(jaxmps.group_norm(x + shift, num_groups=2, mask=mask))

    assert_becomes("group_norm + silu", own, *arrays[:2], backend=exact_backend)


def test_our_own_batch_norm_is_left_if_gamma_differs_by_example(exact_backend, rng, arrays):
    def own(x, gamma):
        return jaxmps.batch_norm(x, gamma)[0]

    outcome = "not replaced: it already calls jaxmps, and there is nothing more to fuse"
    gamma = normal(rng, (3, 1, 1, 6), "float64")
    assert_becomes(outcome, own, arrays[0], gamma, backend=exact_backend)


def test_a_shift_that_cancels_still_passes_on_nan(exact_backend, arrays):
    x, gamma, _ = arrays
    shift = gamma.copy()
    shift[..., 0] = jnp.inf
    y, _ = jax.vjp(jaxmps.accelerate(lambda x: batch(x + shift, gamma)), x)
    assert jnp.isnan(y[..., 0]).all() and jnp.isfinite(y[..., 1:]).all()


NNX = {
    "batch_norm": nnx.BatchNorm,
    "batch_norm_inference": functools.partial(nnx.BatchNorm, use_running_average=True),
    "group_norm": functools.partial(nnx.GroupNorm, num_groups=3),
    "instance_norm": nnx.InstanceNorm,
    "layer_norm": nnx.LayerNorm,
    "rms_norm": nnx.RMSNorm,
}


@pytest.mark.parametrize("outcome", NNX)
def test_nnx(exact_backend, rng, arrays, outcome):
    structure, state = nnx.split(NNX[outcome](6, rngs=nnx.Rngs(0)))

    def apply(state, x):
        return nnx.merge(structure, state, copy=True)(x)

    assert_becomes(outcome, apply, randomized(rng, wide(state)), arrays[0], backend=exact_backend)


EQUINOX = {
    "group_norm": lambda: eqx.nn.GroupNorm(2, 4),
    "instance_norm": lambda: eqx.nn.GroupNorm(4, 4),
    "layer_norm": lambda: eqx.nn.LayerNorm(SHAPE[1:]),
    "rms_norm": lambda: eqx.nn.RMSNorm(SHAPE[1:]),
}


@pytest.mark.parametrize("outcome", EQUINOX)
def test_equinox(exact_backend, rng, arrays, outcome):
    module = randomized(rng, EQUINOX[outcome]())
    assert_becomes(outcome, lambda m, x: jax.vmap(m)(x), module, arrays[0], backend=exact_backend)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_in_inference(exact_backend, rng, arrays, mode):
    module, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode=mode)

    with jax.numpy_rank_promotion("allow"):
        _, trained = jax.vmap(module, (0, None), (0, None), "batch")(arrays[2], state)
        frozen = jax.vmap(lambda x: eqx.nn.inference_mode(module)(x, trained)[0])
        assert_becomes("batch_norm_inference", frozen, arrays[0], backend=exact_backend)


def whole(x):
    return jax.nn.standardize(x, range(x.ndim), epsilon=1e-2)


FORMULAS = {
    "rms_norm": [
        lambda x, g, _: rms(x, 1 + g),
        lambda x, g, _: g * (x / jnp.sqrt(1e-2 + mean(jnp.square(x)))),
        lambda x, g, _: x * (mean(x * x) + 1e-2) ** -0.5,
        lambda x, g, _: x * jnp.reciprocal(jnp.sqrt((x**2).sum(-1)[..., None] / 6 + 1e-2)) * g,
    ],
    "layer_norm": [
        lambda x, g, _: layer(x, g) + g[..., ::-1],
        lambda x, g, _: (x - mean(x)) * (g * lax.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-2)),
        lambda x, g, _: jax.nn.standardize(x, epsilon=1e-2),
        lambda x, g, _: folded(x, mean(x), x.var(-1, keepdims=True), g, g[..., ::-1]),
    ],
    "layer_norm + modulation": [lambda x, g, o: layer(x, 1 + o[:, :1, :1]) + o[:, 1:2, :1]],
    "add_rms_norm": [lambda x, g, o: rms(x + o, g), lambda x, g, o: (rms(t := o + x, g), t)],
    # The sum is also the norm's beta, so it must exist first.
    "layer_norm + relu": [lambda x, g, o: jax.nn.relu(whole(t := x + o) + t)],
    "add_layer_norm + gelu": [lambda x, g, o: jax.nn.gelu(layer(x + o, g))],
    "batch_norm_inference": [
        lambda x, g, _: folded(x, g, jnp.exp(g), jnp.sin(g), 2 * g),
        lambda x, g, _: x * (k := lax.rsqrt(jnp.exp(g) + 1e-2)) - g * k,
    ],
    "batch_norm + residual": [lambda x, g, o: o + batch(x, g)],
    "batch_norm + residual + relu": [lambda x, g, o: jax.nn.relu(batch(x, g) + x)],
    "batch_norm + relu": [lambda x, g, o: jax.nn.relu(batch(x, g)) + o],
    "batch_norm + relu6": [lambda x, g, o: jax.nn.relu6(batch(x, 4 * g))],
    "batch_norm + leaky_relu": [lambda x, g, o: jax.nn.leaky_relu(batch(x, g), 0.3)],
    "batch_norm + hard_swish": [lambda x, g, o: jax.nn.hard_swish(batch(x, 4 * g))],
    "batch_norm + gelu_exact": [lambda x, g, o: jax.nn.gelu(batch(x, g), approximate=False)],
    "batch_norm + silu": [lambda x, g, o: (y := batch(x, g)) * jax.nn.sigmoid(y)],
    "batch_norm": [
        lambda x, g, _: folded(x, *batch_moments(x), g, g[..., ::-1]),
        lambda x, g, _: (lambda m, v: (folded(x, m, v, g, -g), m.ravel(), v))(*batch_moments(x)),
        # Something else needs the value before the activation, or it only looks like one.
        lambda x, g, o: (jax.nn.relu(y := batch(x, g)), y),
        lambda x, g, o: (y := batch(x, g)) * jax.nn.sigmoid(1.7 * y),
        lambda x, g, o: (y := batch(x, g)) * jax.nn.sigmoid(y[::-1]),
    ],
    "not replaced: it sums, or divides by a number other than the count": [
        lambda x, g, _: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-2),
        lambda x, g, _: (x - mean(x)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True) + 1e-2),
    ],
    "not replaced: it has no epsilon inside the root": [
        lambda x, g, _: x / (jnp.sqrt(mean(x * x)) + 1e-2),
    ],
    "not replaced: only layer and RMS norm can take an epsilon that is traced": [
        lambda x, g, o: (x - g) * lax.rsqrt(jnp.exp(g) + jnp.exp(o[0, 0, 0, 0]))
    ],
    "not replaced: it has a stop_gradient": [
        lambda x, g, _: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + 1e-2)
    ],
    "not replaced: it has a mask": [
        lambda x, g, o: x * lax.rsqrt((x * x).mean(-1, keepdims=True, where=o < 9) + 1e-2)
    ],
    "not replaced: it matches no known formula": [
        lambda x, g, o: o * lax.rsqrt(mean(x * x) + 1e-2),
        # Only one of the two terms has gamma.
        lambda x, g, _: x * (k := lax.rsqrt(x.var(-1, keepdims=True) + 1e-2)) * g - mean(x) * k,
        lambda x, g, _: (x - mean(x)) * lax.rsqrt(mean(x * x) + 1e-2),
    ],
    "not replaced: something else uses one of its intermediate values": [
        lambda x, g, _: (x * (scale := lax.rsqrt(mean(x * x) + 1e-2)), scale)
    ],
    # jaxmps's own.
    "group_norm + residual + relu": [
        lambda x, g, o: jax.nn.relu(jaxmps.group_norm(x, g, num_groups=2) + o)
    ],
    "instance_norm + silu": [lambda x, g, o: jax.nn.silu(jaxmps.instance_norm(x, g, g))],
    "batch_norm + residual + gelu": [
        lambda x, g, o: (jax.nn.gelu((r := jaxmps.batch_norm(x, g))[0] + o), r[1].variance)
    ],
    "batch_norm_inference + relu": [
        lambda x, g, o: jax.nn.relu(
            jaxmps.batch_norm_inference(x, g, None, mean=g.ravel(), variance=g.ravel() ** 2)
        )
    ],
    "add_layer_norm": [lambda x, g, o: jaxmps.layer_norm(x + o, g.ravel(), gamma_offset=1.0)],
    "not replaced: it already calls jaxmps, and there is nothing more to fuse": [
        lambda x, g, o: jaxmps.rms_norm(x, g.ravel(), activation="relu") + o
    ],
}


@pytest.mark.parametrize(
    ("outcome", "index"), [(name, i) for name in FORMULAS for i in range(len(FORMULAS[name]))]
)
def test_formulas(exact_backend, arrays, outcome, index):
    assert_becomes(outcome, FORMULAS[outcome][index], *arrays, backend=exact_backend)


@pytest.mark.parametrize("width", [6, 300, 70000])
def test_an_epsilon_that_is_traced(exact_backend, rng, width):
    x, branch = (normal(rng, (2, width), "float64", spread=0.1) for _ in range(2))

    def function(x, epsilon):
        return jnp.sin(jax.nn.standardize(x + branch, epsilon=epsilon)).sum()

    assert outcomes(function, x, np.float64(0.1)) == {
        "add_layer_norm, unless its epsilon is differentiated": 1
    }
    # The kernels have no gradient by epsilon, so the original runs if that is wanted.
    for argnums, calls in [(0, 2), ((0, 1), 0)]:
        ours, theirs = (
            jax.vmap(jax.value_and_grad(f, argnums), (None, 0))
            for f in (jaxmps.accelerate(function), function)
        )
        epsilons = np.array([0.1, 0.01, 3])
        actual = run(ours, x, epsilons, backend=exact_backend, calls=calls)
        assert_trees_close(actual, jax.jit(theirs)(x, epsilons))


@pytest.mark.parametrize("norm", ["batch_norm", "instance_norm", "layer_norm"])
@pytest.mark.parametrize("images", [1, 3])
def test_own_norms_keep_their_mask(exact_backend, arrays, norm, images):
    def function(x, gamma, other):
        y = getattr(jaxmps, norm)(x, gamma, mask=other[..., :1] > 0)
        return jax.nn.silu((y[0] if norm == "batch_norm" else y) + 1)

    arrays = [array[:images] for array in arrays]
    (outcome,) = outcomes(function, *arrays)
    assert_becomes(outcome, function, *arrays, backend=exact_backend)


def test_statistics_of_other_rows_are_no_norm(exact_backend, rng):
    def function(x):
        return x * lax.rsqrt(mean(x * x).T + 1e-2)

    outcome = "not replaced: it matches no known formula"
    assert_becomes(outcome, function, normal(rng, (5, 5), "float64"), backend=exact_backend)


def llama(x, gamma):
    return rms(x.astype("float32"), 1).astype(x.dtype) * gamma.astype(x.dtype)


def gemma(x, gamma):
    return rms(x.astype("float32"), 1 + gamma).astype(x.dtype)


def widened(x, gamma):
    y = layer(x.astype("float32"), gamma)
    return y.astype(x.dtype), -y.astype(x.dtype)


def promoted(x, gamma):
    return nn.LayerNorm(use_bias=False).apply({"params": {"scale": gamma.ravel()}}, x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("function", [llama, gemma, widened, promoted])
def test_half_precision_keeps_its_types_and_loses_no_digits(exact_backend, arrays, function, dtype):
    args = arrays[0].astype(jnp.dtype(dtype)), arrays[1].astype("float32")
    assert [*outcomes(function, *args)] in (["rms_norm"], ["layer_norm"])
    # Of gamma, of the gradient that comes in, and of the result.
    assert_rounds_like(function, function, *args, backend=exact_backend, roundings=3)
