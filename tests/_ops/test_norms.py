import dataclasses
from functools import partial
from unittest import mock

import jax
import numpy as np
import oracle
import pytest
from cases import ACTIVATIONS, NORMS, check_norm
from harness import DTYPES, assert_close, normal, run, value_and_vjp, wide
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, each_device, launches_of, with_gradient

import jaxmps
from jaxmps._plan.device import CPU

# The shape, its channel axis, and the regime that it stands for: on a GPU, and on a CPU.
SHAPES = {
    "one channel": ((5, 7, 9, 1), -1, "planar", "planar"),
    "three channels, folded rows": ((3, 16, 10, 3), -1, "aligned folded", "folded"),
    "21 channels, no alignment": ((3, 5, 7, 21), -1, "strided columns", "columns"),
    "one row": ((1, 21), -1, "columns", "columns"),
    "aligned columns, several slices": ((2, 40, 30, 16), -1, "aligned columns slices", "slices"),
    "several tiles of columns": ((3, 4, 1032), -1, "columns tiles", "columns tiles"),
    "aligned planes": ((3, 6, 8, 16), 1, "aligned planar", "planar"),
    "odd planes": ((2, 6, 9, 11), 1, "strided planar", "planar"),
    "short runs read as columns": ((98, 6, 3, 3), 1, "columns", "columns"),
    "planes too long for one team": ((1, 2, 132001), 1, "planar slices", "planar slices"),
    "rank 5": ((2, 3, 4, 6, 5), 3, "planar", "planar"),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(kernel_backend, norm, name):
    shape, axis, *_ = SHAPES[name]
    with mock.patch("jaxmps._ops.norm.channel_launches.choose_tiling", return_value=None):
        check_norm(kernel_backend, norm, shape, channel_axis=axis)


def launches(device, norm, name):
    shape, axis, *_ = SHAPES[name]
    x = jax.ShapeDtypeStruct(shape, "float32")
    device = dataclasses.replace(device, tile_bytes=0)  # test_tiles.py has those
    return launches_of(device, lambda x: norm(x, channel_axis=axis), x)


@each_device
@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_is_in_its_regime(device, name):
    *_, on_gpu, on_cpu = SHAPES[name]
    words = on_cpu if device.is_cpu else on_gpu
    assert_regime(launches(device, jaxmps.batch_norm, name), f"norm_measure {words}")


@each_device
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("aligned planes", "norm_plane"),
        ("odd planes", "norm_plane"),
        ("planes too long for one team", "norm_measure"),
    ],
)
def test_only_short_planes_take_one_launch(device, name, kernel):
    assert launches(device, jaxmps.instance_norm, name)[0].kernel == kernel


@pytest.mark.parametrize("norm", ["batch", "inference"])
def test_channels_on_axis_0(backend, norm):
    check_norm(
        backend, norm, (6, 5, 8), channel_axis=0, activation="relu", residual_dtype="float32"
    )


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(backend, norm, dtype):
    check_norm(backend, norm, (3, 5, 4, 24), dtype, activation="relu", residual_dtype=dtype)


@pytest.mark.parametrize(
    ("x", "residual", "result"),
    [
        ("bfloat16", "float32", "float32"),
        ("float32", "float16", "bfloat16"),
        ("float16", "float64", "float64"),
    ],
)
def test_mixed_types(backend, x, residual, result):
    check_norm(
        backend, "batch", (6, 9, 16), x, activation="silu", residual_dtype=residual, dtype=result
    )


@pytest.mark.parametrize("activation", ACTIVATIONS[1:], ids=str)
@pytest.mark.parametrize(
    ("norm", "shape", "axis", "residual"),
    [
        ("batch", (5, 6, 10), -1, None),
        ("group", (3, 7, 10), -1, "float32"),  # the residual is read again
        ("instance", (3, 4, 8, 9), 1, "float32"),  # a bit per element is saved
    ],
)
@pytest.mark.slow
def test_activations(backend, activation, norm, shape, axis, residual):
    check_norm(
        backend, norm, shape, channel_axis=axis, activation=activation, residual_dtype=residual
    )


