"""Depthwise convolutions as libraries write them, and convolutions that are matmuls."""

import functools
from unittest import mock

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from accelerated import GATHERS, assert_becomes, assert_rounds_like, assert_unchanged, outcomes
from flax import nnx
from frameworks import assert_trees_close
from harness import custom_calls_in, kernels_in, normal, run
from jax import lax
from jax.sharding import AxisType
from meshes import collectives_in, make_mesh, put

import jaxmps
from jaxmps import _policy

CHANNELS = 6
IMAGES, SEQUENCES = (4, 7, 8, CHANNELS), (4, 9, CHANNELS)
BIASED = "depthwise_conv + bias"


def conv(x, weights, strides=(1, 1), padding="SAME", **options):
    options = dict(dimension_numbers=("NHWC", "HWIO", "NHWC")) | options
    groups = options.pop("groups", x.shape[-1] // weights.shape[2])
    return lax.conv_general_dilated(
        x, weights, strides, padding, feature_group_count=groups, **options
    )


def drawn(rng, *shapes, dtype="float64"):
    return [jnp.asarray(normal(rng, shape, dtype)) for shape in shapes]


# Each of these returns parameters, and a function of them and x.


def in_linen(window, **options):
    def build(x):
        layer = nn.Conv(CHANNELS, window, feature_group_count=CHANNELS, **options)
        return layer.init(jax.random.key(0), x), layer.apply

    return build


def in_nnx(x):
    layer = nnx.Conv(CHANNELS, CHANNELS, (5, 3), 2, feature_group_count=CHANNELS, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)
    return state, lambda state, x: nnx.merge(graph, state)(x)


def in_equinox(x):
    shape = dict(kernel_size=3, padding=2, dilation=2, groups=CHANNELS)
    layer = eqx.nn.Conv(x.ndim - 2, CHANNELS, CHANNELS, **shape, key=jax.random.key(0))
    return layer, lambda layer, x: jax.vmap(layer)(jnp.moveaxis(x, -1, 1))


def in_haiku(x):
    layer = hk.without_apply_rng(hk.transform(lambda x: hk.DepthwiseConv2D(1, 3, 2)(x)))
    return layer.init(jax.random.key(0), x), layer.apply


def in_keras(name, *args, **options):
    def build(x):
        layer = getattr(keras.layers, name)(*args, **options)
        layer.build(x.shape)
        params = [variable.value for variable in layer.trainable_variables]
        return params, lambda params, x: layer.stateless_call(params, [], x)[0]

    return build


LIBRARIES = {
    "linen": (in_linen((3, 3)), IMAGES, BIASED),
    "linen, no bias": (in_linen((4, 4), use_bias=False, strides=2), IMAGES, "depthwise_conv"),
    "linen, causal": (in_linen(4, padding="CAUSAL"), SEQUENCES, "depthwise_conv + padding + bias"),
    "linen, circular": (in_linen((3, 3), padding="CIRCULAR"), IMAGES, BIASED),
    "linen, one example": (in_linen((3, 3)), IMAGES[1:], BIASED),
    "linen, two batch axes": (in_linen((3, 3)), (2, *IMAGES), BIASED),
    "nnx": (in_nnx, IMAGES, BIASED),
    "equinox": (in_equinox, IMAGES, BIASED),
    "equinox, sequences": (in_equinox, SEQUENCES, BIASED),
    "haiku": (in_haiku, IMAGES, BIASED),
    "keras": (in_keras("DepthwiseConv2D", 3, 2, "same"), IMAGES, BIASED),
    "keras, sequences": (in_keras("DepthwiseConv1D", 5), SEQUENCES, BIASED),
    "keras, groups": (in_keras("Conv2D", CHANNELS, 7, 1, "same", groups=CHANNELS), IMAGES, BIASED),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_layers(exact_backend, rng, library):
    build, shape, expected = LIBRARIES[library]
    # Keras rounds some float64 values to float32.
    dtype = "float32" if "keras" in library else "float64"
    (x,) = drawn(rng, shape, dtype=dtype)
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        params, apply = build(x)
        params = jax.tree.map(lambda like: drawn(rng, like.shape, dtype=dtype)[0], params)
        assert_becomes(expected, apply, params, x, backend=exact_backend, calls=2)


def padded(widths, value=0.0):
    return lambda x, w, b: conv(lax.pad(x, value, widths), w, padding=[(0, 1), (1, 0)])


def shares_the_result(x, w, b):
    y = conv(x, w)
    return y + b, y


NEIGHBOURS = {
    "a bias first": (lambda x, w, b: b + conv(x, w), BIASED),
    "a transpose between": (lambda x, w, b: conv(x, w).T + b.T, BIASED),
    "a bias for each column": (lambda x, w, b: conv(x, w)[:, :, :6] + b.mT, "depthwise_conv"),
    "a scalar": (lambda x, w, b: conv(x, w) + b.sum(), "depthwise_conv"),
    "a residual": (lambda x, w, b: conv(x, w) + x, "depthwise_conv"),
    "itself": (lambda x, w, b: (lambda y: y + y)(conv(x, w)), "depthwise_conv"),
    "a shared result": (shares_the_result, "depthwise_conv"),
    "zeros": (padded([(0, 0, 0), (2, 1, 0), (3, 0, 0), (0, 0, 0)]), "depthwise_conv + padding"),
    "ones": (padded([(0, 0, 0), (2, 1, 0), (3, 0, 0), (0, 0, 0)], 1.0), "depthwise_conv"),
    "a crop": (padded([(0, 0, 0), (0, -2, 0), (0, 0, 0), (0, 0, 0)]), "depthwise_conv"),
    "gaps": (padded([(0, 0, 0), (0, 0, 1), (0, 0, 0), (0, 0, 0)]), "depthwise_conv"),
    "more images": (padded([(1, 0, 0), (0, 0, 0), (0, 0, 0), (0, 0, 0)]), "depthwise_conv"),
    "transposed": (
        lambda x, w, b: conv(x, w, padding=[(1, 1)] * 2, lhs_dilation=(2, 2)),
        "not replaced: it is a transposed convolution",
    ),
    "a multiplier": (
        lambda x, w, b: conv(x[..., :3], w),
        "not replaced: it makes several channels from each one",
    ),
    "a volume": (
        lambda x, w, b: conv(
            x[None], w[None], (1, 1, 1), groups=6, dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
        ),
        "not replaced: the kernel takes one or two spatial axes",
    ),
}


@pytest.mark.parametrize("case", NEIGHBOURS)
def test_neighbours_and_near_misses(exact_backend, rng, case):
    function, expected = NEIGHBOURS[case]
    arrays = drawn(rng, IMAGES, (3, 3, 1, CHANNELS), (1, 1, 1, CHANNELS))
    # Nothing changes in these programs, and cuDNN cannot differentiate the transposed one.
    if expected.startswith("not replaced"):
        assert outcomes(function, *arrays) == {expected: 1}
    else:
        assert_becomes(expected, function, *arrays, backend=exact_backend)


@pytest.mark.parametrize(
    ("bias_type", "expected"), [("bfloat16", BIASED), ("float32", "depthwise_conv")]
)
def test_a_wider_bias_keeps_its_precision(exact_backend, rng, bias_type, expected):
    def function(x, w, b):
        return conv(x, w) + b

    arrays = drawn(rng, IMAGES, (3, 3, 1, CHANNELS), dtype="bfloat16")
    arrays += drawn(rng, (1, 1, 1, CHANNELS), dtype=bias_type)
    assert outcomes(function, *arrays) == {expected: 1}
    assert_rounds_like(function, function, *arrays, backend=exact_backend, roundings=2)


def test_a_wider_result(exact_backend, rng):
    function = functools.partial(conv, preferred_element_type="float32")
    arrays = drawn(rng, IMAGES, (3, 3, 1, CHANNELS), dtype="bfloat16")
    y = run(jaxmps.accelerate(function), *arrays, backend=exact_backend)
    assert_trees_close(y, conv(*(array.astype("float64") for array in arrays)).astype("float32"))


def test_it_is_replaced_in_inference_at_a_models_size(native_backend):
    types = [jax.ShapeDtypeStruct(s, "float32") for s in [(8, 56, 56, 96), (7, 7, 1, 96)]]
    text = jax.jit(jaxmps.accelerate(conv)).lower(*types).as_text()
    assert kernels_in(text) == ["depthwise_forward"] and "convolution" not in text


def test_a_plugins_convolution_is_left_alone():
    types = [jax.ShapeDtypeStruct(s, "float32") for s in [(8, 56, 56, 96), (7, 7, 1, 96)]]
    for rules in _policy.PLUGIN_RULES, _policy.PLUGIN_PLAIN_RULES:
        with mock.patch("jaxmps._accelerate.api.expected_rules", return_value=rules):
            (outcome,) = outcomes(conv, *types)
        assert outcome.startswith("not replaced: this device's own convolution")


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("is_inside", [False, True])
def test_under_vmap(exact_backend, rng, axes, is_inside):
    """For each example's gradients, and for ensembles."""
    shapes = zip([IMAGES, (3, 3, 1, CHANNELS)], axes, strict=True)
    arrays = drawn(rng, *((3,) * (axis == 0) + shape for shape, axis in shapes))

    def loss(x, w):
        return jnp.sin(conv(x, w)).sum()

    if is_inside:
        # With one x for all members, JAX writes a convolution that multiplies the channels.
        calls = 0 if axes[0] is None else 2
        return assert_unchanged(jax.vmap(loss, axes), *arrays, backend=exact_backend, calls=calls)
    ours, theirs = (jax.vmap(jax.grad(f, (0, 1)), axes) for f in (jaxmps.accelerate(loss), loss))
    assert_trees_close(run(ours, *arrays, backend=exact_backend, calls=2), theirs(*arrays))


MATMULS = {
    "1x1": ((1, 1), dict(), True),
    "1x1, strided": ((1, 1), dict(strides=(2, 3)), True),
    "patches": ((2, 3), dict(strides=(2, 3), padding="VALID"), True),
    "patches along one axis": ((1, 4), dict(strides=(2, 4)), True),
    "another layout": ((1, 1), dict(dimension_numbers=("WHNC", "WHIO", "CNHW")), True),
    "padded": ((1, 1), dict(padding=[(1, 0), (0, 0)]), False),
    "overlapping": ((2, 2), dict(padding="VALID"), False),
    "dilated": ((2, 2), dict(strides=(2, 2), padding="VALID", rhs_dilation=(2, 2)), False),
    "transposed": ((1, 1), dict(padding=[(0, 0)] * 2, lhs_dilation=(2, 2)), False),
}


@pytest.mark.parametrize("case", MATMULS)
def test_matmuls(on_cpus, rng, case):
    window, options, is_matmul = MATMULS[case]
    function, arrays = (
        functools.partial(conv, **options),
        drawn(rng, IMAGES, (*window, CHANNELS, 5)),
    )
    assert outcomes(function, *arrays) == ({"a matmul": 1} if is_matmul else {})
    assert_unchanged(function, *arrays, backend="cpu", calls=0)
    step = jax.jit(jax.grad(lambda *a: jnp.sin(jaxmps.accelerate(function)(*a)).sum(), (0, 1)))
    assert ("convolution" in step.lower(*arrays).as_text()) != is_matmul


def test_a_gpu_keeps_its_1x1_convolutions(rng):
    with mock.patch("jaxmps._accelerate.api.expected_rules", return_value=_policy.CUDA_RULES):
        assert outcomes(conv, *drawn(rng, IMAGES, (1, 1, CHANNELS, 5), dtype="float32")) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        (AxisType.Explicit, ["data"], {BIASED: 1, "a matmul": 1}),
        (AxisType.Auto, ["data"], {GATHERS: 2}),
        (AxisType.Auto, [None, None, "data"], {GATHERS: 2}),
    ],
    ids=str,
)
def test_on_a_mesh(on_cpus, rng, kind, spec, expected):
    def function(x, depthwise, bias, pointwise):
        return jnp.sin(conv(conv(x, depthwise) + bias, pointwise)).sum()

    shapes = (8, 16, 16, CHANNELS), (3, 3, 1, CHANNELS), (1, 1, 1, CHANNELS), (1, 1, CHANNELS, 5)
    x, *params = drawn(rng, *shapes)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        arrays = [put(x, mesh, *spec), *(put(array, mesh) for array in params)]
        assert outcomes(function, *arrays) == expected
        ours, theirs = (
            jax.jit(jax.value_and_grad(f, range(4))).lower(*arrays).compile()
            for f in (jaxmps.accelerate(function), function)
        )
        assert_trees_close(ours(*arrays), theirs(*arrays))
    assert bool(custom_calls_in(ours.as_text())) == (BIASED in expected)
    assert max(collective.size for collective in collectives_in(ours.as_text())) < np.size(x) // 4
