"""Pooling, upsampling and padding as libraries write them, and their near misses."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from accelerated import GATHERS, assert_becomes, assert_rounds_like, outcomes, with_gradients
from frameworks import assert_trees_close
from harness import kernels_in, normal
from jax import lax
from jax.sharding import AxisType
from meshes import collectives_in, make_mesh, put

import jaxmps

IMAGES, SEQUENCES = (2, 7, 8, 6), (2, 9, 6)
FUSED = "upsample + padding"
NO_RESIZE = "not replaced: it is no nearest or bilinear upsampling of an image by whole factors"


def resize(method, *factors, **options):
    def function(x):
        shape = np.multiply(x.shape, factors).astype(int).tolist()
        return jax.image.resize(x, shape, method, **options)

    return function


def pad(mode, *pairs, **options):
    return lambda x: jnp.pad(x, [(0, 0), *pairs, (0, 0)], mode, **options)


def window(reducer, *sizes, padding="VALID", **options):
    start = 0.0 if reducer is lax.add else -jnp.inf
    return lambda x: lax.reduce_window(x, start, reducer, sizes, [1] * 4, padding, **options)


def in_keras(name, *args, **options):
    return lambda x: getattr(keras.layers, name)(*args, **options, dtype=x.dtype.name)(x)


def for_each(layer):
    """As equinox's users do: one example at a time, with its channels first."""
    return lambda x: jax.vmap(layer)(jnp.moveaxis(x, -1, 1))


def doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


def broadcast_by_hand(x):
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, 2, w, 3, c)).reshape(n, 2 * h, 3 * w, c)


