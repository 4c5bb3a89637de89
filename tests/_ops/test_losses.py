import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import PER_ELEMENT, PER_POSITION, REDUCTIONS, SOFTMAX, check_loss
from harness import DTYPES, assert_close, run, wide
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, each_device, launches_of

import jaxmps
from jaxmps._plan.device import CPU, NVIDIA_GPU

OPTIONS = {
    SOFTMAX: dict(label_smoothing=0.1),
    "sigmoid_cross_entropy": dict(label_smoothing=0.1),
    "huber": dict(delta=0.7),
    "log": dict(epsilon=0.01),
}

# The shape, its class axis, and the regime that it stands for: on a GPU, and on a CPU.
CLASS_SHAPES = {
    "one class": ((5, 1), -1, "staged", "loss_positions"),
    "one position": ((7,), -1, "loss_rows", "loss_rows"),
    "short rows": ((301, 21), -1, "staged slices", "end_to_end slices"),
    "short rows that start in one bank": ((70, 32), -1, "padded", "end_to_end"),
    "the same, short enough for dense labels": ((70, 16), -1, "padded", "end_to_end"),
    "medium rows": ((19, 100), -1, "staged", "end_to_end"),
    "rows for a small team": ((19, 132), -1, "loss_rows several_teams", "end_to_end"),
    "too few classes to lie end to end": ((301, 4), -1, "staged", "loss_positions -end_to_end"),
    "the longest dense rows that lie end to end": ((5, 512), -1, "loss_rows", "end_to_end"),
    "the shortest dense rows that do not": ((5, 513), -1, "loss_rows", "end_to_end"),
    "the longest rows that lie end to end": ((5, 1024), -1, "loss_rows", "end_to_end"),
    "the shortest rows that do not": ((5, 1025), -1, "loss_rows", "loss_rows"),
    "long odd rows": ((3, 2571), -1, "loss_rows ragged", "loss_rows"),
    "long aligned rows": ((2, 9000), -1, "loss_rows aligned -several_teams", "loss_rows"),
    "classes second": ((3, 3, 9, 11), 1, "loss_positions -staged", "loss_positions -end_to_end"),
    "classes first": ((5, 4, 8), 0, "loss_positions -staged", "loss_positions -end_to_end"),
}


def softmax_launches(device, shape, axis, dtype="float32", dense=False):
    def loss(x):
        labels = x if dense else x.argmax(axis)
        return jaxmps.loss(x, labels, kind=SOFTMAX, channel_axis=axis)

    return launches_of(device, loss, jax.ShapeDtypeStruct(shape, dtype))


@each_device
@pytest.mark.parametrize("name", CLASS_SHAPES)
def test_each_shape_is_in_its_regime(device, name):
    shape, axis, on_gpu, on_cpu = CLASS_SHAPES[name]
    assert_regime(softmax_launches(device, shape, axis)[:1], on_cpu if device.is_cpu else on_gpu)


@pytest.mark.parametrize(
    ("device", "name", "regime"),
    [
        (NVIDIA_GPU, "the same, short enough for dense labels", "padded"),
        (CPU, "the longest dense rows that lie end to end", "end_to_end"),
        (CPU, "the shortest dense rows that do not", "loss_rows"),
    ],
)
def test_each_shape_for_dense_labels_is_in_its_regime(device, name, regime):
    shape, axis, *_ = CLASS_SHAPES[name]
    assert_regime(softmax_launches(device, shape, axis, dense=True)[:1], regime)


@pytest.mark.parametrize("name", CLASS_SHAPES)
@pytest.mark.parametrize("labels", ["indices", "dense", "cosine"])
@pytest.mark.slow
def test_shapes_with_a_channel_axis(kernel_backend, name, labels):
    shape, axis, *_ = CLASS_SHAPES[name]
    kind = "cosine_distance" if labels == "cosine" else SOFTMAX
    check_loss(kernel_backend, kind, shape, indices=labels == "indices", channel_axis=axis)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 2, 1 << 17), "bfloat16"), ((1, 2, (1 << 18) + 1), "float32")]
)
def test_enough_positions_for_full_packs(kernel_backend, shape, dtype):
    assert_regime(softmax_launches(NVIDIA_GPU, shape, 1, dtype), "loss_positions full_packs")
    check_loss(
        kernel_backend, SOFTMAX, shape, dtype, indices=True, channel_axis=1, reduction="none"
    )


@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize("shape", [(130, 3, 31, 31), (70000, 7)])
def test_enough_positions_for_several_steps_on_a_cpu(native_backend, shape, indices):
    launch = softmax_launches(CPU, shape, 1, dense=not indices)[0]
    assert launch.params["walk"]["slice_steps"] > 1
    check_loss(native_backend, SOFTMAX, shape, indices=indices, channel_axis=1)


