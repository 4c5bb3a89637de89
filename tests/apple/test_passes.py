"""On the released jax-mps, jaxmps passes over memory no more often than flax and optax do."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from _accelerate.spellings import OTHERS, WEIGHTED_SUMS, WITH_ARGMAX
from flax import nnx
from processes import run_python

import jaxmps
from benchmarks.blocks import Activated
from benchmarks.passes import count, count_workload, counts_of, on_plugin, workloads
from benchmarks.plugin_rewrites import PatchedLayerNorm
from benchmarks.workloads import Workload, forward_and_backward

STOCK = "flax or optax"
DTYPES = ["float32", "bfloat16"]


def test_the_count_of_passes():
    x, row = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(64, 8), (8,)])
    assert count(lambda x, row: jnp.exp(x * row[None]) + 1, x, row) == (2, 1)
    assert count(lambda x: (x - x.sum(0)[None]).max(0), x) == (4, 3)
    assert count(lambda x, row: x.sum(1)[:, None] * row[None], x, row) == (2, 2)


@pytest.mark.parametrize(
    ("operation", "dtype", "has_gradient", "passes"),
    [
        ("layer norm", "float32", True, 24),
        ("RMS norm", "float32", True, 17),
        ("sum, then RMS norm", "float32", True, 21),
        ("sum, then RMS norm", "bfloat16", True, 27),
        ("sum, then RMS norm", "bfloat16", False, 9),
        ("instance norm", "float32", False, 6),
    ],
)
def test_flax_counts_as_in_the_real_plugin(operation, dtype, has_gradient, passes):
    """The expected counts are from the graphs of jax-mps 0.10.11's own C++, built for Linux."""
    workload = Workload(operation, (4, 16, 768), dtype)
    assert count_workload(workload, workload.with_xla, has_gradient).passes == passes


def test_the_patched_layer_norm_counts_as_the_wheels_own():
    program = """
        from apple import real_patches
        real_patches.apply()
        import jaxmps
        from apple.test_passes import count_layer, nnx

        for wrap in (lambda function: function), jaxmps.accelerate:
            print(*count_layer(nnx.LayerNorm, "float32", wrap))
    """
    workload = PatchedLayerNorm("layer norm", (4096, 768))
    expected = [count_workload(workload, workload.with_xla, g).passes for g in (True, False)]
    assert [*map(int, run_python(program, JAX_PLATFORMS="cpu").split())] == expected * 2


def count_layer(layer, dtype, wrap):
    """Returns an nnx layer's passes, with a gradient and without."""
    structure, state = nnx.split(layer(768, rngs=nnx.Rngs(0)))
    function = wrap(lambda x, state: nnx.merge(structure, state)(x))
    arrays = jax.ShapeDtypeStruct((4096, 768), dtype), state
    with on_plugin():
        cotangent = jax.eval_shape(function, *arrays)
        both = count(forward_and_backward(function), arrays, (), cotangent)
        return both.passes, count(function, *arrays).passes


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layer_that_widens_its_input_once(dtype):
    """Unlike linen's, this RMS norm is fused by the plugin in bfloat16 too."""
    stock, ours = (count_layer(nnx.RMSNorm, dtype, f) for f in (lambda f: f, jaxmps.accelerate))
    assert ours[0] < stock[0] and ours[1] == stock[1] <= 4


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.label)
def test_no_workload_loses(workload):
    both, forward = (
        {way: found.passes for way, found in counts_of(workload, has_gradient).items()}
        for has_gradient in (True, False)
    )
    for passes in both, forward:
        assert passes["kernels"] <= passes["accelerate"] <= passes[STOCK]
    if not isinstance(workload, PatchedLayerNorm | Activated):
        assert both["function"] == both["accelerate"] < both[STOCK]
    if workload.activation == "relu":
        assert both["function"] <= 23


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("operation", ["instance norm", "group norm"])
def test_the_plugins_norm_saves_passes_for_channels_first_images(operation, dtype):
    workload = Workload(operation, (2, 64, 8, 8), dtype, channel_axis=1)
    plain = dataclasses.replace(workload, backend="reference")
    fused, unfused = (count_workload(w, w.with_jaxmps, False) for w in (workload, plain))
    assert fused.passes < unfused.passes and 2 * fused.launches < unfused.launches


def rms(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def in_float32(norm):
    return lambda x: norm(x.astype("float32")).astype(x.dtype)


batch_norm = in_float32(functools.partial(jax.nn.standardize, axis=(0, 1, 2)))
instance_norm = in_float32(functools.partial(jax.nn.standardize, axis=(1, 2)))
# Each takes x, another array like it, and one vector for each example.
BLOCKS = {
    "skip connection": lambda x, skip, _: jax.nn.relu(batch_norm(x) + skip),
    "tanh GELU": lambda x, *_: jax.nn.gelu(batch_norm(x)),
    "exact GELU": lambda x, *_: jax.nn.gelu(batch_norm(x), approximate=False),
    "shifted": lambda x, _, shift: jax.nn.silu(instance_norm(x + shift)),
    "norm after a sum": lambda x, branch, _: in_float32(jax.nn.standardize)(x + branch),
    "modulated layer norm": lambda x, _, e: in_float32(jax.nn.standardize)(x) * (1 + e) + e,
    "modulated RMS norm": lambda x, _, e: in_float32(rms)(x) * (1 + e) + e,
    "RMS norm in x's type": lambda x, *_: rms(x),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BLOCKS)
def test_no_norm_loses_with_its_neighbours(name, dtype):
    x, each = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(8, 64, 64, 64), (8, 1, 1, 64)])
    steps = map(forward_and_backward, (BLOCKS[name], jaxmps.accelerate(BLOCKS[name])))
    with on_plugin():
        stock, ours = (count(step, (x, x, each), (), x) for step in steps)
    assert ours.passes <= stock.passes


SPELLINGS = WEIGHTED_SUMS | WITH_ARGMAX | OTHERS
# One of each kind that reaches another part of our plain JAX.
KINDS = ["optax", "smoothing", "by hand", "a z-loss", "a temperature", "a temperature and a cap"]
KINDS += ["the mean logit too", "an accuracy", "a focal loss"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", KINDS)
def test_no_kind_of_cross_entropy_loses(name, dtype):
    def loss(logits, labels):
        first, *others = jax.tree.leaves(SPELLINGS[name](logits.astype("float32"), labels))
        return first, others

    arrays = jax.ShapeDtypeStruct((8, 64, 4096), dtype), jax.ShapeDtypeStruct((8, 64), "int32")
    with on_plugin():
        for transform in (lambda f: f), lambda f: jax.value_and_grad(f, has_aux=True):
            stock, ours = (count(transform(f), *arrays) for f in (loss, jaxmps.accelerate(loss)))
            assert ours.passes <= stock.passes
