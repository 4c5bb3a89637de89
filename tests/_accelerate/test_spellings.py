"""However a language model's loss is spelled, it gets the head, its own numbers and less memory."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerated import assert_becomes, assert_unchanged, at_any_size, outcomes
from frameworks import assert_trees_close
from harness import custom_calls_in, normal, on, run
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import KINDS, collectives_in, make_mesh

import jaxmps
from _accelerate import spellings
from _accelerate.spellings import OTHERS, WEIGHTED_SUMS, WITH_ARGMAX, ce

HEAD = "linear_cross_entropy"
FOURTH = f"{HEAD}, with a fourth matmul, since the loss is no weighted sum of its terms"
RETURNED = f"{HEAD}, and one more matmul if the caller uses the logits that are returned"
EVERY = {
    **{name: (loss, HEAD) for name, loss in WEIGHTED_SUMS.items()},
    **{name: (loss, f"{HEAD} + argmax") for name, loss in WITH_ARGMAX.items()},
    **{name: (loss, FOURTH) for name, loss in OTHERS.items()},
}
CLASSES = 7


def after_matmul(loss):
    return lambda hidden, weights, labels: loss(hidden @ weights, labels)


@pytest.fixture
def small(rng):
    floats = (normal(rng, shape, "float64") for shape in [(4, 5, 3), (3, CLASSES)])
    return *floats, rng.integers(CLASSES, size=(4, 5))


@pytest.mark.parametrize("name", EVERY)
def test_the_numbers(exact_backend, small, name):
    loss, outcome = EVERY[name]
    assert_becomes(outcome, after_matmul(loss), *small, backend=exact_backend)


@pytest.mark.parametrize("name", EVERY)
def test_the_numbers_with_labels_out_of_range(exact_backend, small, name):
    """Each spelling has its own convention: NaN, no label, or the nearest class."""
    labels = small[2]
    labels[1, 2:] = -1, CLASSES, -100
    function = after_matmul(EVERY[name][0])
    # As the manual says, a maximum that only shifts the logits has no gradient at a bad label.
    original = (
        after_matmul(partial(EVERY[name][0], stop=jax.lax.stop_gradient))
        if name == "by hand"
        else function
    )
    ours, theirs = (step_of(f, keeps_all=True) for f in (jaxmps.accelerate(function), original))
    actual, expected = run(ours, *small, backend=exact_backend), jax.jit(theirs)(*small)
    # A NaN that the original multiplies into every gradient stays in the loss.
    is_finite = all(np.isfinite(gradient).all() for gradient in expected[1])
    assert_trees_close(actual[: 1 + is_finite], expected[: 1 + is_finite])


def step_of(function, keeps_all=False):
    """The first result, summed, is the loss. Results as large as logits are dropped by default."""

    def step(hidden, weights, labels):
        def loss(hidden, weights):
            results = jax.tree.leaves(function(hidden, weights, labels))
            return results[0].sum(), results

        gradients, results = jax.grad(loss, (0, 1), has_aux=True)(hidden, weights)
        return results if keeps_all else [x for x in results if x.ndim < 3], gradients

    return step


def types(dtypes=("float32", "float32")):
    shapes = [(8, 512, 32), (32, 8192), (8, 512)]
    return [*map(jax.ShapeDtypeStruct, shapes, [*dtypes, "int32"])]


LOGITS_BYTES = 8 * 512 * 8192 * 4


def assert_is_fused(function, matmuls, args=None):
    """It takes that many matmuls, and far less memory than the logits alone."""
    with on("cpu"):
        compiled = jax.jit(step_of(jaxmps.accelerate(function))).lower(*args or types()).compile()
    text = compiled.as_text()
    assert custom_calls_in(text)
    assert matmuls_in(text) == matmuls
    assert compiled.memory_analysis().temp_size_in_bytes < LOGITS_BYTES / 3


def matmuls_in(text):
    """Those whose result is a matrix, so that a dot product with a mask does not count."""
    lines = (line.split(" dot(")[0] for line in text.splitlines() if " dot(" in line)
    return sum("," in line for line in lines)


@pytest.mark.parametrize("name", EVERY)
def test_the_memory_and_the_matmuls(name):
    loss, outcome = EVERY[name]
    assert_is_fused(after_matmul(loss), 4 if outcome == FOURTH else 3)


def test_logits_that_are_returned_cost_nothing_if_they_are_dropped(exact_backend, small):
    function = after_matmul(spellings.returning_logits)
    assert_becomes(RETURNED, function, *small, backend=exact_backend)
    assert_is_fused(function, 3)


def test_a_learned_temperature_and_bias(exact_backend, small, rng):
    def function(hidden, weights, labels, bias, temperature):
        return ce((hidden @ weights + bias) * jnp.exp(temperature), labels).mean()

    args = *small, normal(rng, (1, 1, CLASSES), "float64"), np.float64(0.3)
    assert_becomes(HEAD, function, *args, backend=exact_backend)


def wide_matmul(hidden, weights):
    return jnp.dot(hidden, weights, preferred_element_type="float32")


# Each has float32 logits, from operands of these types.
MIXED = {
    "a wide result": (wide_matmul, "bfloat16", "bfloat16"),
    "a wide result and a temperature": (
        lambda h, w: wide_matmul(h, w) / 0.7,
        "bfloat16",
        "bfloat16",
    ),
    "wide weights": (jnp.matmul, "bfloat16", "float32"),
    "widened operands": (lambda h, w: h.astype("f") @ w.astype("f"), "float16", "bfloat16"),
}


@pytest.mark.parametrize("name", MIXED)
def test_float32_logits_keep_their_precision(native_backend, all_kernels, small, name):
    matmul, *dtypes = MIXED[name]
    labels = small[2]
    args = [jnp.asarray(3 * x, dtype) for x, dtype in zip(small, dtypes, strict=False)]

    def function(hidden, weights, labels=labels):
        with jax.numpy_dtype_promotion("standard"):
            return ce(matmul(hidden, weights), labels).mean()

    with at_any_size(), jax.default_matmul_precision("highest"):
        assert outcomes(function, *args) == {HEAD: 1}
        value, gradients = run(
            jax.value_and_grad(jaxmps.accelerate(function), (0, 1)), *args, backend=native_backend
        )
    hidden, weights = (np.asarray(x, np.float64) for x in args)
    scale = 1 / 0.7 if "temperature" in name else 1
    logits = hidden @ weights * scale
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    softmax, one_hot = exponentials / exponentials.sum(-1, keepdims=True), np.eye(CLASSES)[labels]
    np.testing.assert_allclose(value, -np.log(softmax[one_hot == 1]).mean(), rtol=1e-6)
    dlogits = (softmax - one_hot) * scale / labels.size
    exact = dlogits @ weights.T, np.einsum("btd,btv->dv", hidden, dlogits)
    for gradient, expected, x in zip(gradients, exact, args, strict=True):
        # Each is rounded once, to its own type.
        assert gradient.dtype == x.dtype
        rounding = float(jnp.finfo(x.dtype).eps) / 2
        np.testing.assert_allclose(np.asarray(gradient, np.float64), expected, rounding, 1e-5)
    assert_is_fused(function, 3, types(dtypes))


@pytest.mark.parametrize("spec", [P("data"), P(None, None, "data")], ids=["batch", "classes"])
def test_a_sharding_constraint_on_the_logits(on_cpus, rng, spec):
    sharding = NamedSharding(make_mesh(), spec)

    def function(hidden, weights, labels):
        logits = jax.lax.with_sharding_constraint(hidden @ weights, sharding)
        return ce(logits, labels).mean(), spellings.accuracy(logits, labels)

    floats = (normal(rng, shape, "float64") for shape in [(4, 8, 3), (3, 256)])
    args = *floats, rng.integers(256, size=(4, 8))
    assert_becomes(f"{HEAD} + argmax", function, *args, backend="cpu")
    ours, theirs = (
        jax.jit(step_of(f)).lower(*types()).compile().memory_analysis().temp_size_in_bytes
        for f in (jaxmps.accelerate(function), function)
    )
    assert ours < theirs / 2


@pytest.mark.parametrize("classes", [CLASSES, 64])
def test_a_tied_table_is_never_transposed(exact_backend, small, rng, classes):
    def function(hidden, table, labels):
        return ce((hidden + table[labels]) @ table.T, labels).mean()

    hidden, _, labels = small
    args = hidden, normal(rng, (classes, 3), "float64"), labels
    # On a GPU, XLA adds up the lookup's gradient in no fixed order.
    assert_becomes(HEAD, function, *args, backend=exact_backend, repeats=exact_backend != "cuda")
    large = [*types()]
    large[1] = jax.ShapeDtypeStruct((8192, 32), "float32")
    with on("cpu"):
        text = jax.jit(step_of(jaxmps.accelerate(function))).lower(*large).compile().as_text()
    assert "f32[32,8192]" not in text


# JAX refuses many spellings on an Explicit mesh, and nearly all if the classes are split.
SPLIT_BY_BATCH = [
    "smoothing",
    "one sum over all axes",
    "optax's where",
    "flat logits",
    "a z-loss in the terms",
    "a traced temperature",
    "an accuracy of all positions",
    "an accuracy beside flat logits",
    "a focal loss",
]
SPLIT_BY_CLASS = ["on and off values", "a z-loss in the terms"]
SPLITS = {"batch": (P("data"), P(), P("data")), "classes": (P(), P(None, "data"), P())}


@pytest.mark.parametrize(
    "split, name",
    [*product(["batch"], SPLIT_BY_BATCH), *product(["classes"], SPLIT_BY_CLASS)],
)
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_mesh(on_cpus, rng, kind, split, name):
    floats = (normal(rng, shape, "float64") for shape in [(8, 5, 3), (3, 256)])
    args = *floats, rng.integers(256, size=(8, 5))
    function, outcome = after_matmul(EVERY[name][0]), EVERY[name][1]
    expected = jax.jit(step_of(function))(*args)
    with jax.set_mesh(make_mesh(kind)):
        args = jax.device_put(args, SPLITS[split])
        assert outcomes(function, *args) == {outcome: 1}
        step = step_of(jaxmps.accelerate(function))
        assert_trees_close(run(step, *args, backend="cpu"), expected)
        text = jax.jit(step).lower(*args).compile().as_text()
    if split == "batch":
        assert {collective.kind for collective in collectives_in(text)} == {"all-reduce"}


def test_an_argmax_does_not_vary_by_device_just_because_the_loss_does(on_cpus, small):
    def shard(hidden, weights, labels):
        logits = hidden @ weights
        loss = jax.lax.pcast(ce(logits, labels).sum(), "data", to="varying") / 3
        return jax.lax.psum(loss, "data"), spellings.accuracy(logits, labels)

    function = jax.shard_map(shard, mesh=make_mesh(), in_specs=P(), out_specs=P())
    assert_unchanged(function, *small, backend="cpu")