def test_a_row_of_twenty_million_keeps_five_digits(native_backend):
    def losses(y):
        y = jnp.tile(y, 1 << 22)
        options = dict(backend=native_backend)
        return [jaxmps.loss(y, y, kind=kind, **options) for kind in PER_POSITION]

    y = np.float32([0.1, 0.7, 1.3, 0.3, 0.9])
    softmax, cosine = run(losses, y, backend=native_backend)
    y, repeats = wide(y), 1 << 22
    assert_close(softmax, repeats * y @ (np.log(repeats * np.exp(y).sum()) - y))
    assert_close(cosine, 1 - repeats * y @ y)


@pytest.mark.parametrize("kind", PER_POSITION + PER_ELEMENT)
@pytest.mark.parametrize(("dtype", "reduction"), list(zip(DTYPES, REDUCTIONS[::-1], strict=True)))
def test_kinds(backend, kind, dtype, reduction):
    weights = (6, 1) if kind in PER_POSITION else (6, 1, 8)
    options = dict(OPTIONS.get(kind, {}), reduction=reduction, weights_shape=weights)
    check_loss(backend, kind, (6, 5, 8), dtype, **options)


@pytest.mark.parametrize("classes", [5, 1032])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_types_with_class_indices(backend, classes, dtype):
    check_loss(backend, SOFTMAX, (9, classes), dtype, indices=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "weights", "smoothing"),
    [
        ((4, 6, 5), None, 0),
        ((4, 6, 1043), (4, 1), 0),
        ((4, 6, 5), (1, 1, 5), 0.2),
        ((4, 6, 531), (4, 1, 531), 0.2),
    ],
)
@pytest.mark.slow
def test_ignored_terms_with_weights(backend, reduction, shape, weights, smoothing):
    options = dict(reduction=reduction, weights_shape=weights, label_smoothing=smoothing)
    check_loss(backend, SOFTMAX, shape, indices=True, ignore_index=-100, **options)


@pytest.mark.parametrize("classes", [3, 9, 521])
@pytest.mark.parametrize("kind", [SOFTMAX, "cosine_distance", "huber"])
@pytest.mark.parametrize("wanted", ["predictions", "labels", "weights"])
def test_one_gradient(kernel_backend, kind, wanted, classes):
    weights = (7, classes) if kind == "huber" else (7,)
    check_loss(kernel_backend, kind, (7, classes), weights_shape=weights, wanted=[wanted])


@pytest.mark.parametrize("shape", [(), (1,), (70001,)])
def test_elementwise_sizes(kernel_backend, shape):
    check_loss(kernel_backend, "mean_squared_error", shape, weights_shape=())


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("kind", [SOFTMAX, "hinge"])
def test_empty(backend, kind, reduction):
    check_loss(
        backend, kind, (0, 3), indices=kind == SOFTMAX, reduction=reduction, weights_shape=()
    )


def test_a_mean_over_ignored_terms_is_zero(backend):
    value = jaxmps.loss(
        np.ones((2, 3), np.float32), [9, 9], kind=SOFTMAX, ignore_index=9, backend=backend
    )
    assert value == 0


def test_scalar_and_integer_labels_and_boolean_weights(backend):
    options = dict(kind="mean_squared_error", reduction="sum_by_nonzero_weights", backend=backend)
    value = jaxmps.loss([1, 4, 9], 2, weights=[True, True, False], **options)
    assert value.dtype == np.float32
    assert_close(value, 2.5)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_class_indices_of_any_integer_type(backend, dtype):
    labels = np.array([1, 255], dtype)
    value = jaxmps.loss(np.zeros((2, 4)), labels, kind=SOFTMAX, ignore_index=255, backend=backend)
    assert_close(value, np.log(4))


@st.composite
def loss_cases(draw):
    kind = draw(st.sampled_from([SOFTMAX] * 5 + PER_POSITION + PER_ELEMENT))
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13, 131]), min_size=1, max_size=5)))
    shape = shape if np.prod(shape) < 5000 else shape[:2]
    case = dict(kind=kind, shape=shape, seed=draw(st.integers(0, 1000)))
    case.update(dtype=draw(st.sampled_from(DTYPES)), reduction=draw(st.sampled_from(REDUCTIONS)))
    if draw(st.booleans()):
        case.update(OPTIONS.get(kind, {}))
    weighted = shape
    if kind in PER_POSITION:
        axis = case["channel_axis"] = draw(st.integers(0, len(shape) - 1))
        if kind != SOFTMAX or draw(st.booleans()):
            weighted = shape[:axis] + shape[axis + 1 :]
    if kind == SOFTMAX and draw(st.booleans()):
        case.update(indices=True, **draw(st.sampled_from([{}, {"ignore_index": 1}])))
    if draw(st.booleans()):
        case["weights_shape"] = tuple(size if draw(st.booleans()) else 1 for size in weighted)
    return case


@given(case=loss_cases())
@pytest.mark.slow
def test_any_shape_and_options(backend, case):
    check_loss(backend, **case)
