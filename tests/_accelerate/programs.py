"""Draws programs of patterns, near misses and extra uses, in the settings where those can differ.

A program is drawn from its seed while it is traced, so each trace makes the same one.
"""

import functools
import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

ACTIVATIONS = [jax.nn.relu, jax.nn.silu, jax.nn.gelu, jax.nn.leaky_relu, jnp.tanh, jax.nn.elu]


def class_indices(position_axes, classes):
    return jnp.expand_dims(jnp.arange(classes), range(position_axes))


class Traits:
    """What a program has drawn that its comparison must allow for."""

    arithmetic = storage = jnp.dtype("float64")  # the narrowest types of each
    has_infinities = False


class Program:
    """Its arrays are cut from `supply`. Along each named axis they are the same, or vary."""

    def __init__(self, seed, supply, traits, names=()):
        self.random, self.supply, self.extras = random.Random(seed), supply, []
        self.traits, self.names = traits, names
        self.mixes_types = self.rarely(0.3)
        self.varying_share = self.one_of(0, 0.2, 0.5)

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

    def some_names(self, chance):
        return tuple(name for name in self.names if self.rarely(chance))

    def stored(self, value):
        """In a narrower type that holds it exactly, if the program mixes types."""
        if not self.mixes_types or self.rarely(0.7):
            return value
        dtype = jnp.dtype(self.one_of("float32", "float32", "bfloat16", "float16"))
        self.traits.storage = max(self.traits.storage, dtype, key=lambda t: jnp.finfo(t).eps)
        exact = jnp.round(value * 32).clip(-256, 256) / 32
        narrow = (lax.stop_gradient(exact) + (value - lax.stop_gradient(value))).astype(dtype)
        return narrow.astype(value.dtype)

    def with_any_type(self, value):
        if self.mixes_types and self.rarely(0.2):
            self.traits.arithmetic = jnp.dtype("float32")
            return value.astype("float32")
        return value

    def parameter(self, shape, varying_share=None):
        size = int(np.prod(shape))
        start = self.random.randrange(max(1, self.supply.size - size))
        value = jnp.resize(self.supply[start : start + size], tuple(shape))
        for name in self.some_names(varying_share or self.varying_share):
            value = value * (1 - 0.3 * lax.axis_index(name).astype(value.dtype))
        return self.with_any_type(self.stored(value))

    def along(self, x, axes):
        return self.parameter([n if axis in axes else 1 for axis, n in enumerate(x.shape)])

    def over(self, names, collective, value):
        """JAX takes several axes at once only if the value varies along all or none."""
        varies = {name in jax.typeof(value).manual_axis_type.varying for name in names}
        is_at_once = self.rarely(0.5) and len(varies) == 1
        return functools.reduce(collective, [names] if is_at_once else names, value)

    def mean(self, x, axes, names):
        mean, names = self.local_mean(x, axes), self.some_names(0.5) if self.rarely() else names
        return self.seen(self.over(names, lax.pmean, mean))

    def local_mean(self, x, axes):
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
        return self.one_of(*means)()

    def axes(self, x):
        every = tuple(range(x.ndim))
        some = tuple(sorted(self.random.sample(every, self.random.randint(1, x.ndim))))
        return self.one_of(every[-1:], every[-1:], every[:-1] or every, every[1:-1] or every, some)

    def standardised(self, x, axes):
        square = self.one_of(jnp.square, lambda x: x * x, lambda x: x**2)
        names = self.some_names(self.one_of(0, 0.7))
        mean = 0 if self.rarely(0.3) else self.mean(x, axes, names)
        deviations = self.seen(x - mean) if isinstance(mean, jax.Array) else x
        if isinstance(mean, jax.Array) and self.rarely(0.4):
            variance = jnp.maximum(0, self.mean(square(x), axes, names) - square(mean))
        else:
            variance = self.mean(self.seen(square(deviations)), axes, names)
        if self.rarely(0.15):
            self.extras.append(0.9 * self.parameter(variance.shape) + 0.1 * variance)
        if self.rarely(0.1):
            kept = [self.random.randrange(x.ndim)]
            deviations, variance = x - self.along(x, kept), jnp.exp(self.along(x, kept))
        epsilon = self.one_of(0.5, 0.1)
        if self.rarely(0.1):
            epsilon = self.one_of(lax.stop_gradient, jnp.positive)(jnp.exp(self.parameter(())))
        if isinstance(mean, jax.Array) and self.rarely(0.15):
            # Keras folds the statistics into gamma and beta.
            gamma, beta = (self.along(x, [x.ndim - 1]) for _ in range(2))
            factor = self.seen(gamma * lax.rsqrt(variance + epsilon))
            return x * factor + self.seen(beta - mean * self.seen(factor))
        if self.rarely():
            return deviations / (jnp.sqrt(variance + 1) + epsilon)
        if self.rarely(0.5):
            return deviations * self.seen(lax.rsqrt(variance + epsilon))
        return deviations / self.seen(jnp.sqrt(epsilon + variance))

    def shuffled(self, *values):
        return self.random.sample(values, len(values))

    def branch(self, y):
        """Any of a bias, scales and dropout, or something near them."""

        def some_axes():
            return self.one_of([y.ndim - 1], [0, y.ndim - 1], [0], [], self.axes(y))

        def mask():
            return self.along(y, self.one_of(range(y.ndim), some_axes())) > -0.5

        steps = [
            lambda y: y + self.along(y, self.one_of([y.ndim - 1], [y.ndim - 1], some_axes())),
            lambda y: operator.mul(*self.shuffled(y, self.along(y, some_axes()))),
            self.one_of(
                lambda y: jnp.where(mask(), self.seen(y / 0.75), self.one_of(0, 0, 0, 1)),
                lambda y: jnp.where(mask(), 0, y * 1.25),
                lambda y: mask() * y / jnp.exp(self.parameter(())),
                lambda y: jnp.exp(self.along(y, some_axes())) / (2 + y * y),
            ),
        ]
        if self.rarely(0.3):
            steps = self.random.choices(steps, k=4)
        for step in steps:
            y = y if self.rarely(0.3) else self.seen(step(y))
        return y

    def norm(self, x):
        y = x
        if self.rarely(0.4):
            y = self.seen(operator.add(*self.shuffled(x, self.branch(self.parameter(x.shape)))))
        y = self.seen(y + self.along(y, [y.ndim - 1])) if self.rarely(0.1) else y
        if x.shape[-1] % 2 == 0 and x.ndim > 1 and self.rarely(0.3):
            groups = y.reshape(*x.shape[:-1], 2, -1)
            y = self.standardised(groups, (*range(1, x.ndim - 1), x.ndim)).reshape(x.shape)
        else:
            y = self.standardised(y, self.axes(x))
        features = self.axes(x) if self.rarely(0.3) else [x.ndim - 1]
        modulated = self.one_of([0, x.ndim - 1], [0, x.ndim - 1], self.axes(x))
        steps = [
            lambda y: y * (self.one_of(0, 1) + self.along(x, features)),
            lambda y: self.along(x, features) + y,
            lambda y: (
                y * (1 + self.along(x, modulated)) + self.along(x, modulated)
                if self.rarely(0.3)
                else y
            ),
            lambda y: y + self.one_of(x, self.parameter(x.shape)),
            self.one_of(*ACTIVATIONS),
        ]
        if self.rarely(0.2):
            self.random.shuffle(steps)
        for step in steps:
            y = y if self.rarely(0.3) else step(self.seen(y))
        if self.rarely(0.15):
            y = y * jax.nn.sigmoid(y.mean(self.axes(y), keepdims=True))
        return y

    def feed_forward(self, x):
        """An activation, perhaps with biases and a multiplier, or something near that."""
        width = x.shape[-1]

        def dense(features):
            y = self.seen(x @ self.parameter((width, features)))
            axes = self.axes(y) if self.rarely(0.1) else [y.ndim - 1]
            return self.seen(y + self.along(y, axes)) if self.rarely(0.7) else y

        def stacked():
            both = dense(2 * width).reshape(*x.shape[:-1], 2, width)
            return both[..., 0, :], both[..., 1, :]

        def sliced():
            both, start = (
                dense(2 * width + self.rarely(0.1)),
                self.one_of(width, width, width, 0, 1),
            )
            return both[..., :width], both[..., start : start + width]

        pairs = [
            lambda: (dense(width), dense(width)),
            lambda: jnp.split(dense(2 * width), 2, -1),
            lambda: jnp.split(dense(3 * width), 3, -1)[:2],
            stacked,
            sliced,
        ]
        z, multiplier = self.shuffled(*self.one_of(*pairs)())
        erf_gelu = lambda z: z * (1 + lax.erf(z / self.one_of(2, 2, 2, 3) ** 0.5)) / 2  # noqa: E731
        exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
        activations = [jax.nn.silu, jax.nn.gelu, jax.nn.hard_swish, exact_gelu, erf_gelu, jnp.tanh]
        y = self.seen(self.one_of(*activations)(self.seen(z)))
        if self.rarely(0.3):
            return y
        multiplier = self.along(x, self.axes(x)) if self.rarely(0.1) else self.seen(multiplier)
        return operator.mul(*self.shuffled(y, z if self.rarely() else multiplier))

    def convolution(self, x):
        """In any layout: depthwise, a matmul, or something near either. The shape stays."""
        rank, channels = x.ndim - 2, x.shape[-1]
        groups = self.one_of(channels, channels, 1, 2 - channels % 2)
        window = [self.one_of(1, 1, 2, 3) for _ in range(rank)]
        padding, y = "SAME", x
        if self.rarely(0.3):
            widths = [(0, 0), *((size - 1, 0) for size in window), (0, 0)]
            y = self.seen(jnp.pad(x, widths, constant_values=self.one_of(0, 0, 0, 1)))
            padding = "VALID"
        weights = self.parameter((*window, channels // groups, channels))
        usual = ["N" + "HW"[:rank] + "C", "HW"[:rank] + "IO", "N" + "HW"[:rank] + "C"]
        orders = [self.random.sample(range(x.ndim), x.ndim) for _ in usual]
        names = ["".join(name[i] for i in order) for name, order in zip(usual, orders, strict=True)]
        y, weights = y.transpose(orders[0]), weights.astype(x.dtype).transpose(orders[1])
        y = lax.conv_general_dilated(y, weights, [1] * rank, padding, None, None, names, groups)
        y = self.seen(y).transpose(np.argsort(orders[2]))
        return y + self.along(y, [self.one_of(-1, -1, -1, 1) % y.ndim]) if self.rarely(0.7) else y

    def pooled(self, x, axes):
        """A pool along those axes, or something near one."""

        def sizes(*choices):
            return [self.one_of(*choices) if axis in axes else 1 for axis in range(x.ndim)]

        dilation = sizes(1, 2) if self.rarely(0.1) else None
        window = sizes(1, 2, 3), sizes(1, 2), "SAME", None, dilation
        if self.rarely(0.4):
            # JAX cannot differentiate a dilated maximum. A tie could go either way after rounding.
            noise = lax.stop_gradient(self.parameter(x.shape)).astype(x.dtype)
            return lax.reduce_window(x + noise, -jnp.inf, lax.max, *window[:3])
        ones = jnp.full(x.shape, self.one_of(1, 1, 1, 2), x.dtype)
        sums, counts = (lax.reduce_window(a, 0.0, lax.add, *window) for a in (x, ones))
        taps = int(np.prod(window[0]))
        return self.seen(sums) / self.one_of(taps, taps + 1, taps if dilation else counts)

    def enlarged(self, x, axes):
        """Upsampling or padding along those axes, or something near either."""
        if self.rarely(0.4):
            widths = [self.random.choices(range(1 + 4 * (i in axes)), k=2) for i in range(x.ndim)]
            return jnp.pad(x, widths, self.one_of("reflect", "symmetric", "edge", "wrap"))
        if self.rarely(0.3):
            for axis in axes:
                x = jnp.concatenate([x, x], axis) if self.rarely(0.1) else x.repeat(2, axis)
                x = self.seen(x)
            return x
        factors = [self.one_of(2, 2, 2, 4, 1, 1.5, 0.5) if i in axes else 1 for i in range(x.ndim)]
        shape = np.ceil(np.multiply(x.shape, factors)).astype(int).tolist()
        return jax.image.resize(x, shape, self.one_of("nearest", "linear", "linear", "cubic"))

    def resized(self, x):
        """The shape stays."""
        pixels = range(1, x.ndim - 1)
        axes = self.one_of(pixels, pixels, range(2, x.ndim), self.axes(x))
        y = x
        for _ in range(self.one_of(1, 2)):
            y = self.seen(self.one_of(self.pooled, self.enlarged)(y, axes))
        self.extras.append(y)
        return x + y.mean(tuple(axes), keepdims=True)

    def nested(self, block, x):
        def alone(x):
            outer, self.extras = self.extras, []
            y = block(x)
            inner, self.extras = self.extras, outer
            return y, inner

        def step(x, _):
            y, extras = alone(x)
            return y.astype(x.dtype), extras

        def scanned(x):
            # The carry must vary from the start wherever a step could make it vary.
            return lax.scan(step, x + sum(0 * lax.axis_index(n) for n in self.names), length=2)

        wrappers = [alone, jax.jit(alone), jax.checkpoint(alone), scanned]
        y, extras = self.one_of(*wrappers, *[jax.vmap(alone)] * (x.ndim > 1))(x)
        self.extras += extras
        return y

    def bias(self, logits):
        bias = self.along(logits, [logits.ndim - 1] * (not self.rarely(0.2)))
        if self.rarely(0.25) and bias.size > 1:
            self.traits.has_infinities = True
            return bias.at[..., 1].set(-jnp.inf)
        return bias

    def labels(self, shape, classes):
        """Some are -1, and in a few programs some are out of range."""
        exact = lax.stop_gradient(self.parameter(shape).astype("float64"))
        return jnp.floor(99 * exact).astype(int) % (classes + 1 + self.rarely(0.15)) - 1

    def one_hot(self, labels, classes):
        """The labels for each class, perhaps smoothed."""
        is_label = labels[..., None] == class_indices(labels.ndim, classes) + self.rarely()
        one_hots = [
            lambda: jax.nn.one_hot(labels, classes),
            lambda: is_label.astype(float),
            lambda: jnp.where(is_label, self.one_of(1.0, 0.75), self.one_of(0.0, 0.125)),
            lambda: optax.smooth_labels(jax.nn.one_hot(labels, classes), self.one_of(0.0, 0.25)),
            lambda: is_label * self.parameter(labels.shape)[..., None],
        ]
        return self.seen(self.one_of(*one_hots)())

    def log_softmax(self, logits):
        def by_hand():
            shifted = self.seen(logits - lax.stop_gradient(logits.max(-1, keepdims=True)))
            return shifted - jnp.log(self.seen(jnp.exp(shifted)).sum(-1, keepdims=True))

        def difference():
            return logits - self.seen(jax.nn.logsumexp(logits, -1, keepdims=True))

        return self.seen(self.one_of(lambda: jax.nn.log_softmax(logits), difference, by_hand)())

    def picked(self, values, labels):
        def by_flat_index():
            rows = values.reshape(labels.size, -1)
            order = jnp.arange(labels.size)[:: -1 if self.rarely(0.1) else 1]
            return rows[order, labels.ravel()].reshape(labels.shape)

        def under_vmap():
            return jnp.vectorize(lambda row, label: row[label], signature="(c),()->()")(
                values, labels
            )

        def along_axis():
            mode = self.one_of(None, None, "clip")
            return jnp.take_along_axis(values, labels[..., None], -1, mode)[..., 0]

        return self.seen(self.one_of(along_axis, along_axis, by_flat_index, under_vmap)())

    def terms(self, logits, labels):
        one_hot = functools.partial(self.one_hot, labels, logits.shape[-1])
        log_p = functools.partial(self.log_softmax, logits)
        by_index = functools.partial(
            optax.softmax_cross_entropy_with_integer_labels, logits, labels
        )

        def dense():
            return self.parameter(logits.shape) * (self.labels(logits.shape, 2) > 0)

        def masked():
            nudge = self.parameter(logits.shape)
            t = dense() + (nudge - lax.stop_gradient(nudge))  # so that its zeros are learned too
            return -jnp.where(t != 0, t * jax.nn.log_softmax(logits), 0).sum(-1)

        losses = [
            *[by_index] * 3,
            lambda: by_index(where=labels > 0),
            lambda: -self.picked(log_p(), labels),
            lambda: jax.nn.logsumexp(logits, -1) - self.picked(self.seen(logits), labels),
            lambda: optax.softmax_cross_entropy(logits, one_hot()),
            lambda: -(one_hot() * log_p()).sum(-1),
            lambda: -jnp.einsum("...c,...c->...", one_hot(), log_p()),
            lambda: -(log_p() * dense()).sum(-1),
            masked,
        ]
        return self.seen(self.one_of(*losses)())

    def logits(self, x):
        classes = self.one_of(x.shape[-1], 5)
        is_tied, shape = self.rarely(0.4), (x.shape[-1], classes)
        logits = self.seen(
            x @ (self.parameter(shape[::-1]).T if is_tied else self.parameter(shape))
        )

        def tempered(logits):
            if not self.rarely(0.2):
                return logits
            return self.seen(logits / self.one_of(0.5, 3.0, jnp.exp(self.parameter(()))))

        logits = tempered(logits)
        if self.rarely(0.5):
            logits = self.seen(logits + self.bias(logits))
        if self.rarely(0.3):
            logits = 2 * jnp.tanh(logits / self.one_of(2, 2, 3))
        logits = tempered(logits)
        if self.rarely(0.1):
            logits = jnp.where(class_indices(x.ndim - 1, classes) != 2, logits, -30.0)
        if self.rarely(0.1) and classes > 3:
            logits = self.seen(logits)[..., :-1]
        return logits

    def statistic(self, logits, labels):
        """Something else for each position. The last few are not among the kernel's numbers."""
        statistics = [
            *[lambda: (logits.argmax(-1) == labels).astype(float)] * 3,
            lambda: jax.nn.softmax(logits).argmax(-1).astype(float),
            *[lambda: jax.nn.logsumexp(logits, -1) ** 2] * 3,
            lambda: jax.nn.logsumexp(logits, -1),
            lambda: logits.mean(-1),
            lambda: (-logits).argmax(-1).astype(float),
            lambda: logits.max(-1),
            lambda: jax.nn.logsumexp(2 * logits, -1),
            lambda: self.terms(logits, self.labels(labels.shape, logits.shape[-1])),
        ]
        return self.seen(self.one_of(*statistics)())

    def loss(self, x):
        logits = self.logits(x)
        if self.rarely(0.1):
            self.extras.append(logits.argmax(-1).astype(float))
        if self.rarely(0.2):
            logits = logits[1:]
        logits = logits.astype("float64") if self.rarely(0.5) else logits
        logits = self.stored(logits) if not self.traits.has_infinities else logits
        labels = self.labels(logits.shape[:-1], logits.shape[-1])
        terms, weights = self.terms(logits, labels), self.parameter(labels.shape, 0.7)
        if self.rarely(0.3):
            self.extras.append(self.statistic(logits, labels))
        if self.rarely(0.3):
            terms = terms + 0.125 * self.statistic(logits, labels)
        is_real = (labels >= 0) & (labels < logits.shape[-1])
        means = [
            terms.mean,
            lambda: terms.mean(0).sum(),
            lambda: (terms * weights).sum(),
            lambda: (terms * weights).sum() / jnp.exp(weights).sum(),
            lambda: jnp.where(is_real, terms, self.one_of(0, 0, 1)).mean(),
            lambda: jnp.where(weights > 0, terms, 0).sum(),
            lambda: (terms * terms).mean(),
            lambda: jax.nn.log_sigmoid(terms[0].sum() - terms[-1].mean()),
        ]
        value, names = self.one_of(*means)(), self.some_names(0.5)
        return self.over(names, self.one_of(lax.psum, lax.pmean), value)

    def __call__(self):
        sizes = [self.one_of(2, 4, 4, 6), *(self.one_of(1, 3, 4, 4, 6) for _ in range(3))]
        x = self.parameter(sizes[: self.random.randint(2, 4)], self.one_of(None, 0.9))
        for _ in range(2):
            x = self.nested(self.norm, x) if self.rarely(0.4) else self.norm(x)
            if self.rarely(0.5):
                x = self.nested(self.feed_forward, x) if self.rarely(0.3) else self.feed_forward(x)
            if x.ndim > 2 and self.rarely(0.5):
                x = self.nested(self.convolution, x) if self.rarely(0.3) else self.convolution(x)
            if x.ndim > 2 and self.rarely(0.5):
                x = self.nested(self.resized, x) if self.rarely(0.3) else self.resized(x)
            x = x.swapaxes(1, -1) if self.rarely(0.2) else x
        return self.loss(x), self.extras
