"""What `accelerate` and `explain` take and give."""

import gc
import inspect
import re
import weakref
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerated import outcomes
from frameworks import assert_trees_close
from harness import custom_calls_in, normal, on, run

import jaxmps


def rms(x, epsilon=1e-2):
    """Its docstring."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def energy(x):
    return jnp.sin(rms(x)).sum()


@pytest.fixture
def x(rng):
    return normal(rng, (3, 4), "float64")


TRANSFORMATIONS = {
    "vmap": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, x * x])),
    "vmap first": lambda f: jax.grad(
        lambda x: jax.jit(jax.vmap(f, 1))(jnp.stack([x, x * x, -x], 1)) @ x[:, 0]
    ),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x * x,)),
    "hessian": jax.hessian,
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "accelerate": lambda f: jax.grad(f if f is energy else jaxmps.accelerate(f)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_the_result_can_be_transformed(exact_backend, x, name):
    transform = TRANSFORMATIONS[name]
    # These two are faster as they were written.
    calls = int(name not in ("jvp", "hessian"))
    actual = run(transform(jaxmps.accelerate(energy)), x, backend=exact_backend, calls=calls)
    assert_trees_close(actual, jax.tree.map(np.asarray, jax.jit(transform(energy))(x)))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_norm_that_is_not_differentiated_is_left_to_xla(exact_backend, x, axis):
    def function(x, teacher):
        return (rms(x) * jnp.sin(rms(teacher))).sum()

    fast, args = jaxmps.accelerate(function), [jnp.stack([y, y * y, -y], axis) for y in (x, x + 1)]
    for transform, calls in [(lambda f: f, 0), (jax.grad, 2), (lambda f: jax.grad(f, (0, 1)), 4)]:
        ours, theirs = (jax.jit(jax.vmap(transform(f), axis)) for f in (fast, function))
        assert len(custom_calls_in(ours.lower(*args).compile().as_text())) == calls
        assert_trees_close(ours(*args), theirs(*args))


def test_it_may_close_over_what_is_differentiated(exact_backend, x):
    actual = run(
        jax.grad(lambda x: jaxmps.accelerate(lambda: energy(x))()), x, backend=exact_backend
    )
    assert_trees_close(actual, jax.grad(energy)(x))


def test_it_looks_like_the_function():
    fast = jaxmps.accelerate(rms)
    assert (fast.__name__, fast.__doc__) == ("rms", "Its docstring.")
    assert inspect.signature(fast) == inspect.signature(rms)


def test_other_things_than_arrays_pass_through(exact_backend, x):
    def function(x, repeats, *, train, name):
        y = rms(x, 0.5) if train else x
        return {"y": jnp.tile(y, (repeats, 1)), "name": name.upper(), "nothing": None, "n": repeats}

    fast = jaxmps.accelerate(function)
    for train in (True, False):
        actual, expected = (f(x, 2, train=train, name="a") for f in (fast, function))
        assert_trees_close(actual.pop("y"), expected.pop("y"))
        assert actual == expected
    assert outcomes(function, x, 2, train=True, name="a") == {"rms_norm": 1}


def test_it_keeps_nothing_alive(exact_backend, x):
    def function(x):
        return rms(x)

    jaxmps.accelerate(function)(x)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_an_equinox_module_is_a_function(exact_backend, x):
    module = eqx.nn.Sequential([eqx.nn.LayerNorm(4), eqx.nn.Lambda(jax.nn.silu)])
    assert outcomes(module, x[0]) == {"layer_norm + silu": 1}
    assert_trees_close(jaxmps.accelerate(module)(x[0]), module(x[0]))


def test_the_reference_backend_leaves_everything(exact_backend, x, monkeypatch):
    monkeypatch.setenv("JAXMPS_BACKEND", "reference")
    assert outcomes(rms, x) == {"not replaced: no kernels run on this device": 1}
    assert not custom_calls_in(jax.jit(jaxmps.accelerate(rms)).lower(x).compile().as_text())


def test_explain_gives_each_site_with_its_line(exact_backend):
    def function(x):
        for _ in range(2):
            x = eqx.nn.RMSNorm(4)(x)
        return x / jnp.sqrt((x * x).sum() * jnp.ones(4))

    first = inspect.getsourcelines(function)[1]
    rows = jaxmps.explain(function, jax.ShapeDtypeStruct((4,), "float64")).splitlines()
    assert [" ".join(row.split()) for row in rows] == [
        "source line found times outcome",
        f"test_api.py:{first + 2} RMS norm of float64[4] 2 jaxmps.rms_norm",
        f"test_api.py:{first + 3} something like a norm 1 not replaced: it sums, or divides by"
        " a number other than the count",
        "2 of 3 sites replaced, 2 of them only if differentiated.",
    ]
    assert "finds nothing" in jaxmps.explain(jnp.sin, 1.0)


@pytest.mark.parametrize("entry", [jaxmps.accelerate, jaxmps.explain])
def test_only_functions_are_taken(entry):
    with pytest.raises(TypeError, match=f"{entry.__name__}: function must be callable; got dict"):
        entry({})


def training_step(transform=lambda loss: loss):
    def step(x):
        gradient = jax.grad(transform(energy))(x)
        return x - gradient

    return step, inspect.getsourcelines(step)[1] + 1


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: lambda x: jax.lax.map(f, x[None])]
)
def test_a_step_that_holds_its_gradient_gets_one_warning(exact_backend, x, wrap):
    step, line = training_step()
    advice = rf"takes its gradient, at test_api.py:{line},.* jax.value_and_grad\(jaxmps.accelerate"
    fast = jaxmps.accelerate(wrap(step))
    with pytest.warns(RuntimeWarning, match=advice) as caught:
        results = fast(x), fast(x[:2]), jax.jit(fast)(x)
    assert [warning.filename for warning in caught] == [__file__]
    assert_trees_close(results[0], wrap(step)(x))
    assert re.search(advice, jaxmps.explain(wrap(step), x))


@pytest.mark.filterwarnings("error")
def test_no_warning_for_a_gradient_penalty_or_an_accelerated_loss(exact_backend, x):
    def penalised(x):
        return energy(x) + jnp.square(jax.grad(energy)(x)).sum()

    step, _ = training_step(jaxmps.accelerate)
    for function in (penalised, step):
        assert_trees_close(jaxmps.accelerate(function)(x), function(x))


def test_explain_binds_the_named_axes_that_a_loss_uses(exact_backend, x):
    def function(x):
        mean = jax.lax.pmean(x.mean(0, keepdims=True), "batch")
        variance = jax.lax.pmean(jnp.square(x - mean).mean(0, keepdims=True), "batch")
        return jax.lax.psum(((x - mean) * jax.lax.rsqrt(variance + 1e-2)).sum(), "model")

    assert outcomes(function, x, measure_memory=True) == {"batch_norm": 1}
    with pytest.raises(NameError, match="missing"):
        jaxmps.explain(lambda: missing)  # noqa: F821


def test_explain_measures_memory_when_asked():
    def loss(weights, hidden, labels, *, memory):
        logits = hidden @ weights * memory
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, labels
        ).mean(), logits.argmax(-1)

    args = [*map(jax.ShapeDtypeStruct, [(32, 8192), (4096, 32), (4096,)], ["f", "f", "i"])]
    with on("cpu"):
        assert "MiB" not in jaxmps.explain(loss, *args, memory=2)
        last = jaxmps.explain(loss, *args, memory=2, measure_memory=True).splitlines()[-1]
        steps = [
            jax.jit(jax.grad(partial(f, memory=2), has_aux=True))
            for f in (loss, jaxmps.accelerate(loss))
        ]
        expected = [
            step.lower(*args).compile().memory_analysis().temp_size_in_bytes for step in steps
        ]
    found = [float(number) * 2**20 for number in re.findall(r"([\d.]+) MiB", last)]
    np.testing.assert_allclose(found, expected, rtol=0.02)
    assert found[1] < found[0] / 4