def test_activations_by_function_are_those_of_jax_nn(backend, x64):
    nn, x = jax.nn, np.float64([[*np.linspace(-9, 9, 37), -30, 30]])
    functions = [nn.relu, nn.relu6, nn.leaky_relu, nn.swish, nn.gelu, nn.hard_swish, nn.identity]
    functions += [partial(nn.gelu, approximate=False), partial(nn.leaky_relu, negative_slope=0.2)]

    def passes(function, x):
        return jax.vjp(function, x)[0], jax.grad(lambda x: function(x).sum())(x)

    def fused(activation):
        options = dict(epsilon=0, activation=activation, backend=backend)
        return lambda x: jaxmps.batch_norm_inference(x, None, None, 0, 1, **options)

    given = [*functions, "swish"]
    found = run(lambda x: [passes(fused(f), x) for f in given], x, backend=backend, quickly=True)
    expected = jax.jit(lambda x: [passes(f, x) for f in [*functions, nn.silu]])(x)
    jax.tree.map(assert_close, found, expected)


@pytest.mark.parametrize("norm", ["batch_norm", "batch_norm_inference", "group_norm"])
def test_parameters_in_a_broadcasting_shape(backend, rng, norm):
    """gamma differs by example, and beta does not."""
    shapes = dict(x=(3, 4, 5), gamma=(3, 4, 1), beta=(4, 1))
    arrays, dy = {k: normal(rng, shape) for k, shape in shapes.items()}, normal(rng, (3, 4, 5))
    given = dict(mean=normal(rng, 4), variance=np.float32([1, 2, 3, 4])) if "inf" in norm else {}
    options = (
        dict(num_groups=2) if norm == "group_norm" else {k: v[:, None] for k, v in given.items()}
    )

    def function(**arrays):
        results = getattr(jaxmps, norm)(**arrays, **options, channel_axis=1, backend=backend)
        return jax.tree.leaves(results)[0]

    y, found = run(value_and_vjp(function), arrays, dy, backend=backend, calls=2, quickly=True)
    x, gamma, beta = map(wide, arrays.values())
    plain = oracle.Norm(x, **wide(given), groups=options.get("num_groups"), channel_axis=1)
    assert_close(y, gamma * plain.y + beta)
    assert_close(found["x"], plain.gradients(gamma * dy)["x"])
    assert_close(found["gamma"], (dy * plain.y).sum(2, keepdims=True))
    assert_close(found["beta"], wide(dy).sum((0, 2))[:, None])


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
@pytest.mark.parametrize("residual", [None, np.zeros((1, 8), np.float32)])
def test_slopes_at_kinks_are_those_of_jax_nn(backend, activation, residual):
    x = np.float32([[0, 6, -0.0, 3, -1, 7, 0, 6]])

    def total(x):
        options = dict(epsilon=0, activation=activation, residual=residual, backend=backend)
        return jaxmps.batch_norm_inference(x, None, None, 0, 1, **options).sum()

    expected = jax.grad(lambda x: getattr(jax.nn, activation)(x).sum())(x)
    np.testing.assert_array_equal(run(jax.grad(total), x, backend=backend), expected)


@pytest.mark.parametrize("norm", ["batch", "instance", "group"])
@pytest.mark.parametrize(
    ("axis", "mask"), [(-1, (4, 6, 1, 1)), (-1, (4, 6, 9, 8)), (1, (4, 1, 9, 8)), (1, (9, 1))]
)
@pytest.mark.slow
def test_masks(backend, norm, axis, mask):
    check_norm(backend, norm, (4, 6, 9, 8), channel_axis=axis, mask_shape=mask, activation="silu")


def test_counts_are_exact_integers_and_nothing_has_zero_moments(backend, rng):
    x, mask = normal(rng, (50, 3)), rng.random((50, 3)) < 0.5
    mask[:, 1] = False
    _, moments = run(lambda x: jaxmps.batch_norm(x, mask=mask, backend=backend), x, backend=backend)
    assert moments.count.dtype == np.int32
    np.testing.assert_array_equal(moments.count, mask.sum(0))
    assert (moments.mean[1], moments.variance[1]) == (0, 0)


@pytest.mark.parametrize("norm", ["instance", "group"])
def test_parameters_per_image(backend, norm):
    check_norm(backend, norm, (3, 5, 7, 6), per_image=True)


