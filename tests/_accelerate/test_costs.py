"""Which sites pay on which device. Only shapes are traced."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from accelerated import outcomes
from jax import lax

import jaxmps
from benchmarks.mobile_models import ConvNeXtT, EfficientNetB0
from benchmarks.models import ResNet50, UNet
from benchmarks.resizing_models import PoolingUNet, StyleTransfer
from benchmarks.transformers import Transformer

SMALL = "not replaced: it is too small to gain"
FUSED_BEFORE = "not replaced: XLA fuses it with the step before"
FUSED_AFTER = "not replaced: XLA fuses it with the step after"
FEW_CLASSES = "cross_entropy, without the matmul: there are too few classes to gain"


def outcomes_on(device, function, *args, **kwargs):
    with jaxmps.assume_device(device):
        return outcomes(function, *args, **kwargs)


def over(*axes):
    return lambda x: jax.nn.standardize(x, axes)


def loss(logits):
    labels = jnp.zeros(logits.shape[:-1], int)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def head(classes):
    return lambda x: loss(x @ jnp.ones((x.shape[-1], classes)))


def after_a_convolution(x):
    return over(0, 2, 3)(lax.conv(x, jnp.ones((64, 64, 3, 3)), (1, 1), "SAME"))


def pooled(pool):
    return lambda x: pool(x, (2, 2), (2, 2))


def padded(*axes):
    return lambda x: jnp.pad(x, [(int(axis in axes),) * 2 for axis in range(4)], "reflect")


IMAGES = (8, 64, 64, 64)
# One case for each reason: a function and its input's shape, then the outcome on a GPU and a CPU.
CASES = {
    "rows": (over(1), (8192, 768), "layer_norm", "layer_norm"),
    "few rows": (over(1), (4, 256), SMALL, SMALL),
    "short rows": (
        over(1),
        (2**20, 3),
        *["not replaced: XLA is as fast on rows of this length"] * 2,
    ),
    "channels first": (after_a_convolution, (64, 64, 56, 56), "batch_norm", "batch_norm"),
    "small images": (
        over(1, 2),
        (8192, 3, 3, 64),
        "not replaced: XLA is as fast on images this small",
        "instance_norm",
    ),
    "a step before": (
        lambda x: over(1)(jnp.tanh(x)),
        (8192, 768),
        FUSED_BEFORE,
        "layer_norm",
    ),
    "a step after": (
        lambda x: jnp.tanh(over(0)(x)),
        (8192, 768),
        "not replaced: XLA fuses it with the step after",
        "batch_norm",
    ),
    "a max pool": (pooled(nn.max_pool), IMAGES, "max_pool", "max_pool"),
    "a global maximum": (
        lambda x: nn.max_pool(x, (64, 64)),
        IMAGES,
        "not replaced: XLA is faster for the maximum of a whole image",
        "max_pool",
    ),
    "a small pool": (pooled(nn.max_pool), (2, 8, 8, 8), SMALL, SMALL),
    "a step before a pool": (
        lambda x: pooled(nn.avg_pool)(nn.relu(x)),
        IMAGES,
        FUSED_BEFORE,
        "avg_pool",
    ),
    "a repeat": (
        lambda x: x.repeat(2, 1).repeat(2, 2),
        IMAGES,
        "not replaced: XLA is as fast",
        "upsample",
    ),
    "a gather": (
        lambda x: jax.image.resize(x, (8, 128, 128, 3), "nearest"),
        (8, 64, 64, 3),
        *["upsample"] * 2,
    ),
    "few channels": (
        padded(1, 2),
        (8, 64, 64, 3),
        "pad",
        "not replaced: XLA is as fast on so few channels",
    ),
    "planes": (padded(2, 3), IMAGES, *["not replaced: its input would have to be transposed"] * 2),
    "planes for a convolution": (
        lambda x: lax.conv(padded(2, 3)(x), jnp.ones((64, 64, 3, 3)), (1, 1), "VALID"),
        IMAGES,
        *["pad"] * 2,
    ),
    "logits": (loss, (2**16, 1000), "cross_entropy", "cross_entropy"),
    "a head": (head(32000), (4096, 64), *["linear_cross_entropy"] * 2),
    "a classifier": (head(1000), (8192, 64), FEW_CLASSES, FEW_CLASSES),
    "a wide head": (head(4096), (8192, 2048), FEW_CLASSES, FEW_CLASSES),
}


@pytest.mark.parametrize("name", CASES)
def test_the_choice_follows_the_device(name):
    function, shape, *expected = CASES[name]
    x = jax.ShapeDtypeStruct(shape, "float32")
    found = [outcomes_on(device, function, x) for device in ("cuda", "cpu")]
    assert found == [{outcome: 1} for outcome in expected]


@pytest.mark.parametrize(
    ("network", "shape", "expected"),
    [
        (
            ResNet50,
            (128, 224, 224, 3),
            {
                "batch_norm + relu": 33,
                "batch_norm + residual + relu": 16,
                "batch_norm": 4,
                "max_pool": 1,
            },
        ),
        (
            EfficientNetB0,
            (128, 224, 224, 3),
            {
                "depthwise_conv": 16,
                "batch_norm + silu": 33,
                "batch_norm": 7,
                "batch_norm + residual": 9,
                "recomputes the norm's result, in place of keeping it": 16,
                SMALL: 16,
            },
        ),
        (
            ConvNeXtT,
            (128, 224, 224, 3),
            {
                "depthwise_conv + bias": 18,
                "layer_norm": 19,
                "add_layer_norm + branch_bias + branch_scale": 3,
                "activate + bias": 18,
                SMALL: 1,
            },
        ),
        (
            UNet,
            (16, 256, 256, 3),
            {"group_norm + silu": 14, "avg_pool": 3, "not replaced: XLA is as fast": 3},
        ),
        (PoolingUNet, (32, 256, 256, 3), {"batch_norm + relu": 14, "max_pool": 3, "upsample": 3}),
        (
            StyleTransfer,
            (32, 256, 256, 3),
            {
                "instance_norm + relu": 10,
                "instance_norm + residual": 5,
                "pad": 14,
                "upsample + padding": 2,
            },
        ),
    ],
)
def test_the_benchmarks_networks_on_a_gpu(network, shape, expected):
    model, x = network(False, "bfloat16"), jax.ShapeDtypeStruct(shape, "bfloat16")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    assert outcomes_on("cuda", model.apply, variables, x, mutable="batch_stats") == expected


@pytest.mark.parametrize(
    ("family", "norms"),
    [
        # GPT-2's first norm follows the sum of two embeddings, one of which is broadcast.
        ("gpt2", {"layer_norm": 1, "add_layer_norm + branch_bias": 4, "activate + bias": 2}),
        ("llama", {"rms_norm": 1, "add_rms_norm": 4, "not replaced: XLA is as fast": 2}),
        ("qwen3", {"rms_norm": 5, "add_rms_norm": 4, "not replaced: XLA is as fast": 2}),
        (
            "bert",
            {
                "layer_norm": 1,
                "add_layer_norm + branch_bias + branch_scale + branch_mask": 4,
                "activate + bias": 2,
                FUSED_BEFORE: 1,
                FUSED_AFTER: 1,
            },
        ),
    ],
)
def test_the_benchmarks_language_models_on_a_gpu(family, norms):
    model, key = Transformer(family, 2, 768, 50257, (16, 1024), "float32"), jax.random.key(0)
    batch = [jax.ShapeDtypeStruct(model.tokens, dtype) for dtype in ("int32", "int32", "bool")]
    variables = jax.eval_shape(model.init, key, *batch)
    found = outcomes_on("cuda", model.apply, variables, *batch, rngs={"dropout": key})
    assert found == {**norms, "linear_cross_entropy + argmax": 1}


@pytest.mark.parametrize("has_dropout", [(True, False), (False, True)], ids=["first", "second"])
def test_the_order_of_a_sum_makes_no_difference(has_dropout):
    def function(*terms):
        dropped = (
            jnp.where(x > 0, 2 * x, 0) if has else x
            for x, has in zip(terms, has_dropout, strict=True)
        )
        return over(1)(jnp.add(*dropped))

    x = jax.ShapeDtypeStruct((8192, 768), "float32")
    assert outcomes_on("cuda", function, x, x) == {"add_layer_norm + branch_scale + branch_mask": 1}


def test_a_fourth_matmul_must_save_memory():
    def terms(x):
        logits, labels = x @ jnp.ones((512, 32000)), jnp.zeros(len(x), int)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    few, many = (
        outcomes_on("cuda", terms, jax.ShapeDtypeStruct((n, 512), "float32")) for n in (768, 1024)
    )
    assert few == {
        "cross_entropy, without the matmul: it would take a fourth matmul, to save little memory": 1
    }
    assert [outcome.partition(",")[0] for outcome in many] == ["linear_cross_entropy"]


def test_an_assumed_device_reaches_through_jits_cache():
    step = jax.jit(jax.grad(lambda x: jaxmps.accelerate(over(1))(jnp.tanh(x)).sum()))
    x = jax.ShapeDtypeStruct((256, 768), "float32")  # large enough for a CPU, but not for a GPU
    for device in ("cpu", "cuda", "cpu"):
        with jaxmps.assume_device(device):
            assert ("jaxmps" in str(step.trace(x).jaxpr)) == (device == "cpu")


def test_each_device_can_be_assumed():
    x = jax.ShapeDtypeStruct((4, 256), "float32")
    found = {device: outcomes_on(device, over(1), x) for device in ("metal", "mps")}
    assert found == {"metal": {SMALL: 1}, "mps": {"layer_norm": 1}}
    with pytest.raises(ValueError, match=r"assume_device: device must be one of .* got 'tpu'"):
        outcomes_on("tpu", over(1), x)
