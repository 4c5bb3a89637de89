"""Random programs of patterns, near misses and extra uses give the same values and gradients.

A program is drawn from its seed while it is traced, so each trace makes the same one.
"""

import collections
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerated import assert_unchanged, outcomes
from harness import normal
from jax import lax

import jaxmps

SEEDS = range(2 * int(os.environ.get("JAXMPS_TEST_EXAMPLES", "15")))
ACTIVATIONS = [jax.nn.relu, jax.nn.silu, jax.nn.gelu, jax.nn.leaky_relu, jnp.tanh, jax.nn.elu]


class Program:
    def __init__(self, seed, supply):
        self.random, self.supply, self.extras = random.Random(seed), supply, []

    def one_of(self, *choices):
        return self.random.choice(choices)

    def rarely(self, chance=0.03):
        return self.random.random() < chance

    def seen(self, value):
        """Now and then a value is used again, or is not quite what the pattern wants."""
        if self.rarely():
            self.extras.append(self.one_of(jnp.sin, jnp.positive)(value))
        if self.rarely(0.015):
            return self.one_of(lax.stop_gradient, jnp.flip, lambda v: 1.5 * v)(value)
        return value

    def parameter(self, shape):
        size = int(np.prod(shape))
        start = self.random.randrange(self.supply.size - size)
        return self.supply[start : start + size].reshape(shape)

    def along(self, x, axes):
        return self.parameter([n if axis in axes else 1 for axis, n in enumerate(x.shape)])

    def mean(self, x, axes):
        if self.rarely():
            axes = self.axes(x)
        if self.rarely():
            return x.sum(axes, keepdims=True)
        count = np.prod([x.shape[axis] for axis in axes]).item()
        means = [
            lambda: x.mean(axes, keepdims=True),
            lambda: jnp.expand_dims(x.sum(axes) / count, axes),
            lambda: x.sum(axes, keepdims=True) * (1 / count),
            lambda: x.mean(axes[:1], keepdims=True).mean(axes[1:], keepdims=True),
        ]
        return self.seen(self.one_of(*means)())

    def axes(self, x):
        every = tuple(range(x.ndim))
        some = tuple(sorted(self.random.sample(every, self.random.randint(1, x.ndim))))
        return self.one_of(every[-1:], every[-1:], every[:-1] or every, every[1:-1] or every, some)

    def standardised(self, x, axes):
        square = self.one_of(jnp.square, lambda x: x * x, lambda x: x**2)
        mean = 0 if self.rarely(0.3) else self.mean(x, axes)
        deviations = self.seen(x - mean) if isinstance(mean, jax.Array) else x
        if isinstance(mean, jax.Array) and self.rarely(0.4):
            variance = jnp.maximum(0, self.mean(square(x), axes) - square(mean))
        else:
            variance = self.mean(self.seen(square(deviations)), axes)
        if self.rarely(0.15):
            self.extras.append(0.9 * self.parameter(variance.shape) + 0.1 * variance)
        if self.rarely(0.1):
            kept = [self.random.randrange(x.ndim)]
            deviations, variance = x - self.along(x, kept), jnp.exp(self.along(x, kept))
        epsilon = self.one_of(0.5, 0.1)
        if self.rarely():
            return deviations / (jnp.sqrt(variance + 1) + epsilon)
        if self.rarely(0.5):
            return deviations * self.seen(lax.rsqrt(variance + epsilon))
        return deviations / self.seen(jnp.sqrt(epsilon + variance))

    def norm(self, x):
        y = self.seen(x + self.parameter(x.shape)) if self.rarely(0.3) else x
        if x.shape[-1] % 2 == 0 and x.ndim > 1 and self.rarely(0.3):
            groups = y.reshape(*x.shape[:-1], 2, -1)
            y = self.standardised(groups, (*range(1, x.ndim - 1), x.ndim)).reshape(x.shape)
        else:
            y = self.standardised(y, self.axes(x))
        features = self.axes(x) if self.rarely(0.3) else [x.ndim - 1]
        steps = [
            lambda y: y * (self.one_of(0, 1) + self.along(x, features)),
            lambda y: self.along(x, features) + y,
            lambda y: y + self.one_of(x, self.parameter(x.shape)),
            self.one_of(*ACTIVATIONS),
        ]
        if self.rarely(0.2):
            self.random.shuffle(steps)
        for step in steps:
            y = y if self.rarely(0.3) else step(self.seen(y))
        return y

    def nested(self, block, x):
        def alone(x):
            outer, self.extras = self.extras, []
            y = block(x)
            inner, self.extras = self.extras, outer
            return y, inner

        def scanned(x):
            return lax.scan(lambda x, _: alone(x), x, length=2)

        wrappers = [alone, jax.jit(alone), jax.checkpoint(alone), scanned]
        y, extras = self.one_of(*wrappers, *[jax.vmap(alone)] * (x.ndim > 1))(x)
        self.extras += extras
        return y

    def loss(self, x):
        classes = self.one_of(x.shape[-1], 5)
        logits = self.seen(x @ self.parameter((x.shape[-1], classes)))
        if self.rarely(0.5):
            logits = self.seen(logits + self.along(logits, [x.ndim - 1] * (not self.rarely(0.2))))
        if self.rarely(0.2):
            logits = 2 * jnp.tanh(logits / self.one_of(2, 2, 3))
        if self.rarely(0.2):
            logits = logits[1:]
        labels = jnp.floor(99 * self.parameter(logits.shape[:-1])).astype(int) % (classes + 1) - 1
        losses = [
            lambda: optax.softmax_cross_entropy_with_integer_labels(logits, labels),
            lambda: optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, classes)),
            lambda: -(self.seen(jax.nn.log_softmax(logits)) * self.parameter(logits.shape)).sum(-1),
        ]
        terms, weights = self.seen(self.one_of(*losses, losses[0])()), self.parameter(labels.shape)
        means = [
            terms.mean,
            lambda: terms.mean(0).sum(),
            lambda: (terms * weights).sum() / jnp.exp(weights).sum(),
            lambda: jnp.where(labels < 0, self.one_of(0, 0, 1), terms).mean(),
            lambda: (terms * terms).mean(),
        ]
        return self.one_of(*means)()

    def __call__(self):
        sizes = [self.one_of(2, 4, 4, 6), *(self.one_of(1, 3, 4, 4, 6) for _ in range(3))]
        x = self.parameter(sizes[: self.random.randint(2, 4)])
        for _ in range(2):
            x = self.nested(self.norm, x) if self.rarely(0.4) else self.norm(x)
            x = x.swapaxes(1, -1) if self.rarely(0.2) else x
        return self.loss(x), self.extras


def program_of(seed):
    supply = normal(np.random.default_rng(seed), 2000, "float64")
    return (lambda supply: Program(seed, supply)()), supply


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(exact_backend, seed):
    function, supply = program_of(seed)
    is_replaced = any(not name.startswith("stays") for name in outcomes(function, supply))
    if not is_replaced:
        assert "jaxmps_" not in str(jax.make_jaxpr(jaxmps.accelerate(function))(supply))
        return
    assert_unchanged(function, supply, backend=exact_backend, calls=1)


def test_the_programs_reach_every_kind_of_site(exact_backend):
    found = collections.Counter()
    for seed in range(30):
        found.update(name.split()[0].rstrip(",") for name in outcomes(*program_of(seed)))
    norms = [f"{kind}_norm" for kind in ("batch", "group", "instance", "layer", "rms", "add_layer")]
    assert found.keys() >= {*norms, "cross_entropy", "linear_cross_entropy", "stays:"}
