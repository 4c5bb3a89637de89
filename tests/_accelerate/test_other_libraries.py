"""`accelerate` beside other interpreters, replaced functions of `jax.nn`, and JAX's new calls."""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest
import quax
from accelerated import assert_becomes, outcomes
from frameworks import assert_trees_close
from harness import normal
from jax.experimental import checkify, jet
from quax.examples import lora

import jaxmps
from jaxmps._accelerate import patterns

by_indices = optax.softmax_cross_entropy_with_integer_labels


def rms(x):
    return x * (jnp.mean(x * x, -1, keepdims=True) + 1e-2) ** -0.5


def head(x, weights):
    return by_indices(x @ weights, jnp.arange(len(x))).mean()


@pytest.fixture
def x(rng, exact_backend):
    return jnp.asarray(normal(rng, (4, 4), "float64"))


def test_patterns_use_nothing_from_jax_nn(x, monkeypatch):
    gelu, one_hot, log_softmax = jax.nn.gelu, jax.nn.one_hot, jax.nn.log_softmax

    def function(x):
        return (one_hot(jnp.arange(4), 4) * log_softmax(gelu(rms(x)))).sum(-1)

    for name in ("gelu", "relu", "relu6", "silu", "leaky_relu", "hard_swish", "one_hot"):
        monkeypatch.setattr(jax.nn, name, None)
    for name in ("log_softmax", "logsumexp"):
        monkeypatch.setattr(jax.nn, name, None)
    patterns._parsed.cache_clear()
    assert outcomes(function, x) == {"rms_norm + gelu": 1, "cross_entropy": 1}


@contextlib.contextmanager
def enabled(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_jaxs_coming_defaults(exact_backend, x, flag):
    with enabled(flag):
        straight_through = jax.custom_jvp(jax.nn.relu.fun)
        straight_through.defjvps(lambda tangent, y, x: tangent)

        def function(x):
            y = jax.checkpoint(lambda x: jax.nn.relu(rms(x)))(x)
            return head(straight_through(rms(y * x)), x)

        expected = {"rms_norm + relu": 1, "rms_norm": 1, "linear_cross_entropy": 1}
        assert_becomes(expected, function, x, backend=exact_backend)


def test_a_softmax_with_jaxs_own_derivative_rule(exact_backend, x):
    """That rule is the default from jax 0.12. A softmax that is no part of a loss must keep it."""

    def function(x):
        probabilities = jax.nn.softmax(x * jax.nn.softmax(x))
        return -jnp.log(probabilities[jnp.arange(len(x)), jnp.arange(len(x))]).mean()

    with enabled("jax_softmax_custom_jvp"):
        assert_becomes("cross_entropy", function, x, backend=exact_backend)
        assert "name=_softmax" in str(jax.make_jaxpr(jaxmps.accelerate(function))(x))


def test_jet(x):
    def taylor(function):
        return jet.jet(function, (x,), ((x, -x),))

    assert_trees_close(taylor(jaxmps.accelerate(rms)), taylor(rms))
    for function in (jax.jit(jaxmps.accelerate(rms)), jaxmps.rms_norm):
        with pytest.raises(NotImplementedError, match=r"no rules for jax\.experimental\.jet"):
            taylor(function)


@pytest.mark.parametrize("is_inside", [True, False], ids=["quax inside", "quax outside"])
def test_a_quax_array_as_the_heads_weights(x, is_inside):
    weights = lora.LoraArray(x, rank=2, key=jax.random.key(0))
    order = [jaxmps.accelerate, quax.quaxify]
    outer, inner = order if is_inside else order[::-1]
    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(x, weights)
        for f in (outer(inner(head)), quax.quaxify(head))
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("checks", [checkify.index_checks, checkify.float_checks])
def test_checkify_reports_what_it_would(x, checks):
    def error(function, x):
        return jax.jit(checkify.checkify(function, checks))(x, x[:, :3])[0].get()

    spoiled = x.at[0, 0].set(jnp.inf)
    assert error(jaxmps.accelerate(head), spoiled) == error(head, spoiled) is not None
    assert error(jaxmps.accelerate(lambda x, w: head(x[:3], w)), x) is None
