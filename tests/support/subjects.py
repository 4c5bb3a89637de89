"""Each operation as a function of a dict of arrays, with its oracle, for tests of JAX's rules."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import oracle
from cases import ARITHMETIC, PER_ELEMENT, SOFTMAX
from harness import assert_close, normal, wide

import jaxmps
from jaxmps._ops.catalog import CATALOG
from jaxmps._ops.loss.spec import KINDS

BATCH = 12  # no other axis has this size


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    function: Callable
    oracle: Callable  # gives the value, and a function from a cotangent to the gradients
    floats: dict  # shapes of the differentiable arguments
    fixed: dict = dataclasses.field(default_factory=dict)  # masks and class indices

    def __call__(self, arrays, **options):
        return self.function(**self.fixed | arrays | options)

    def arrays(self, rng, dtype="float32"):
        """Probabilities, which suit every loss; a norm's inputs take both signs."""
        signed = ("x", "branch", "residual", "beta", "kernel")
        return {
            name: normal(rng, shape, dtype)
            if name in signed
            else np.asarray(rng.uniform(0.2, 0.8, shape), dtype)
            for name, shape in self.floats.items()
        }

    def value(self, arrays):
        return self.oracle(**wide(arrays), **self.fixed)[0]

    def cotangent(self, rng, arrays):
        return normal(rng, np.shape(self.value(arrays)), mean=0.5)

    def gradients(self, arrays, cotangent):
        found = self.oracle(**wide(arrays), **self.fixed)[1](wide(cotangent))
        return {name: found[name] for name in arrays}

    def value_and_gradients(self, arrays, cotangent, **options):
        value, pullback = jax.vjp(functools.partial(self, **options), arrays)
        return value, pullback(cotangent)[0]

    def check(self, actual, arrays, cotangent):
        """Compares a result of `value_and_gradients` with the oracle's."""
        assert_trees_close(actual, (self.value(arrays), self.gradients(arrays, cotangent)))


def assert_trees_close(actual, expected, real=None):
    def compare(path, one, other):
        assert_close(one, other, jax.tree_util.keystr(path), real)

    jax.tree.map_with_path(compare, actual, expected)


