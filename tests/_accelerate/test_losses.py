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
    "a sum": lambda x, labels: jax.nn.logsumexp(x, -1) + picked(x, labels),
    "pseudo-labels": lambda x, _: by_indices(x, x.argmax(-1)),
    "mixed labels": lambda x, n: optax.softmax_cross_entropy(x, smoothed(n) + smoothed(n[::-1])),
    "mapped": jax.vmap(jax.vmap(by_indices)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropies(exact_backend, rng, labels, name):
    logits = normal(rng, (*labels.shape, CLASSES), "float64", spread=3)
    assert_becomes("cross_entropy", LOSSES[name], logits, labels, backend=exact_backend)


def clipped(x, labels):
    probabilities = jax.nn.softmax(x)
    probabilities /= probabilities.sum(-1, keepdims=True)
    return -picked(jnp.log(probabilities.clip(1e-2, 1 - 1e-2)), labels)


def stable_sigmoid(x, labels):
    return jnp.maximum(x, 0) - x * smoothed(labels) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@jax.custom_vjp
def with_own_gradient(x, targets):
    return -(targets * (x - jax.nn.logsumexp(x, -1, keepdims=True))).sum(-1)


with_own_gradient.defvjp(
    lambda x, targets: (with_own_gradient(x, targets), jax.nn.softmax(x) - targets),
    lambda difference, cotangent: (cotangent[..., None] * difference, None),
)
SIGMOID = "accelerate has no rule for it; jaxmps.loss computes it"
NEAR_MISSES = {
    "another array": (
        lambda x, labels: jax.nn.logsumexp(x, -1) - picked(jnp.sin(x), labels),
        "no kernel supports what else is done (sin) with its classes",
    ),
    "another axis": (
        lambda x, labels: picked(jax.nn.log_softmax(x, 1), labels),
        "no kernel supports what else is done (gather) with its classes",
    ),
    "no labels": (lambda x, _: jax.nn.logsumexp(x, -1), "it is part of no cross entropy"),
    "an entropy too": (
        lambda x, n: by_indices(x, n) + (jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1),
        "something else (mul) uses the probabilities of all classes",
    ),
    "two sets of labels": (
        lambda x, n: (lambda log_p: picked(log_p, n) + picked(log_p, n[::-1]))(
            jax.nn.log_softmax(x)
        ),
        "it takes the same logits with two sets of labels",
    ),
    "the largest logit too": (
        lambda x, n: by_indices(x, n) + x.max(-1),
        "something else uses the largest logit",
    ),
    "a clipped softmax": (
        clipped,
        "it clips or shifts them before the logarithm; compute the loss from logits",
    ),
    "sigmoid": (lambda x, n: optax.sigmoid_binary_cross_entropy(x, smoothed(n)), SIGMOID),
    "sigmoid, by hand": (stable_sigmoid, SIGMOID),
    "a custom gradient": (
        lambda x, n: with_own_gradient(x, smoothed(n)),
        "it is inside the custom_vjp function with_own_gradient",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_listed_and_not_replaced(exact_backend, rng, labels, name):
    logits, (loss, reason) = normal(rng, (*labels.shape, CLASSES), "float64"), NEAR_MISSES[name]
    assert_becomes(f"not replaced: {reason}", loss, logits, labels, backend=exact_backend)


def test_attention_is_not_listed(rng):
    def attention(x):
        return jax.nn.dot_product_attention(x, x, x, is_causal=True) + jax.nn.softplus(x)

    assert "finds nothing" in jaxmps.explain(attention, normal(rng, (2, 4, 3, 8), "float32"))


def masked_mean(terms, mask):
    return (terms * mask).sum() / mask.sum()


def printed(x):
    jax.debug.print("{}", x)
    return x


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
    "top five": (
        alone("something else (top_k) uses the logits"),
        lambda x, n: (by_indices(x, n).mean(), (jax.lax.top_k(x, 5)[1] == n[..., None]).mean()),
    ),
    "dense": (
        alone("the labels are dense"),
        lambda x, n: optax.softmax_cross_entropy(x, jnp.sin(smoothed(n))).mean(),
    ),
    "an activation": (
        alone("it cannot fuse a step (relu) after the matmul"),
        lambda x, labels: by_indices(jax.nn.relu(x), labels).mean(),
    ),
    "a checkpoint": (
        alone("the logits come out of a loop or a call (remat2)"),
        lambda x, labels: by_indices(jax.checkpoint(jnp.sin)(x), labels).mean(),
    ),
    "weights by accuracy": (
        f"{HEAD} + argmax, with a fourth matmul, since the loss is no weighted sum of its terms",
        lambda x, n: masked_mean(by_indices(x, n), x.argmax(-1) != n),
    ),
    "a loss that is printed": (
        HEAD,
        lambda x, n: printed(by_indices(x, n).mean()),
    ),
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
