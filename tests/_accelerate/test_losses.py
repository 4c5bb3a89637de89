"""Cross entropies, and the matmuls before them."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from accelerated import assert_becomes, assert_rounds_like, outcomes
from harness import normal

import jaxmps

CLASSES = 7
by_indices = optax.softmax_cross_entropy_with_integer_labels
HEAD = "linear_cross_entropy"


def alone(reason):
    return f"cross_entropy, without the matmul: {reason}"


@pytest.fixture
def labels(rng):
    return rng.integers(CLASSES, size=(3, 5))


def smoothed(labels):
    return optax.smooth_labels(jax.nn.one_hot(labels, CLASSES), 0.1)


def picked(x, labels):
    return jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


LOSSES = {
    "indices": by_indices,
    "negative indices": lambda x, labels: by_indices(x, labels - 3),
    "narrow indices": lambda x, labels: by_indices(x, labels.astype("uint8")),
    "classes first": lambda x, labels: by_indices(x.swapaxes(1, 2), labels, axis=1),
    "dense": lambda x, labels: optax.softmax_cross_entropy(x, smoothed(labels)),
    "learned labels": lambda x, labels: optax.softmax_cross_entropy(x, jnp.exp(x[::-1])),
    "one hot": lambda x, labels: optax.softmax_cross_entropy(
        x, jax.nn.one_hot(labels - 2, CLASSES)
    ),
    "by hand": lambda x, labels: -picked(jax.nn.log_softmax(x), labels).mean(),
    "by hand, dense": lambda x, labels: -(smoothed(labels) * jax.nn.log_softmax(x)).sum(-1),
    "mapped": jax.vmap(jax.vmap(by_indices)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropies(exact_backend, rng, labels, name):
    logits = normal(rng, (*labels.shape, CLASSES), "float64", spread=3)
    assert_becomes("cross_entropy", LOSSES[name], logits, labels, backend=exact_backend)


NEAR_MISSES = {
    "another array": lambda x, labels: jax.nn.logsumexp(x, -1) - picked(2 * x, labels),
    "another axis": lambda x, labels: picked(jax.nn.log_softmax(x, 1), labels),
    "masked classes": lambda x, labels: by_indices(x, labels, where=x < 99),
    "a sum": lambda x, labels: jax.nn.logsumexp(x, -1) + picked(x, labels),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_not_replaced(exact_backend, rng, labels, name):
    logits = normal(rng, (*labels.shape, CLASSES), "float64")
    outcome = "not replaced: it is part of no known cross entropy"
    assert_becomes(outcome, NEAR_MISSES[name], logits, labels, backend=exact_backend)


def masked_mean(terms, mask):
    return (terms * mask).sum() / mask.sum()


HEADS = {
    "mean": (HEAD, lambda x, labels: by_indices(x, labels).mean()),
    "last class as -1": (HEAD, lambda x, labels: by_indices(x, labels - 1).sum()),
    "masked": (HEAD, lambda x, labels: masked_mean(by_indices(x, labels), labels > 1)),
    "where": (HEAD, lambda x, labels: by_indices(x, labels).mean(where=labels > 1)),
    "ignored label": (
        HEAD,
        lambda x, n: jnp.where(n > 1, by_indices(x, jnp.where(n > 1, n, -100)), 0).sum(),
    ),
    "shifted": (HEAD, lambda x, labels: by_indices(x[:, :-1], labels[:, 1:]).mean()),
    "flattened": (HEAD, lambda x, n: by_indices(x.reshape(-1, CLASSES), n.ravel()).mean()),
    "capped": (HEAD, lambda x, labels: by_indices(2 * jnp.tanh(x / 2), labels).mean()),
    "one hot": (HEAD, lambda x, n: LOSSES["one hot"](x, n).mean()),
    "by hand": (HEAD, LOSSES["by hand"]),
    "accuracy": (
        alone("something else uses the logits"),
        lambda x, n: (by_indices(x, n).mean(), (x.argmax(-1) == n).mean()),
    ),
    "terms": (
        alone("no mean or sum follows, or something else uses the unreduced losses"),
        by_indices,
    ),
    "dense": (alone("the labels are dense"), lambda x, n: LOSSES["dense"](x, n).mean()),
    "temperature": ("cross_entropy", lambda x, labels: by_indices(x / 2, labels).mean()),
}


@pytest.fixture
def head_arrays(rng):
    return [normal(rng, shape, "float64") for shape in [(3, 5, 4), (4, CLASSES), (1, 1, CLASSES)]]


@pytest.mark.parametrize("name", HEADS)
def test_heads(exact_backend, head_arrays, labels, name):
    outcome, loss = HEADS[name]

    def function(hidden, kernel, bias, labels):
        return loss(hidden @ kernel + bias, labels)

    assert_becomes(outcome, function, *head_arrays, labels, backend=exact_backend)


def test_weights_of_a_head_can_be_learned(exact_backend, head_arrays, labels):
    def function(hidden, kernel, _, labels):
        terms = by_indices(jnp.einsum("btd,vd->btv", hidden, kernel.T), labels)
        return masked_mean(terms, jnp.exp(hidden[..., 0]))

    assert_becomes(HEAD, function, *head_arrays, labels, backend=exact_backend)


def test_a_head_keeps_its_precision(exact_backend, head_arrays, labels):
    def function(hidden, kernel):
        return by_indices(jnp.dot(hidden, kernel, precision="highest"), labels).mean()

    args = [array.astype("float32") for array in head_arrays[:2]]
    text = jax.jit(jax.grad(jaxmps.accelerate(function), (0, 1))).lower(*args).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert f"jaxmps_{exact_backend}" in text
    assert len(matmuls) >= 3 and all("HIGHEST" in line for line in matmuls)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_head_keeps_its_result_type(exact_backend, head_arrays, labels, dtype):
    def function(hidden, kernel, dtype=dtype):
        return by_indices((hidden @ kernel).astype(dtype), labels).mean()

    args = [array.astype(jnp.bfloat16) for array in head_arrays[:2]]
    assert outcomes(function, *args) == {HEAD: 1}
    oracle = functools.partial(function, dtype="float64")
    # Of the logits, their gradient, the cotangent's factor and the result.
    assert_rounds_like(function, oracle, *args, backend=exact_backend, roundings=4)