LIBRARIES = {
    "flax max": (lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"), "max_pool"),
    "flax max, one example": (lambda x: nn.max_pool(x[0], (2, 2), (2, 2)), "max_pool"),
    "flax max, a video": (lambda x: nn.max_pool(x[None], (1, 2, 2), (1, 2, 2)), "max_pool"),
    "flax average": (lambda x: nn.avg_pool(x, (2, 3), (2, 1), "SAME"), "avg_pool"),
    "flax inside": (lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME", False), "avg_pool"),
    "flax, vmap": (jax.vmap(lambda x: nn.avg_pool(x, (3, 2), None, "SAME", False)), "avg_pool"),
    "flax, a sequence": (lambda x: nn.avg_pool(x[0], (3,), (2,)), "avg_pool"),
    "haiku max": (lambda x: hk.max_pool(x, (3, 3, 1), (2, 2, 1), "SAME"), "max_pool"),
    "haiku average": (lambda x: hk.avg_pool(x, (2, 2, 1), (2, 2, 1), "VALID"), "avg_pool"),
    "haiku inside": (lambda x: hk.avg_pool(x, (3, 3, 1), (2, 2, 1), "SAME"), "avg_pool"),
    "haiku, channels first": (lambda x: hk.avg_pool(x, (3, 3), (1, 1), "SAME", 1), "avg_pool"),
    "equinox max": (for_each(eqx.nn.MaxPool2d(3, 2, 1, use_ceil=True)), "max_pool"),
    "equinox average": (for_each(eqx.nn.AvgPool2d(2, 2)), "avg_pool"),
    "equinox nearest": (for_each(resize("nearest", 1, 2, 2)), "upsample"),
    "equinox bilinear": (for_each(resize("linear", 1, 2, 4)), "upsample"),
    "equinox pad": (for_each(lambda x: jnp.pad(x, [(0, 0), (1, 1), (2, 2)], "reflect")), "pad"),
    "keras max": (in_keras("MaxPooling2D", 3, 2, "same"), "max_pool"),
    "keras average": (in_keras("AveragePooling2D", 2), "avg_pool"),
    "keras inside": (in_keras("AveragePooling2D", 3, 1, "same"), "avg_pool"),
    "keras nearest": (in_keras("UpSampling2D", (2, 3)), "upsample"),
    "keras bilinear": (in_keras("UpSampling2D", 2, interpolation="bilinear"), "upsample"),
    "nearest": (resize("nearest", 1, 3, 2, 1), "upsample"),
    "nearest, a sequence": (lambda x: resize("nearest", 1, 2, 1)(x[0]), "upsample"),
    "bilinear": (resize("bilinear", 1, 3, 8, 1), "upsample"),
    "bilinear, rows only": (resize("bilinear", 1, 2, 1, 1, antialias=False), "upsample"),
    "repeat": (doubled, "upsample"),
    "broadcast": (broadcast_by_hand, "upsample"),
    "reflect": (pad("reflect", (1, 2), (3, 0)), "pad"),
    "symmetric": (pad("symmetric", (2, 2), (1, 1)), "pad"),
    "edge": (pad("edge", (0, 9), (2, 1)), "pad"),
    "past the image": (pad("reflect", (20, 3), (1, 17)), "pad"),
    "upsampled and padded": (lambda x: pad("reflect", (1, 1), (3, 2))(doubled(x)), FUSED),
}


@pytest.mark.parametrize("case", LIBRARIES)
def test_layers(exact_backend, rng, case):
    function, expected = LIBRARIES[case]
    with jax.numpy_rank_promotion("allow"):
        assert_becomes(expected, function, normal(rng, IMAGES, "float64"), backend=exact_backend)


def pads_a_shared_image(x):
    y = doubled(x)
    return y, pad("edge", (1, 1), (1, 1))(y)


def shares_the_sums(x):
    sums = window(lax.add, 1, 2, 2, 1)(x)
    return sums / 4, sums


def other_counts(x):
    counts = window(lax.add, 1, 3, 3, 1, padding=[(0, 0), (2, 0), (2, 0), (0, 0)])(jnp.ones_like(x))
    return window(lax.add, 1, 3, 3, 1, padding="SAME")(x) / counts


def transposed_counts(x):
    sums, x = window(lax.add, 1, 3, 2, 1, padding="SAME"), x[:, :, :7]
    return sums(x) / sums(jnp.ones_like(x)).swapaxes(1, 2)


NEAR_MISSES = {
    "a resize that shrinks": (resize("bilinear", 1, 2, 0.5, 1), {NO_RESIZE: 1}),
    "a nearest one that shrinks": (resize("nearest", 1, 2, 0.5, 1), {NO_RESIZE: 1}),
    "another factor": (resize("bilinear", 1, 2, 1.5, 1), {NO_RESIZE: 1}),
    "another nearest factor": (resize("nearest", 1, 1, 1.5, 1), {NO_RESIZE: 1}),
    "cubic": (resize("cubic", 1, 2, 2, 1), {NO_RESIZE: 1}),
    "lanczos": (resize("lanczos3", 1, 2, 2, 1), {NO_RESIZE: 1}),
    "a volume": (resize("trilinear", 2, 2, 2, 1), {NO_RESIZE: 1}),
    "repeated heads": (lambda x: x.repeat(2, 2), {}),
    "tiles": (lambda x: jnp.tile(x, (1, 2, 2, 1)), {}),
    "wrap": (pad("wrap", (1, 1), (2, 2)), {}),
    "odd": (pad("reflect", (1, 1), (1, 1), reflect_type="odd"), {}),
    "padding on every axis": (lambda x: jnp.pad(x, 1, "edge"), {}),
    "a shared upsampling": (pads_a_shared_image, {"upsample": 1, "pad": 1}),
    "a sum": (window(lax.add, 1, 2, 2, 1), {}),
    "another divisor": (lambda x: window(lax.add, 1, 2, 2, 1)(x) / 5, {}),
    "shared sums": (shares_the_sums, {}),
    "other counts": (other_counts, {}),
    "transposed counts": (transposed_counts, {}),
    "dilated": (
        lambda x: window(lax.add, 1, 2, 2, 1, window_dilation=(1, 2, 1, 1))(x) / 4,
        {"not replaced: it is dilated": 1},
    ),
    "three axes": (
        window(lax.max, 2, 2, 2, 1),
        {"not replaced: the kernel takes one or two spatial axes next to the channels": 1},
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses(exact_backend, rng, case):
    function, expected = NEAR_MISSES[case]
    assert_becomes(expected, function, normal(rng, IMAGES, "float64"), backend=exact_backend)


def test_ties_after_a_relu_send_the_gradient_where_xla_does(exact_backend, rng):
    def function(x):
        return nn.max_pool(nn.relu(x) + 0.5 * (x - lax.stop_gradient(x)), (3, 3), (2, 2), "SAME")

    x = np.round(normal(rng, IMAGES, "float64"))
    assert_becomes("max_pool", function, x, backend=exact_backend, calls=2)


@pytest.mark.parametrize("case", ["flax average", "bilinear", "upsampled and padded"])
def test_bfloat16_is_rounded_once(exact_backend, rng, case):
    function, x = LIBRARIES[case][0], normal(rng, IMAGES, "bfloat16")
    assert_rounds_like(function, function, x, backend=exact_backend, roundings=1)


def test_upsampled_logits_reach_the_cross_entropy(exact_backend, rng):
    def loss(x, labels):
        logits = resize("bilinear", 1, 2, 2, 1)(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    arrays = normal(rng, IMAGES, "float64"), rng.integers(0, 6, (2, 14, 16))
    assert_becomes({"upsample": 1, "cross_entropy": 1}, loss, *arrays, backend=exact_backend)
    text = jax.jit(jax.grad(jaxmps.accelerate(loss))).lower(*arrays).as_text()
    assert "dot_general" not in text and "bilinear_backward" in kernels_in(text)


@pytest.mark.parametrize("case", ["flax max", "bilinear", "reflect"])
def test_second_derivatives_and_forward_mode(exact_backend, rng, case):
    def penalty(function, x):
        slopes = jax.grad(lambda x: jnp.sin(function(x)).sum())(x)
        return (slopes**2).sum() + jax.jvp(function, (x,), (x,))[1].sum()

    # On a GPU, JAX's own tangent of a float64 max pool has only half the digits.
    function, x = LIBRARIES[case][0], normal(rng, IMAGES, "float32")
    gradient = jax.jit(jax.grad(penalty, 1), static_argnums=0)
    assert_trees_close(gradient(jaxmps.accelerate(function), x), gradient(function, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        (AxisType.Explicit, ["data"], {"max_pool": 1, "avg_pool": 1, "pad": 1}),
        (AxisType.Auto, [None, None, "data"], {GATHERS: 3}),
    ],
    ids=str,
)
def test_on_a_mesh(on_cpus, rng, kind, spec, expected):
    def function(x):
        x = nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (3, 3), padding="SAME")
        return pad("reflect", (1, 1), (0, 0))(x)

    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        x = put(normal(rng, (8, 16, 32, 6), "float64"), mesh, *spec)
        assert outcomes(function, x) == expected
        ours, theirs = (
            jax.jit(with_gradients(f, [x])).lower(x).compile()
            for f in (jaxmps.accelerate(function), function)
        )
        assert_trees_close(ours(x), theirs(x))
    assert len(kernels_in(ours.as_text())) == 6 * (GATHERS not in expected)
    assert len(collectives_in(ours.as_text())) <= len(collectives_in(theirs.as_text()))


def test_a_scan_keeps_no_more_than_the_original(on_cpus):
    def loss(x, weights):
        def layer(x, w):
            return pad("reflect", (1, 1), (1, 1))(x)[:, 1:-1, 2:] @ w, None

        return jnp.sin(lax.scan(layer, x, weights)[0]).sum()

    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 32, 32, 16), (24, 16, 16)]]
    ours, theirs = (
        jax.jit(jax.grad(f, (0, 1))).lower(*types).compile().memory_analysis().temp_size_in_bytes
        for f in (jaxmps.accelerate(loss), loss)
    )
    assert outcomes(loss, *types) == {"pad": 1} and ours < 1.1 * theirs
