"""What the tests of the linen, nnx and equinox layers share."""

import jax
import numpy as np
import optax
from harness import assert_close, normal, run

STEPS = 20


def randomized(rng, tree):
    """Positive, so that any leaf can be a variance."""
    return jax.tree.map(lambda a: rng.uniform(0.5, 1.5, a.shape).astype(a.dtype), tree)


def types_of(tree):
    return jax.tree.map(lambda a: (a.shape, str(a.dtype)), jax.tree.leaves(tree))


def assert_trees_close(actual, expected):
    assert types_of(actual) == types_of(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        if np.issubdtype(ours.dtype, np.floating):
            assert_close(ours, theirs, jax.tree_util.keystr(path))
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_same_passes(rng, ours, theirs, arrays, backend):
    """Two functions of `arrays` that return `(y, state)` agree in both, and in all gradients."""
    y, _ = jax.eval_shape(theirs, *arrays)
    dy = normal(rng, y.shape, y.dtype)

    def passes(function):
        def both(*arrays):
            y, pullback, state = jax.vjp(function, *arrays, has_aux=True)
            return y, state, pullback(dy)

        return both

    expected = jax.jit(passes(theirs))(*arrays)
    assert_trees_close(run(passes(ours), *arrays, backend=backend, calls=2), expected)


def batches(rng, shape, classes):
    """Labels that can be learned: each shifts its image."""
    labels = rng.integers(classes, size=(STEPS, shape[0]))
    return normal(rng, (classes, *shape[1:]), "float64")[labels] + rng.normal(
        size=(STEPS, *shape)
    ), labels


def train(apply, params, state, data, backend):
    """The losses and final variables of `logits, state = apply(params, state, x)` under SGD."""
    optimizer = optax.sgd(0.1, momentum=0.9)

    def objective(params, state, x, labels):
        logits, state = apply(params, state, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    def step(carry, batch):
        params, state, momenta = carry
        (loss, state), grads = jax.value_and_grad(objective, has_aux=True)(params, state, *batch)
        updates, momenta = optimizer.update(grads, momenta)
        return (optax.apply_updates(params, updates), state, momenta), loss

    def loop(params, state):
        (params, state, _), losses = jax.lax.scan(
            step, (params, state, optimizer.init(params)), data
        )
        return losses, params, state

    losses, params, state = run(loop, params, state, backend=backend, calls=4)
    assert losses.shape == (STEPS,) and losses[-3:].mean() < 0.8 * losses[:3].mean()
    return losses, params, state
