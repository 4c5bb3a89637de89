"""Programs that resemble a kernel's formula, and mean something else in one respect."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerated import assert_becomes, at_any_size, outcomes, with_gradients
from frameworks import assert_trees_close
from harness import BACKENDS, assert_close, normal, on, run
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec as P
from meshes import make_mesh

import jaxmps
from jaxmps._accelerate.sites import Property

pytestmark = pytest.mark.slow

by_indices = optax.softmax_cross_entropy_with_integer_labels
HEAD, CLASSES = "linear_cross_entropy", 7


def not_replaced(reason):
    return f"not replaced: {reason.value}"


@pytest.fixture
def x(rng):
    return normal(rng, (8, 8), "float64", mean=1)


@pytest.fixture
def head(rng):
    """Hidden states, weights and labels."""
    return *(normal(rng, s, "float64") for s in [(8, 4), (4, CLASSES)]), rng.integers(7, size=8)


def local_mean(x, axis):
    return x.mean(axis, keepdims=True)


def standardised(x, mean, is_centred=True):
    x = x - mean(x) if is_centred else x
    return x * lax.rsqrt(mean(x * x) + 1e-6)


@pytest.mark.parametrize("axis", [0, 1], ids=["over the batch", "over the width"])
@pytest.mark.parametrize("is_centred", [True, False])
def test_a_norm_over_devices_keeps_its_centring(on_cpus, x, axis, is_centred):
    def shard(x):
        return standardised(x, lambda v: lax.pmean(local_mean(v, axis), "data"), is_centred)

    spec = P(*[None] * axis, "data")
    function = jax.shard_map(shard, mesh=make_mesh(), in_specs=spec, out_specs=spec)
    outcome = "batch_norm" if is_centred else not_replaced(Property.NAMED_AXIS)
    assert_becomes(outcome, function, x, backend="cpu")


def test_an_rms_norm_that_returns_no_statistics_of_a_batch_norm(exact_backend, x):
    def function(x):
        square = local_mean(x * x, 0)
        return x * lax.rsqrt(square + 1e-6), square

    assert_becomes(not_replaced(Property.RETURNED_STATISTICS), function, x, backend=exact_backend)


@pytest.mark.parametrize("means", ["ab", "ba", "b"])
def test_a_mean_over_an_axis_along_which_x_is_replicated(on_cpus, x, means):
    def shard(x):
        return standardised(x, lambda v: functools.reduce(lax.pmean, means, local_mean(v, 0)))

    function = jax.shard_map(shard, mesh=make_mesh(a=2, b=2), in_specs=P("a"), out_specs=P("a"))
    assert_becomes(not_replaced(Property.SUM_OF_COPIES), function, x, backend="cpu")


MEANS_BY_DEVICE = {
    "mask": lambda terms, own: (terms * own).sum(),
    "where": lambda terms, own: jnp.where(own, terms, 0).mean(),
    "after a partial sum": lambda terms, own: (terms.reshape(4, 2).sum(1) * own[:4]).sum(),
    "cast": lambda terms, own: lax.pcast(terms, "data", to="varying").sum(),
}


@pytest.mark.parametrize("name", MEANS_BY_DEVICE)
def test_a_replicated_head_with_a_mean_that_varies_by_device(on_cpus, head, name):
    def shard(hidden, weights, labels):
        own = jnp.arange(8) % 4 == lax.axis_index("data")
        return lax.psum(MEANS_BY_DEVICE[name](by_indices(hidden @ weights, labels), own), "data")

    function = jax.shard_map(shard, mesh=make_mesh(), in_specs=P(), out_specs=P())
    assert_becomes(HEAD, function, *head, backend="cpu")


@pytest.mark.parametrize("is_inside", [True, False], ids=["vmap inside", "vmap outside"])
@pytest.mark.parametrize("in_axes", [None, 0])
def test_a_count_spans_its_named_axis(exact_backend, x, is_inside, in_axes):
    def norm(x):
        y, moments = jaxmps.batch_norm(x, axis_name="n")
        return jax.nn.relu(y), moments

    mapped = functools.partial(jax.vmap, in_axes=in_axes, axis_name="n", axis_size=2)
    x = x if in_axes is None else np.stack([x, -x])
    fast = jaxmps.accelerate(mapped(norm)) if is_inside else mapped(jaxmps.accelerate(norm))
    y, moments = run(fast, x, backend=exact_backend)
    assert (moments.count == 16).all()
    assert_trees_close((y, moments), mapped(norm)(x))


@pytest.mark.parametrize("varying", ["x", "gamma"])
@pytest.mark.parametrize("is_ours", [False, True], ids=["by hand", "jaxmps.batch_norm"])
def test_statistics_over_two_axes_with_a_value_that_varies_along_one(on_cpus, x, varying, is_ours):
    def by_hand(x, gamma):
        def mean(value):
            return lax.pmean(lax.pmean(value.mean(0, keepdims=True), "a"), "b")

        deviations = x - mean(x)
        return jax.nn.relu(deviations * lax.rsqrt(mean(deviations**2) + 0.1) * gamma[None])

    def ours(x, gamma):
        options = dict(epsilon=0.1, activation="relu", axis_name=("a", "b"))
        return jaxmps.batch_norm(x, gamma, **options)[0]

    def mapped(norm):
        def shard(x, gamma):
            a, b = lax.axis_index("a"), lax.axis_index("b")
            return norm(x + b, gamma) if varying == "x" else norm(x * (1 + a) + b, gamma + b)

        return jax.shard_map(shard, mesh=make_mesh(a=2, b=2), in_specs=P(), out_specs=P(("a", "b")))

    args = x, x[0]
    fast = mapped(ours) if is_ours else jaxmps.accelerate(mapped(by_hand))
    # A site is not replaced if x is the same along one of the axes that its statistics span.
    calls = int(is_ours or varying == "gamma")
    actual = run(with_gradients(fast, args), *args, backend="cpu", calls=calls)
    assert_trees_close(actual, jax.jit(with_gradients(mapped(by_hand), args))(*args))


@pytest.fixture(params=[name for name in BACKENDS if name not in ("reference", "metal", "mps")])
def any_backend(request, x64, monkeypatch):
    """For the conventions, which each backend's plans must follow."""
    monkeypatch.setenv("JAXMPS_BACKEND", request.param)
    with on(request.param) as name, at_any_size():
        yield name


