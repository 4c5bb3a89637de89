"""Loss data, labels and the loss kernels of jaxmps.mps."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_close, kernels_in, normal, run, wide
from hypothesis import given
from hypothesis import strategies as st

from jaxmps import mps

SHAPE = (3, 2, 5, 4)
SIZE = (5, 2, 4)
SOFTMAX = "softmax_cross_entropy"

pytestmark = [pytest.mark.usefixtures("native_backend"), pytest.mark.usefixtures("all_kernels")]


@given(
    size=st.tuples(*[st.integers(1, 3)] * 3),
    layout=st.sampled_from(["HWC", "CHW"]),
    paddings=st.tuples(st.integers(0, 2), st.integers(0, 3)),
    trimmed=st.booleans(),
    as_bytes=st.booleans(),
)
def test_descriptor_skips_padding(size, layout, paddings, trimmed, as_bytes):
    width, height, channels = size
    row = (width * channels if layout == "HWC" else width) + paddings[0]
    plane = height * row + paddings[1]
    flat = np.full(plane * (1 if layout == "HWC" else channels), np.nan, np.float32)
    image = normal(np.random.default_rng(0), (height, width, channels))
    for (y, x, c), value in np.ndenumerate(image):
        last = y * row + (x * channels + c if layout == "HWC" else c * plane + x)
        flat[last] = value
    flat = flat[: last + 1] if trimmed else flat
    data = mps.LossDataDescriptor(
        flat.tobytes() if as_bytes else flat, layout, size, 4 * row, 4 * plane
    )
    np.testing.assert_array_equal(mps.LossLabels(data).labels_image, image)


def test_descriptor_starts_dense_and_takes_its_size_from_an_array(rng):
    image = normal(rng, SHAPE[1:])
    planar = mps.LossDataDescriptor(image.transpose(2, 0, 1), "CHW")
    interleaved = mps.LossDataDescriptor(memoryview(image.astype(np.float64)))
    assert (planar.size, planar.bytes_per_row, planar.bytes_per_image) == (SIZE, 20, 40)
    assert (interleaved.bytes_per_row, interleaved.bytes_per_image) == (80, 160)
    for data in planar, interleaved:
        np.testing.assert_array_equal(jax.jit(mps.LossLabels)(data).labels_image, image)


def test_labels_copy_their_data():
    raw, array = bytearray(np.ones(64, np.float32).tobytes()), np.ones((4, 4, 4), np.float32)
    labels = mps.LossLabels(mps.LossDataDescriptor(raw, size=(4, 4, 4)), weights=array)
    raw[:], array[:] = bytes(256), 0
    assert labels.labels_image.min() == labels.weights_image.min() == 1
    assert labels.loss_image is None


def expected(kind, reduction, y, t, w, across=False, weight=1.0, **options):
    """Loss images, the gradient of the sum, and a function from a cotangent to true gradients."""
    y, t, w = wide((y, t, np.ones(y.shape) if w is None else w))

    def gradients(cotangent):
        return oracle.loss(y, t, weight * w * cotangent, kind=kind, reduction="sum", **options)[1](
            1
        )

    terms = (
        weight * w * oracle.loss(y, t, w, kind=kind, reduction="sum", **options)[1](1)["weights"]
    )
    if reduction == "none":
        return terms, gradients(1)["predictions"], gradients
    axes = (0, 1, 2, 3) if across else (1, 2, 3)
    counted = {"mean": np.ones(y[..., :1].shape if kind == SOFTMAX else y.shape)}.get(reduction, w)
    divisor = 1 if reduction == "sum" else np.maximum((counted != 0).sum(axes, keepdims=True), 1)
    images = terms.sum(axes, keepdims=True) / divisor
    images = np.concatenate([images, np.zeros((len(y) - len(images), 1, 1, 1))])
    return (
        images,
        gradients(1)["predictions"],
        lambda g: gradients(g[: 1 if across else None] / divisor),
    )


def data(rng, weighted):
    y, t = (rng.uniform(0.1, 0.9, SHAPE).astype(np.float32) for _ in range(2))
    w = normal(rng, SHAPE) * (rng.random(SHAPE) < 0.7) * np.float32([1, 0, 1]).reshape(3, 1, 1, 1)
    return y, t, w if weighted else None


CASES = [
    ("mean_absolute_error", "sum_by_nonzero_weights", True, False, {}),
    ("mean_squared_error", "mean", True, False, {}),
    ("mean_squared_error", "sum_by_nonzero_weights", True, True, {}),
    (SOFTMAX, "mean", False, False, dict(label_smoothing=0.2)),
    (SOFTMAX, "mean", True, True, {}),
    (SOFTMAX, "sum_by_nonzero_weights", False, False, {}),
    (SOFTMAX, "none", True, False, dict(label_smoothing=0.2)),
    ("sigmoid_cross_entropy", "none", False, True, dict(label_smoothing=0.2)),
    ("categorical_cross_entropy", "sum", False, True, {}),
    ("hinge", "mean", False, True, {}),
    ("huber", "none", True, False, dict(delta=0.2)),
    ("log", "sum", True, False, dict(epsilon=0.01)),
    ("kl_divergence", "mean", False, False, {}),
]


@pytest.mark.parametrize("kind, reduction, weighted, across, options", CASES)
def test_loss_and_the_split_pair(native_backend, rng, kind, reduction, weighted, across, options):
    y, t, w = data(rng, weighted)
    images, of_sum, gradients = expected(kind, reduction, y, t, w, across, 0.7, **options)
    cotangent = normal(rng, images.shape)
    shared = dict(reduce_across_batch=across, number_of_classes=4 if kind == SOFTMAX else 1)

    def everything(y, labels, cotangent):
        gradient, labels = mps.Loss(kind, reduction, weight=0.7, **shared, **options)(y, labels)
        arrays = y, labels.labels_image, labels.weights_image
        value, state = mps.ForwardLoss(kind, reduction, weight=0.7, **shared, **options)(*arrays)
        # The weight and the options reach these only through the state.
        backward = mps.LossGradient(kind, reduction, **shared)
        by_labels = backward.replace(compute_label_gradients=True)
        pair = [kernel(cotangent, *arrays, state) for kernel in (backward, by_labels)]
        return gradient, labels.loss_image, value, *pair

    labels = mps.LossLabelsBatch(t, w, SIZE if reduction == "none" else (1, 1, 1))
    found = run(everything, y, labels, cotangent, backend=native_backend, calls=3)
    true = gradients(wide(cotangent))
    for actual, wanted in zip(
        found, (of_sum, images, images, true["predictions"], true["labels"]), strict=True
    ):
        assert_close(actual, wanted, scale=0.1)


def test_a_list_of_labels_equals_a_batch(rng):
    y, t, w = data(rng, True)
    w[1] = 1
    loss = mps.Loss("mean_squared_error", "mean")
    each = [mps.LossLabels(t[0], w[0]), mps.LossLabels(t[1]), mps.LossLabels(t[2], w[2])]
    gradient, filled = loss(y, each)
    same_gradient, batch = loss(y, mps.LossLabelsBatch(t, w))
    np.testing.assert_array_equal(gradient, same_gradient)
    assert_close(gradient, 2 * wide(w) * (wide(y) - t))
    assert each[0].loss_image is None and filled[1].weights_image is None and len(batch) == 3
    for one, other in zip(filled, batch, strict=True):
        assert isinstance(other, mps.LossLabels) and one.loss_image.shape == (1, 1, 1)
        assert one.loss_image == other.loss_image


def test_autodiff_of_the_loss_image_has_the_divisor(rng):
    y, t, _ = data(rng, False)
    loss, labels = mps.Loss("mean_squared_error", "mean"), mps.LossLabelsBatch(t)
    gradient = jax.jit(jax.grad(lambda y: loss(y, labels)[1].loss_image.sum()))(y)
    assert_close(gradient, 2 * (wide(y) - t) / 40, scale=0)


def test_cosine_distance_takes_weights_per_element(rng):
    y, t, w = data(rng, True)
    gradient, labels = mps.Loss("cosine_distance", "sum", weight=2)(y, mps.LossLabelsBatch(t, w))
    assert_close(gradient, -2 * wide(w) * t)
    assert_close(labels.loss_image, 2 * (w * (1 / 4 - wide(y) * t)).sum((1, 2, 3), keepdims=True))


def test_smoothing_divides_by_number_of_classes_not_by_channels(rng):
    y, t, _ = data(rng, False)
    loss = mps.Loss(SOFTMAX, "sum", label_smoothing=0.2)
    with pytest.warns(UserWarning, match="Pass number_of_classes=4"):
        gradient, labels = loss(y, mps.LossLabelsBatch(t))
    images, of_sum, _ = expected(SOFTMAX, "sum", y, 0.8 * wide(t) + 0.2, None)
    assert_close(gradient, of_sum)
    assert_close(labels.loss_image, images)


def test_unreduced_softmax_survives_an_impossible_class():
    y = jnp.array([[-jnp.inf, 0.0], [-jnp.inf, 0.0]]).reshape(2, 1, 1, 2)
    t, w = jnp.array([[0.0, 1], [1, 0]]), jnp.array([[1.0, 1], [0, 1]])
    value, _ = mps.ForwardLoss(SOFTMAX, "none")(y, t.reshape(y.shape), w.reshape(y.shape))
    np.testing.assert_array_equal(value, 0)


def test_the_gradient_kernel_does_not_repeat_the_forward_one(rng):
    y, t, _ = data(rng, False)
    gradient = mps.LossGradient("mean_squared_error", "mean")
    text = jax.jit(lambda y, t: gradient(1.0, y, t)).lower(y, t).as_text()
    assert len(kernels_in(text)) == 1


ONES = np.ones(SHAPE, np.float32)
MSE = "mean_squared_error"


def descriptor(length, layout="HWC", *strides):
    return mps.LossDataDescriptor(bytes(length), layout, SIZE, *strides)


def forward_state(kind=MSE, weights=None):
    return mps.ForwardLoss(kind, "mean")(ONES, ONES, weights)[1]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: descriptor(156), "too short.* needs 160 bytes"),
        (lambda: descriptor(160, "HWC", 96), "too short.* needs 176 to 192 bytes"),
        (lambda: descriptor(160).replace(bytes_per_image=80), "bytes_per_image must .* least 160"),
        (lambda: descriptor(320), "too long"),
        (lambda: descriptor(161), "whole float32 values"),
        (lambda: descriptor(160, "HWC", 76), "bytes_per_row must .* at least 80"),
        (lambda: descriptor(200, "CHW", 22), "bytes_per_row must be a multiple of 4"),
        (lambda: descriptor(160, "WHC"), "layout must be one of"),
        (lambda: mps.LossDataDescriptor(bytes(4)), r"size must be \(width, height, channels\)"),
        (lambda: mps.LossDataDescriptor(b"", size=(0, 1, 1)), "must be 1 or more"),
        (lambda: mps.LossDataDescriptor(ONES[0], "CHW", SIZE), r"have shape \(4, 2, 5\)"),
        (lambda: mps.LossDataDescriptor(np.ones(48), "HWC", SIZE, 96), "must be float32"),
        (lambda: mps.LossLabels(ONES), "LossLabelsBatch an array of them"),
        (lambda: mps.LossLabels(ONES[0], ONES[0, :1]), "weights must have the labels' shape"),
        (lambda: mps.LossLabels(ONES[0], None, (2, 5, 4)), r"loss_image_size .* \(5, 2, 4\)"),
        (lambda: mps.Loss(MSE, "none")(ONES, mps.LossLabelsBatch(ONES)), r"size=\(5, 2, 4\)"),
        (lambda: mps.Loss(MSE, "sum")(ONES, mps.LossLabelsBatch(ONES, None, SIZE)), r"=\(1, 1, 1"),
        (lambda: mps.Loss(MSE, "sum")(ONES, [mps.LossLabels(ONES[0])]), "the source's images"),
        (lambda: mps.Loss(MSE, "sum")(ONES[..., :3], mps.LossLabelsBatch(ONES)), "and channels"),
        (lambda: mps.Loss(MSE, "sum")(ONES, ONES), "must be a LossLabelsBatch"),
        (lambda: mps.ForwardLoss(MSE, "sum")(ONES[0, 0], ONES[0, 0]), "Reshape logits"),
        (lambda: mps.Loss("cosine_distance", "mean"), "reduction must be 'sum'"),
        (lambda: mps.Loss(MSE, "sum", delta=2), "delta applies only to 'huber'"),
        (lambda: mps.Loss(MSE, "sum").replace(weights=2), "replace takes .*weight; got"),
        (lambda: mps.LossGradient(MSE, "sum")(1.0, ONES, ONES, state=forward_state()), "reduction"),
        (
            lambda: mps.LossGradient(MSE, "mean")(1.0, ONES, ONES, None, forward_state(MSE, ONES)),
            "with weights; got .* without weights",
        ),
        (lambda: mps.LossGradient(MSE, "sum")(ONES, ONES, ONES), "gradient must broadcast"),
        (lambda: mps.LossGradientState(), "only its kernel"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=f"jaxmps.mps.*{message}"):
        call()
