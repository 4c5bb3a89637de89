"""Shapes that take another way than their neighbours, so that speed has no cliff."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import PER_ELEMENT, SOFTMAX, check_cross_entropy, check_loss, check_norm, loss_inputs
from harness import assert_close, kernels_in, normal, on, run, wide
from plans import assert_regime, each_device, launches_of, plans_of, with_gradient

import jaxmps
from jaxmps._backends import cuda
from jaxmps._plan.device import APPLE_GPU, CPU, NVIDIA_GPU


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
def test_the_classes_of_tiny_images_are_moved_last(kernel_backend, options):
    function = with_gradient(lambda x: jaxmps.cross_entropy(x, x.argmax(1), channel_axis=1))
    for device, regime in (CPU, "end_to_end"), (NVIDIA_GPU, "staged"):
        launches = launches_of(device, function, jax.ShapeDtypeStruct(TINY_IMAGES, "float32"))
        assert_regime(launches, f"loss_positions {regime}")
        assert_regime(launches, f"loss_positions_backward {regime}")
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
def test_many_small_images_are_rows(backend, shape, axis, groups):
    norm = partial(jaxmps.group_norm, num_groups=groups, channel_axis=axis)
    assert_regime(launches_of(NVIDIA_GPU, norm, jax.ShapeDtypeStruct(shape, "float32")), "row_norm")
    check_norm(backend, "group", shape, channel_axis=axis, groups=groups, activation="silu")


@pytest.mark.parametrize(
    ("shape", "dtype", "groups", "neighbour"),
    [
        ((64, 3, 3, 30), "float32", 30, (64, 3, 3, 60)),
        ((65, 7, 7, 30), "bfloat16", 6, (65, 8, 8, 30)),
        ((64, 4, 4, 33), "float16", 33, (64, 6, 6, 33)),
        ((64, 2, 2, 32), "float32", 32, (64, 2, 2, 64)),
    ],
    ids=["unaligned", "unaligned groups", "folded", "few bytes"],
)
def test_a_gpu_transposes_more_small_images_than_a_cpu(backend, shape, dtype, groups, neighbour):
    def is_rows(device, shape):
        norm = partial(jaxmps.group_norm, num_groups=groups)
        return launches_of(device, norm, jax.ShapeDtypeStruct(shape, dtype))[0].kernel == "row_norm"

    assert is_rows(NVIDIA_GPU, shape)
    assert not is_rows(NVIDIA_GPU, neighbour) and not is_rows(CPU, shape)
    check_norm(backend, "group", shape, dtype, groups=groups, activation="silu")


def test_unaligned_planes_are_cut_into_shorter_slices():
    def steps(side):
        norm = with_gradient(partial(jaxmps.batch_norm, channel_axis=1))
        x = jax.ShapeDtypeStruct((2, 192, side, side), "bfloat16")
        walks = (launch.params.get("walk") for launch in launches_of(APPLE_GPU, norm, x))
        return [walk["slice_steps"] for walk in walks if walk]

    assert all(odd < even for odd, even in zip(steps(249), steps(248), strict=True))


def test_a_short_unaligned_plane_is_one_slice():
    def slices(side):
        norm = partial(jaxmps.group_norm, num_groups=8, channel_axis=1)
        x = jax.ShapeDtypeStruct((8, 1024, side, side), "bfloat16")
        return launches_of(NVIDIA_GPU, norm, x)[-1].params["walk"]["slices"]

    assert slices(33) == 1 < slices(129)


@pytest.mark.parametrize(
    ("shape", "dtype", "groups"),
    [
        ((32, 16, 9, 9), "bfloat16", 2),
        ((33, 4, 47, 47), "float32", 1),
        ((32, 4, 6, 11), "float16", 2),
    ],
)
def test_a_gpu_takes_aligned_groups_of_unaligned_planes_as_rows(backend, shape, dtype, groups):
    def is_rows(shape, groups):
        norm = partial(jaxmps.group_norm, num_groups=groups, channel_axis=1)
        launches = launches_of(NVIDIA_GPU, norm, jax.ShapeDtypeStruct(shape, dtype))
        return launches[0].kernel == "row_norm"

    assert is_rows(shape, groups)
    assert not is_rows(shape, shape[1]) and not is_rows((31, *shape[1:]), groups)
    check_norm(backend, "group", shape, dtype, channel_axis=1, groups=groups, activation="silu")


@pytest.mark.parametrize(("shape", "groups"), [((4, 256, 8, 8), 32), ((5, 30, 22, 21), 30)])
def test_short_planes_are_rows_only_on_a_cpu(backend, shape, groups):
    norm = partial(jaxmps.group_norm, num_groups=groups, channel_axis=1)
    for device in CPU, NVIDIA_GPU:
        launches = launches_of(device, norm, jax.ShapeDtypeStruct(shape, "float32"))
        assert (launches[0].kernel == "row_norm") == device.is_cpu
    check_norm(backend, "group", shape, channel_axis=1, groups=groups, activation="silu")


@pytest.mark.parametrize("shape", [(96, 3, 8, 8), (97, 2, 16, 16)])
def test_a_cpu_reads_the_short_planes_of_a_batch_as_columns(backend, shape):
    norm = partial(jaxmps.batch_norm, channel_axis=1)
    launches = launches_of(CPU, norm, jax.ShapeDtypeStruct(shape, "float32"))
    assert_regime(launches, f"{launches[0].kernel} -planar")
    check_norm(backend, "batch", shape, channel_axis=1, activation="silu")


@pytest.mark.parametrize(
    "function",
    [partial(jaxmps.loss, kind="huber"), jaxmps.add, lambda x, _: jaxmps.instance_norm(x[None])[0]],
    ids=["loss", "arithmetic", "norm"],
)
def test_mapped_bfloat16_is_not_copied(function):
    with on("cpu"):
        x = jax.ShapeDtypeStruct((8, 64, 512), "bfloat16")
        lowered = jax.jit(jax.vmap(function)).lower(x, x)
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


# Each with shapes that the kernels take, and shapes on which XLA is clearly faster.
LEFT_TO_XLA = {
    "a narrow broadcast": (
        lambda x, backend: jaxmps.multiply(x, x[:, :1], backend=backend),
        [(1 << 12, 256), (1 << 10, 2)],
        (1 << 20, 2),
    ),
    "tiny items with a sum each": (
        lambda x, backend: jax.vmap(partial(jaxmps.loss, kind="log", backend=backend))(x, x),
        [(1 << 10, 1 << 11), (1 << 10, 3)],
        (1 << 20, 3),
    ),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_the_reference_takes_over_only_if_no_backend_is_named(native_backend, monkeypatch, name):
    function, usual, awkward = LEFT_TO_XLA[name]

    def runs_kernels(shape, backend=None):
        both = jax.jit(with_gradient(partial(function, backend=backend)))
        return bool(kernels_in(both.lower(jax.ShapeDtypeStruct(shape, "float32")).as_text()))

    assert all(map(runs_kernels, usual))
    assert not runs_kernels(awkward)
    assert runs_kernels(awkward, native_backend)
    monkeypatch.setenv("JAXMPS_BACKEND", native_backend)
    assert runs_kernels(awkward)


def squared_error(x):
    return jaxmps.loss(x, x, kind="mean_squared_error")


# Each with a shape that a GPU's kernels take, and a neighbour that only a CPU's do.
LEFT_TO_XLA_ON_A_GPU = {
    "runs without wide loads": (lambda x: jaxmps.multiply(x, x[:, :1]), (4096, 260), (4096, 258)),
    "a long unaligned row": (lambda x: jaxmps.divide(x, x[:1]), (2048, 1004), (2048, 1001)),
    "a shorter one": (lambda x: jaxmps.multiply(x, x[:1]), (1 << 15, 65), (1 << 15, 97)),
    "an even size": (lambda x: jaxmps.multiply(x, x[:1]), (2049, 1001), (2050, 1001)),
    "a modest loss": (squared_error, (32770, 513), (32702, 513)),
    "piecewise pairs": (lambda x: jaxmps.loss(x, x, kind="hinge"), (32769, 513), (32770, 513)),
    "its items": (jax.vmap(squared_error), (4, 1 << 24), (8, 1 << 23)),
    "dot products": (lambda x: jaxmps.loss(x, x, kind="cosine_distance"), (64, 64), (1 << 14, 64)),
    "few pixels": (jaxmps.instance_norm, (1024, 2, 2, 512), (1024, 1, 3, 512)),
    "few bytes": (jaxmps.instance_norm, (1 << 14, 3, 3, 16), (1 << 14, 3, 3, 12)),
    "few unaligned bytes": (jaxmps.instance_norm, (4096, 3, 3, 32), (4096, 3, 3, 30)),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA_ON_A_GPU)
def test_some_shapes_are_left_to_xla_only_on_a_gpu(monkeypatch, name):
    function, usual, awkward = LEFT_TO_XLA_ON_A_GPU[name]
    monkeypatch.setattr(cuda, "nvrtc_problem", lambda: None)

    def runs_kernels(shape, platform):
        # Traced for a GPU, the tiny images would become rows before any platform could refuse them.
        with jax.default_device("cpu"):
            traced = jax.jit(with_gradient(function)).trace(jax.ShapeDtypeStruct(shape, "float32"))
        return bool(kernels_in(traced.lower(lowering_platforms=(platform,)).as_text()))

    assert runs_kernels(usual, "cuda") and runs_kernels(awkward, "cpu")
    assert not runs_kernels(awkward, "cuda")


@pytest.mark.parametrize(
    ("kind", "usual", "awkward"),
    [
        ("mean_squared_error", "float32", "bfloat16"),
        ("mean_absolute_error", "float32", "float16"),
        ("hinge", "float32", "float16"),
        ("cosine_distance", "bfloat16", "float32"),
    ],
)
def test_some_types_are_left_to_xla_on_a_cpu(kind, usual, awkward):
    def runs_kernels(dtype, rows=4096):
        x = jax.ShapeDtypeStruct((rows, 256), dtype)
        traced = jax.jit(with_gradient(partial(jaxmps.loss, kind=kind))).trace(x, x)
        return bool(kernels_in(traced.lower(lowering_platforms=("cpu",)).as_text()))

    assert runs_kernels(usual) and runs_kernels(awkward, rows=4095)
    assert not runs_kernels(awkward)


@pytest.mark.parametrize(
    ("function", "dtype", "has_kernels"),
    [
        (jaxmps.subtract, "float32", False),
        (partial(jaxmps.add, minimum=0), "float32", True),
        (jaxmps.multiply, "float32", True),
        (jaxmps.multiply, "bfloat16", False),
    ],
)
def test_trivial_broadcasts_are_left_to_xla_on_a_cpu(function, dtype, has_kernels, monkeypatch):
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", str(sys.maxsize))  # a Mac could choose its GPU

    def runs_kernels(other):
        operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(4096, 256), other])
        traced = jax.jit(function).trace(*operands)
        return bool(kernels_in(traced.lower(lowering_platforms=("cpu",)).as_text()))

    assert runs_kernels((4096, 256))
    assert runs_kernels((256,)) == has_kernels


@pytest.mark.parametrize(
    ("platform", "width", "has_sum"), [("cpu", 16, False), ("cpu", 17, True), ("tpu", 16, True)]
)
def test_only_a_cpu_sums_a_short_broadcast_by_slices(platform, width, has_sum):
    def gradient(a, b):
        return jax.vjp(partial(jaxmps.multiply, a, backend="reference"), b)[1](a)

    operands = (jax.ShapeDtypeStruct((4096, n), "float32") for n in (width, 1))
    text = jax.jit(gradient).trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.reduce" in text) == has_sum
    assert ("stablehlo.slice" in text) != has_sum


def test_a_broadcast_subtrahend_has_its_gradient_negated_after_the_sum(rng):
    a, b, dy = normal(rng, (70, 5)), normal(rng, 5), normal(rng, (70, 5))

    def gradient(a, b, dy):
        return jax.vjp(partial(jaxmps.subtract, a, backend="reference"), b)[1](dy)[0]

    after_sum = jax.jit(gradient).lower(a, b, dy).as_text().rpartition("stablehlo.reduce")[2]
    assert "stablehlo.negate" in after_sum
    assert_close(gradient(a, b, dy), -wide(dy).sum(0), scale=10)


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
