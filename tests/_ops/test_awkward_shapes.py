"""Shapes that take another way than their neighbours, so that speed has no cliff."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import PER_ELEMENT, SOFTMAX, check_cross_entropy, check_loss, check_norm, loss_inputs
from harness import assert_close, kernels_in, normal, on, run, wide
from plans import assert_regime, each_device, launches_of, plans_of, with_gradient

import jaxmps
from jaxmps._ops.norm.channel_api import _image_norm
from jaxmps._plan.device import CPU, NVIDIA_GPU

pytestmark = pytest.mark.slow


def entropy_launches(device, shape, dtype):
    function = with_gradient(lambda x: jaxmps.cross_entropy(x, x.argmax(-1)))
    return launches_of(device, function, jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.parametrize(
    ("shape", "dtype", "regime"),
    [
        ((8, 130), "bfloat16", "ragged -overhangs"),
        ((7, 257), "bfloat16", "ragged overhangs"),
        ((3, 513), "float32", "ragged overhangs"),
        ((1, 131), "float16", "ragged overhangs"),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, dict(dense=True, wanted=["logits"]), dict(soft_cap=3.0, z_loss=0.1, label_smoothing=0.1)],
    ids=["plain", "dense", "options"],
)
def test_ragged_rows(kernel_backend, shape, dtype, regime, options):
    for kernel in ("loss_rows", "loss_rows_backward"):
        assert_regime(entropy_launches(NVIDIA_GPU, shape, dtype), f"{kernel} aligned {regime}")
    check_cross_entropy(kernel_backend, shape, dtype, reduction="none", **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(67, 25), (40, 30), (33, 100)])
def test_short_rows_with_dense_labels(kernel_backend, shape, dtype):
    check_cross_entropy(kernel_backend, shape, dtype, dense=True, wanted=["logits"])


def test_a_ragged_row_takes_nothing_from_its_neighbours(kernel_backend, rng):
    logits, labels = normal(rng, (5, 131)), np.arange(5)
    logits[1], logits[3] = np.nan, np.inf

    def terms(x):
        y, pullback = jax.vjp(
            partial(jaxmps.cross_entropy, labels=labels, reduction="none", backend=kernel_backend),
            x,
        )
        return y, *pullback(jnp.ones(5))

    y, gradient = run(terms, logits, backend=kernel_backend)
    exponentials, one_hot = np.exp(wide(logits[::2])), np.eye(131)[labels[::2]]
    softmax = exponentials / exponentials.sum(1, keepdims=True)
    assert_close(y[::2], -np.log((softmax * one_hot).sum(1)))
    assert_close(gradient[::2], softmax - one_hot)


TINY_IMAGES = (1300, 6, 3, 3)


@pytest.mark.parametrize(
    "options",
    [
        dict(ignore_index=-1, reduction="none", logsumexp=True),
        dict(dense=True, class_weights=True, weights_shape=(1300, 1, 3)),
    ],
    ids=["indices", "dense"],
)
def test_the_classes_of_tiny_images(kernel_backend, options):
    check_cross_entropy(kernel_backend, TINY_IMAGES, channel_axis=1, **options)


def test_cosine_distance_of_tiny_images(kernel_backend):
    check_loss(kernel_backend, "cosine_distance", TINY_IMAGES, channel_axis=1, reduction="none")


LONG_ROWS = (2, 150_001)


@each_device
def test_a_few_long_rows_are_cut_into_slices(device):
    launches = entropy_launches(device, LONG_ROWS, "float32")
    phases = [launch.params.get("options", {}).get("phase") for launch in launches]
    assert phases[:2] == ["measure_slices", "merge_slices"]


@pytest.mark.parametrize(
    "options",
    [dict(ignore_index=-1), dict(dense=True, class_weights=True, weights_shape=(2,))],
    ids=["indices", "dense"],
)
def test_rows_in_slices(kernel_backend, options):
    check_cross_entropy(kernel_backend, LONG_ROWS, logsumexp=True, **options)


def test_cosine_distance_in_slices(kernel_backend):
    check_loss(kernel_backend, "cosine_distance", LONG_ROWS, reduction="none")


@pytest.mark.parametrize(
    ("shape", "axis", "groups"),
    [
        ((64, 12), -1, 3),
        ((65, 6, 3, 3), 1, 6),
        ((64, 2, 2, 8), -1, 1),
        ((64, 4, 9, 9), 1, 2),
        ((64, 3, 3, 6), -1, 6),
        ((65, 2, 2, 20), -1, 4),
        ((64, 3, 6, 2), 2, 3),
        ((64, 3, 8, 8), 1, 1),
        ((64, 6, 6, 3), -1, 3),
        ((64, 8, 8, 2), -1, 2),
    ],
)
@pytest.mark.parametrize("as_rows", [True, False])
def test_small_images_as_rows_and_as_images(backend, shape, axis, groups, as_rows):
    norm = partial(jaxmps.group_norm, num_groups=groups, channel_axis=axis)
    _image_norm.clear_cache()  # the choice is made while tracing
    with mock.patch("jaxmps._policy.runs_as_rows", lambda *_: as_rows):
        launches = launches_of(NVIDIA_GPU, norm, jax.ShapeDtypeStruct(shape, "float32"))
        assert (launches[0].kernel == "row_norm") == as_rows
        check_norm(backend, "group", shape, channel_axis=axis, groups=groups, activation="silu")
    _image_norm.clear_cache()


@pytest.mark.parametrize(
    ("shape", "dtype", "groups"),
    [
        ((64, 3, 3, 30), "float32", 30),
        ((65, 7, 7, 30), "bfloat16", 6),
        ((64, 4, 4, 33), "float16", 33),
        ((64, 2, 2, 32), "float32", 32),
    ],
    ids=["unaligned", "unaligned groups", "folded", "few bytes"],
)
def test_small_channels_last_images(backend, shape, dtype, groups):
    check_norm(backend, "group", shape, dtype, groups=groups, activation="silu")


@pytest.mark.parametrize(
    ("shape", "dtype", "groups"),
    [
        ((32, 16, 9, 9), "bfloat16", 2),
        ((33, 4, 47, 47), "float32", 1),
        ((32, 4, 6, 11), "float16", 2),
    ],
)
def test_aligned_groups_of_unaligned_planes(backend, shape, dtype, groups):
    check_norm(backend, "group", shape, dtype, channel_axis=1, groups=groups, activation="silu")


@pytest.mark.parametrize(("shape", "groups"), [((4, 256, 8, 8), 32), ((5, 30, 22, 21), 30)])
def test_short_planes(backend, shape, groups):
    check_norm(backend, "group", shape, channel_axis=1, groups=groups, activation="silu")


@pytest.mark.parametrize("shape", [(96, 3, 8, 8), (97, 2, 16, 16)])
def test_a_cpu_reads_the_short_planes_of_a_batch_as_columns(backend, shape):
    norm = partial(jaxmps.batch_norm, channel_axis=1)
    launches = launches_of(CPU, norm, jax.ShapeDtypeStruct(shape, "float32"))
    assert_regime(launches, f"{launches[0].kernel} -planar")
    check_norm(backend, "batch", shape, channel_axis=1, activation="silu")


@pytest.mark.parametrize(
    "function",
    [
        partial(jaxmps.loss, kind="huber"),
        jaxmps.add,
        lambda x, _, backend: jaxmps.instance_norm(x[None], backend=backend)[0],
    ],
    ids=["loss", "arithmetic", "norm"],
)
def test_mapped_bfloat16_is_not_copied(function):
    with on("cpu"):
        x = jax.ShapeDtypeStruct((8, 64, 512), "bfloat16")
        lowered = jax.jit(jax.vmap(partial(function, backend="cpu"))).lower(x, x)
        assert kernels_in(lowered.as_text())
        assert " copy(" not in lowered.compile().as_text()


@pytest.mark.parametrize("kind", [SOFTMAX, "cosine_distance", PER_ELEMENT[1]])
def test_a_mapped_loss_of_one_example_is_one_item(backend, rng, kind):
    reduction = "none" if kind in PER_ELEMENT else "mean"
    y, labels = loss_inputs(rng, kind, (40, 10), "float32").values()
    weights = normal(rng, (40, 10) if kind in PER_ELEMENT else 40)

    def both(y, backend):
        one = partial(jaxmps.loss, kind=kind, reduction=reduction, backend=backend)
        terms, pullback = jax.vjp(lambda y: jax.vmap(one)(y, labels), y)
        return terms, *pullback(weights)

    assert {items for _, items in plans_of(NVIDIA_GPU, partial(both, backend=None), y)} == {1}
    terms, gradient = run(partial(both, backend=backend), y, backend=backend, calls=2)
    y, labels = wide((y, labels))
    softmax = np.exp(y) / np.exp(y).sum(1, keepdims=True)
    expected, slope = {
        SOFTMAX: (-(labels * np.log(softmax)).sum(1), softmax * labels.sum(1)[:, None] - labels),
        "cosine_distance": (1 - (y * labels).sum(1), -labels),
        "mean_squared_error": ((y - labels) ** 2, 2 * (y - labels)),
    }[kind]
    assert_close(terms, expected)
    assert_close(gradient, slope * weights.reshape(40, -1))


def test_mapped_arithmetic_on_small_items_is_one_item(backend, rng):
    x, scale, dy = normal(rng, (40, 3, 5)), normal(rng, (3, 1)), normal(rng, (40, 3, 5))

    def both(x, scale, backend):
        mapped = jax.vmap(partial(jaxmps.multiply, backend=backend), (0, None))
        y, pullback = jax.vjp(mapped, x, scale)
        return y, *pullback(dy)

    planned = plans_of(NVIDIA_GPU, partial(both, backend=None), x, scale)
    assert {items for _, items in planned} == {1}
    y, dx, dscale = run(partial(both, backend=backend), x, scale, backend=backend, calls=2)
    assert_close(y, wide(x) * scale[None])
    assert_close(dx, wide(dy) * scale[None])
    assert_close(dscale, (wide(dy) * x).sum((0, 2))[:, None], scale=10)


@pytest.mark.parametrize(("length", "regime"), [(4960, "streams"), (4961, "-streams")])
def test_a_cpu_streams_only_items_of_whole_words(length, regime):
    mapped = jax.vmap(partial(jaxmps.loss, kind="huber"))
    x = jax.ShapeDtypeStruct((1000, length), "bfloat16")
    assert_regime(launches_of(CPU, mapped, x, x), f"elementwise {regime}")


@pytest.mark.parametrize("other", [(1, 1), (None, 1)])
def test_a_short_broadcast_over_a_symbolic_batch(rng, other):
    (batch,) = jax.export.symbolic_shape("batch")
    a, b = normal(rng, (5, 3)), normal(rng, [size or 5 for size in other])
    gradient = jax.grad(lambda a, b: jaxmps.multiply(a, b, backend="reference").sum(), 1)
    shapes = (batch, 3), [size or batch for size in other]
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    found = jax.export.export(jax.jit(gradient))(*types).call(a, b)
    assert_close(found, wide(a).reshape(len(b), -1).sum(1, keepdims=True))


def test_second_derivatives_of_a_mapped_short_broadcast(backend, rng):
    a, b = normal(rng, (4, 5, 3)), normal(rng, (5, 4, 1))

    def energy(a, b):
        return (jaxmps.multiply(a, b, backend=backend) ** 2).sum()

    def curvature(a, b):
        return jax.grad(lambda b: jax.grad(energy, 1)(a, b).sum())(b)

    found = run(jax.vmap(curvature, (0, 1)), a, b, backend=backend, calls=0)
    assert_close(found, 2 * (wide(a) ** 2).sum(-1, keepdims=True))


def test_float64_exponentials_over_their_whole_range(backend, x64):
    gaps = np.r_[0, np.geomspace(1e-12, 700, 600), 800, np.inf]
    logits = np.stack([np.zeros_like(gaps), -gaps], 1)

    def total(x):
        return jaxmps.cross_entropy(x, np.zeros(len(x), int), reduction="sum", backend=backend)

    found = run(jax.grad(total), logits, backend=backend)[:, 1]
    np.testing.assert_allclose(found, np.exp(-gaps) / (1 + np.exp(-gaps)), rtol=1e-14)


def test_float64_logarithms_over_their_whole_range(backend, x64, rng):
    near_one = 1 + np.outer([-1, 1], np.geomspace(1e-16, 0.5, 200)).ravel()
    y = np.r_[np.geomspace(3e-308, 1e308, 999), near_one, rng.uniform(0.5, 2, 999), 0, -1, np.inf]
    loss = partial(jaxmps.loss, kind="categorical_cross_entropy", reduction="none", backend=backend)
    found = run(loss, y, np.ones_like(y), backend=backend)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, -np.log(y), rtol=5e-16)