@pytest.mark.parametrize("cause", ["bias", "weights"])
def test_a_soft_cap_takes_minus_infinity_to_its_limit(any_backend, head, cause):
    hidden, weights, labels = head
    ruled_out = np.where(np.arange(CLASSES) % 2, -np.inf, 0)[None]

    def function(hidden, weights):
        if cause == "bias":
            logits = hidden @ weights + ruled_out
        else:
            logits = jnp.exp(lax.stop_gradient(hidden)) @ (weights + ruled_out)
        return by_indices(2 * jnp.tanh(logits / 2), labels).mean()

    assert_becomes(HEAD, function, hidden, weights, backend=any_backend)


def test_a_label_out_of_range_spoils_a_weighted_mean_without_gradients(exact_backend, head):
    hidden, weights, labels = head
    labels = np.where(np.arange(len(labels)) == 1, CLASSES, labels)

    def function(hidden, weights, labels, shares):
        return (by_indices(hidden @ weights, labels) * shares).sum() / jnp.exp(shares).sum()

    args = hidden, weights, labels, hidden[:, 0]
    assert np.isnan(function(*args))
    assert np.isnan(run(jaxmps.accelerate(function), *args, backend=exact_backend))


def picked(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)[:, 0]


@pytest.mark.parametrize("label", [CLASSES, -100])
@pytest.mark.parametrize("loss", [by_indices, picked])
@pytest.mark.parametrize("reduce", [jnp.mean, jnp.positive], ids=["head", "terms"])
def test_a_label_out_of_range_keeps_its_gradient(any_backend, head, reduce, loss, label):
    hidden, weights, labels = head
    labels[3] = label

    def function(hidden, weights):
        return reduce(loss(hidden @ weights, labels))

    both = with_gradients(jaxmps.accelerate(function), head[:2])
    value, gradients = run(both, hidden, weights, backend=any_backend)
    assert np.isnan(value).sum() == 1 and all(np.isfinite(g).all() for g in gradients[0])
    assert_trees_close((value, gradients), with_gradients(function, head[:2])(hidden, weights))


@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_masked_nan_reaches_the_loss_as_it_would(exact_backend, head, is_dropped):
    hidden, weights, labels = head
    hidden[0, 0], mask = np.nan, np.arange(8.0)

    def function(hidden, weights, mask):
        terms = by_indices(hidden @ weights, labels)
        return (jnp.where(mask > 0, terms, 0) if is_dropped else terms * mask).sum()

    value = run(jaxmps.accelerate(function), hidden, weights, mask, backend=exact_backend)
    assert np.isfinite(value) == is_dropped
    assert_close(value, function(hidden, weights, mask))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, t: jnp.where(t != 0, t * jax.nn.log_softmax(z), 0).sum(-1),
        optax.losses.safe_softmax_cross_entropy,  # the same mask, with another derivative
        optax.softmax_cross_entropy,
    ],
    ids=["masked", "optax's masked", "unmasked"],
)
def test_the_gradient_by_a_label_of_zero(exact_backend, x, rng, loss):
    labels = rng.random(x.shape) * (rng.random(x.shape) < 0.5)
    assert_becomes("cross_entropy", loss, x, labels, backend=exact_backend)


WIDENED = {
    "cross_entropy": lambda x: by_indices(x.astype("float64"), jnp.arange(8)),
    HEAD: lambda x: by_indices((x @ jnp.eye(8, dtype="f")).astype("float64"), jnp.arange(8)).sum(),
    "layer_norm": lambda x: standardised(x.astype("float64"), lambda v: local_mean(v, 1)),
    # Only float64 arithmetic makes the mean as accurate as float32 results need.
    "batch_norm": lambda x: standardised(x.astype("float64"), lambda v: local_mean(v, 0)).astype(
        "float32"
    ),
}