def slope(function, arrays, direction, step=1e-5):
    """The derivative of a float64 NumPy function along a direction, by central differences."""
    ahead, behind = (
        function(jax.tree.map(lambda a, d, h=h: a + h * d, wide(arrays), wide(direction)))
        for h in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


def _channel_norm_oracle(per_image):
    def expected(x, num_groups=None, **arrays):
        norm = oracle.Norm(x, **arrays, groups=(num_groups or x.shape[-1]) if per_image else None)
        return norm.y, norm.gradients

    return expected


def _row_norm_oracle(centred):
    def expected(x, branch=None, **arrays):
        if branch is None:
            norm = oracle.RowNorm(x, **arrays, centred=centred)
            return norm.y, norm.gradients
        y, total, gradients = oracle.add_norm(x, branch, **arrays, centred=centred)
        return np.stack([y, total], -1), lambda g: gradients(g[..., 0], g[..., 1])

    return expected


def _without_second(function, *arguments):
    return lambda **arrays: function(*arguments, **arrays)[::2]


# For each entry of the catalogue, a function of its arrays, in float64, and of its options. It
# returns the value, and a function from a cotangent to a dict of the gradients.
ORACLES = {
    **dict.fromkeys(["batch_norm", "batch_norm_inference"], _channel_norm_oracle(per_image=False)),
    **dict.fromkeys(["instance_norm", "group_norm"], _channel_norm_oracle(per_image=True)),
    **dict.fromkeys(["layer_norm", "add_layer_norm"], _row_norm_oracle(centred=True)),
    **dict.fromkeys(["rms_norm", "add_rms_norm"], _row_norm_oracle(centred=False)),
    "activate": oracle.activate,
    "depthwise_conv": oracle.depthwise_conv,
    **{name: getattr(oracle, name) for name in ("max_pool", "avg_pool", "upsample", "pad")},
    "cross_entropy": _without_second(oracle.cross_entropy),
    "linear_cross_entropy": _without_second(oracle.linear_cross_entropy),
    **dict.fromkeys(KINDS, oracle.loss),
    **{name: _without_second(oracle.arithmetic, name) for name in ARITHMETIC},
}


def subject_of(entry, sizes):
    def expected(**arrays):
        return ORACLES[entry.name](**arrays, **entry.options)

    return Subject(entry, expected, entry.shapes(sizes), entry.indices(sizes))


def _norm(function, floats, fixed, groups=None, **options):
    def expected(**arrays):
        norm = oracle.Norm(**arrays, groups=groups, **options)
        return norm.y, norm.gradients

    return Subject(functools.partial(function, **options), expected, floats, fixed)


def _loss(floats, fixed, **options):
    functions = (functools.partial(f, **options) for f in (jaxmps.loss, oracle.loss))
    return Subject(*functions, floats, fixed)


def _add_layer_norm(floats, fixed, **options):
    """Both results count."""

    def expected(x, branch, **arrays):
        y, total, gradients = oracle.add_norm(x, branch, **arrays, centred=True, **options)
        return y - total / 2, lambda g: gradients(g, -g / 2)

    def function(**arguments):
        y, total = jaxmps.add_layer_norm(**options | arguments)
        return y - total / 2

    return Subject(function, expected, floats, fixed)


def _rms_norm(floats):
    def expected(**arrays):
        norm = oracle.RowNorm(**arrays, centred=False)
        return norm.y, norm.gradients

    return Subject(jaxmps.rms_norm, expected, floats)


def _entropy(name, floats, fixed, **options):
    def function(**arguments):
        with jax.default_matmul_precision("highest"):
            return getattr(jaxmps, name)(**options | arguments)

    def expected(**arrays):
        return getattr(oracle, name)(**arrays, **options)[::2]

    return Subject(function, expected, floats, fixed)


def _arithmetic(name, floats, **options):
    def expected(**arrays):
        value, _, gradients = oracle.arithmetic(name, **arrays, **options)
        return value, gradients

    return Subject(functools.partial(getattr(jaxmps, name), **options), expected, floats)


def _with_more_options(batch, length, channels):
    """Calls that stand in for the catalogue's, since they reach more code."""
    images = (batch, length, channels)
    affine = dict(x=images, gamma=(channels,), beta=(channels,))
    mask = dict(mask=np.random.default_rng(1).random((batch, length, 1)) < 0.7)
    indices = dict(
        labels=np.random.default_rng(2).integers(-1, channels, (batch, length), np.int32)
    )
    pair = dict(predictions=images, labels=images)

    return {
        "batch_norm": _norm(
            lambda **arguments: jaxmps.batch_norm(**arguments)[0],
            dict(affine, residual=images),
            mask,
            activation="relu",
        ),
        "batch_norm_inference": _norm(
            jaxmps.batch_norm_inference,
            dict(affine, mean=(channels,), variance=(channels,)),
            {},
            activation="silu",
        ),
        "instance_norm": _norm(
            jaxmps.instance_norm,
            dict(x=images, gamma=(batch, length), beta=(length,)),
            {},
            length,
            channel_axis=1,
        ),
        "group_norm": _norm(
            functools.partial(jaxmps.group_norm, num_groups=2), affine, mask, 2, activation="gelu"
        ),
        "class_indices": _loss(
            dict(predictions=images, weights=(batch, 1)), indices, kind=SOFTMAX, ignore_index=-1
        ),
        "dense_labels": _loss(
            dict(pair, weights=(1, length, 1)),
            {},
            kind=SOFTMAX,
            channel_axis=1,
            label_smoothing=0.1,
            reduction="none",
        ),
        "add_layer_norm": _add_layer_norm(
            dict(affine, branch=images, gamma=(batch, 1, channels)),
            dict(mask=np.arange(channels) % 4 > 0),
            activation="gelu_exact",
        ),
        "gated_branch": _add_layer_norm(
            dict(affine, branch=images, branch_bias=(channels,), branch_scale=(batch, 1, channels)),
            dict(branch_mask=np.random.default_rng(3).random(images) < 0.7),
        ),
        "halves": Subject(
            *(
                functools.partial(f, activation="silu", multiplier="first_half")
                for f in (jaxmps.activate, oracle.activate)
            ),
            dict(x=images, bias=(channels,)),
        ),
        "head": _entropy(
            "linear_cross_entropy",
            dict(hidden=(batch, length, 3), kernel=(3, channels), bias=(channels,)),
            indices,
            z_loss=0.1,
            ignore_index=-1,
        ),
        "rms_norm": _rms_norm(dict(x=images, gamma=(channels,))),
        "cross_entropy": _entropy(
            "cross_entropy",
            dict(logits=images, weights=(batch, 1), class_weights=(channels,)),
            indices,
            z_loss=0.1,
            soft_cap=0.7,
            ignore_index=-1,
            reduction="none",
        ),
        "cosine_distance": _loss(pair, {}, kind="cosine_distance", reduction="sum"),
        **{kind: _loss(dict(pair, weights=(channels,)), {}, kind=kind) for kind in PER_ELEMENT},
        **{
            name: _arithmetic(
                name, dict(primary=images, secondary=(length, 1)), primary_scale=1.5, maximum=1.25
            )
            for name in ARITHMETIC
        },
    }


# The tests of sharding tell axes by their sizes, so these change only an image's width.
_KEEPING_LENGTH = dict(
    max_pool=dict(strides=(1, 2)), upsample=dict(factors=(1, 2)), pad=dict(padding=[(0, 0), (2, 1)])
)


def subjects_of_shape(batch, length, channels):
    sizes = dict(b=batch, l=length, w=3, c=channels, d=channels, v=channels)
    typical = {}
    for entry in CATALOG:
        options = entry.options | _KEEPING_LENGTH.get(entry.name, {})
        typical[entry.name] = subject_of(dataclasses.replace(entry, options=options), sizes)
    return typical | _with_more_options(batch, length, channels)


SUBJECTS = subjects_of_shape(BATCH, 5, 8)
# Their kernels need whole images.
IMAGE_LAYERS = ("depthwise_conv", "max_pool", "avg_pool", "upsample", "pad")

# These differ from another subject only in a formula or an option, so the slower tests skip them.
_SIMILAR = {
    *["layer_norm", "rms_norm", "add_rms_norm", "cross_entropy", "linear_cross_entropy"],
    *({*KINDS, *ARITHMETIC} - {"sigmoid_cross_entropy", "divide"}),
}
DISTINCT = [name for name in SUBJECTS if name not in _SIMILAR]
# Those that have only the catalogue's call, as a new operation does.
TYPICAL_ONLY = [name for name in DISTINCT if name not in _with_more_options(BATCH, 5, 8)]