def test_more_images_than_a_gpu_grid_has_rows(native_backend):
    check_norm(native_backend, "instance", (66000, 3, 2), per_image=True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "wanted", [["x"], ["gamma"], ["residual"], ["beta", "residual"]], ids="+".join
)
def test_some_gradients(kernel_backend, norm, wanted):
    options = dict(activation="relu", residual_dtype="float32", wanted=wanted)
    check_norm(kernel_backend, norm, (3, 5, 8), **options)


@pytest.mark.parametrize("residual", [False, True])
def test_gradient_of_the_moments_alone(backend, rng, residual):
    x, weights = normal(rng, (9, 5)), normal(rng, 5)

    def function(x):
        _, moments = jaxmps.batch_norm(x, residual=x if residual else None, backend=backend)
        return moments.variance @ weights

    expected = 2 * (x - x.mean(0, dtype=np.float64)) / 9 * weights
    assert_close(run(jax.grad(function), x, backend=backend), expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4)])
def test_empty(backend, norm, shape):
    check_norm(backend, norm, shape, activation="relu", residual_dtype="float32")


def test_no_channels(backend):
    y, moments = jaxmps.batch_norm(np.zeros((3, 0), np.float32), backend=backend)
    assert (y.shape, moments.mean.shape) == ((3, 0), (0,))


def test_integers_lists_and_default_parameters(backend):
    y, _ = jaxmps.batch_norm([[1], [3]], backend=backend, epsilon=0)
    assert y.dtype == np.float32
    assert_close(y, [[-1], [1]])


@st.composite
def norm_cases(draw):
    norm = draw(st.sampled_from(NORMS))
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8, 13]), min_size=2, max_size=5)))
    shape = shape if np.prod(shape) < 5000 else shape[:3]
    lowest_axis = 1 if norm in ("instance", "group") else 0
    dtype = draw(st.sampled_from(DTYPES))
    mask = tuple(size if draw(st.booleans()) else 1 for size in shape)
    return dict(
        norm=norm,
        shape=shape,
        x_dtype=dtype,
        channel_axis=draw(st.integers(lowest_axis, len(shape) - 1)),
        activation=draw(st.sampled_from(ACTIVATIONS)),
        residual_dtype=draw(st.sampled_from([None, dtype])),
        mask_shape=None if norm == "inference" else draw(st.sampled_from([None, mask])),
        seed=draw(st.integers(0, 1000)),
    )


@given(case=norm_cases())
@pytest.mark.slow
def test_any_shape_and_options(backend, case):
    check_norm(backend, **case)


@pytest.mark.parametrize(("shape", "axis"), [((3000, 4), -1), ((30, 4, 100), 1)])
def test_a_large_mean_costs_the_variance_no_digits(backend, rng, shape, axis):
    x = normal(rng, shape, mean=1e4)
    _, moments = run(
        lambda x: jaxmps.batch_norm(x, channel_axis=axis, backend=backend), x, backend=backend
    )
    assert_close(moments.variance, np.moveaxis(x, axis, 0).reshape(4, -1).var(1, dtype=np.float64))


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 63), ("bfloat16", 50)])
def test_arrays_large_enough_to_be_written_past_the_cache(native_backend, dtype, channels):
    x = jax.ShapeDtypeStruct((43001, channels), dtype)
    assert_regime(launches_of(CPU, jaxmps.batch_norm, x), "norm_apply streams")
    check_norm(native_backend, "batch", x.shape, dtype, activation="relu")


@pytest.mark.parametrize(
    ("shape", "axis", "uses_relu_mask"), [((3, 7, 10), -1, False), ((3, 4, 8, 9), 1, True)]
)
def test_the_activations_shapes_reach_both_ways_of_keeping_a_residual(shape, axis, uses_relu_mask):
    def block(x):
        return jaxmps.instance_norm(x, channel_axis=axis, activation="relu", residual=x)

    *_, last = launches_of(CPU, with_gradient(block), jax.ShapeDtypeStruct(shape, "float32"))
    assert ("relu_mask" in dict(last.reads), "residual" in dict(last.reads)) == (
        uses_relu_mask,
        not uses_relu_mask,
    )