@pytest.mark.parametrize("outcome", WIDENED)
def test_a_cast_to_float64_is_honoured(exact_backend, x, outcome):
    function, x = WIDENED[outcome], np.float32(x + 1e4 * (outcome == "batch_norm"))
    with jax.default_matmul_precision("highest"):
        assert outcomes(function, x) == {outcome: 1}
        actual = run(with_gradients(jaxmps.accelerate(function), [x]), x, backend=exact_backend)
        assert_trees_close(actual, jax.jit(with_gradients(function, [x]))(x))


def rms(x, rsqrt=lax.rsqrt):
    return x * rsqrt(local_mean(x * x, -1) + 1e-2)


@pytest.mark.parametrize(
    "rsqrt",
    [
        functools.partial(lax.rsqrt, accuracy=lax.AccuracyMode.HIGHEST),
        lambda v: set_xla_metadata(tag="mine")(lax.rsqrt)(v),
    ],
    ids=["accuracy", "metadata"],
)
def test_an_unknown_option_leaves_the_site(exact_backend, x, rsqrt):
    assert outcomes(lambda x: rms(x, rsqrt), x) == {not_replaced(Property.UNKNOWN_OPTION): 1}


def test_a_replaced_derivative_rule_of_relu_is_kept(exact_backend, x):
    """Guided backpropagation gives `jax.nn.relu`'s own body another rule."""
    guided = jax.custom_jvp(jax.nn.relu.fun)
    guided.defjvps(lambda tangent, y, x: 2 * tangent)
    assert_becomes("rms_norm", lambda x: guided(rms(x)), x, backend=exact_backend)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_strict_promotion(native_backend, x, dtype):
    def function(x, bias):
        x = (x + bias).astype("float32")
        return standardised(x, lambda v: local_mean(v, 0)) + bias.astype("float32")

    args = jnp.asarray(x, dtype), jnp.ones((1, 8), dtype) / 4
    args = jnp.round(args[0] * 16) / 16, args[1]  # so that their sum is exact
    with at_any_size(), jax.numpy_dtype_promotion("strict"):
        assert outcomes(function, *args) == {"batch_norm + shift": 1}
        y, _ = run(with_gradients(jaxmps.accelerate(function), args), *args, backend=native_backend)
        assert_close(y, function(*args))


@pytest.mark.parametrize("preset", ["DEFAULT", "F32_F32_F32"])
def test_a_head_with_a_dot_algorithm(native_backend, head, preset):
    hidden, weights, labels = np.float32(head[0] // 0.25), np.float32(head[1] // 0.25), head[2]

    def function(hidden, weights):
        logits = jnp.dot(hidden, weights, precision=lax.DotAlgorithmPreset[preset])
        return by_indices(logits, labels).mean()

    with at_any_size():
        assert outcomes(function, hidden, weights) == {HEAD: 1}
        both = jax.value_and_grad(jaxmps.accelerate(function))
        value, _ = run(both, hidden, weights, backend=native_backend)
    assert_close(value, function(hidden, weights))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (rms, (1, 2**31)),
        (lambda x: standardised(x, lambda v: local_mean(v, 0)), (2**32, 2)),
        (lambda x: optax.softmax_cross_entropy(x, jnp.sin(jnp.ones_like(x))), (1, 2**31)),
    ],
    ids=["row", "batch", "classes"],
)
def test_sizes_beyond_a_kernels_limit_are_not_replaced(exact_backend, function, shape):
    x = jax.ShapeDtypeStruct(shape, "float32")
    assert outcomes(function, x) == {not_replaced(Property.TOO_LONG): 1}
    assert jax.eval_shape(jaxmps.accelerate(function), x) == jax.eval_shape(function, x)


@pytest.mark.parametrize("is_disabled", [True, False])
@pytest.mark.parametrize("name", ["accelerate", "head", "batch norm over an axis"])
def test_a_healthy_program_has_no_nan(exact_backend, head, name, is_disabled):
    function = {
        "accelerate": jaxmps.accelerate(lambda h, w, labels: by_indices(rms(h) @ w, labels).mean()),
        "head": jaxmps.linear_cross_entropy,
        "batch norm over an axis": lambda h, w, _: jax.vmap(
            lambda h: jaxmps.batch_norm(h, axis_name="n")[0], axis_name="n"
        )(h.reshape(2, 4, 4))[0, 0, 0],
    }[name]
    expected = jax.value_and_grad(function)(*head)
    with jax.debug_nans(True), jax.disable_jit(is_disabled):
        assert_trees_close(jax.value_and_grad(function)(*head), expected)


def test_statistics_stay_unmapped_where_only_gamma_is_mapped(exact_backend, x):
    def norm(gamma, x):
        mean = local_mean(x, 0)
        return (x - mean) * lax.rsqrt(local_mean((x - mean) ** 2, 0) + 1e-2) * gamma[None], mean

    def ensemble(function):
        return with_gradients(jax.vmap(function, (0, None), (0, None)), [x, x])

    actual = run(ensemble(jaxmps.accelerate(norm)), x, x, backend=exact_backend, calls=2)
    assert_trees_close(actual, ensemble(norm)(x, x))
