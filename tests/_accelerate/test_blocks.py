"""The steps around a transformer's norms and matmuls: activations, branches and modulation."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerated import assert_becomes, assert_rounds_like, outcomes, with_gradients
from harness import normal, run
from jax import lax

import jaxmps

B, T, D = 4, 6, 8
KEY = jax.random.key(0)
exact_gelu = functools.partial(jax.nn.gelu, approximate=False)


def norm(x):
    return nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x)


def dropout(y, rate=0.25, **options):
    return nn.Dropout(rate, deterministic=False, **options).apply({}, y, rng=KEY)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def arrays_for(function, rng, dtype="float64"):
    """By the names of its parameters."""
    shapes = dict(x=(B, T, D), y=(B, T, D), both=(B, T, 2 * D), w=(D, D), wide=(2 * D,))
    shapes |= dict.fromkeys(["b", "c", "gamma"], (D,)) | dict(image=(B, T, T, D))
    shapes |= dict.fromkeys(["gate", "scale", "shift"], (B, 1, D))
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return [normal(rng, shapes[name], dtype) for name in names]


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


ACTIVATIONS = {
    "alone": ("activate", lambda x: jax.nn.gelu(x)),
    "dense": ("activate + bias", lambda x, w, b: exact_gelu(x @ w + b)),
    "erf": ("activate + bias", lambda x, b: (lambda z: 0.5 * z * (1 + lax.erf(z / 2**0.5)))(b + x)),
    "Megatron's": (
        "activate",
        lambda x: x * 0.5 * (1 + jnp.tanh((2 / jnp.pi) ** 0.5 * x * (1 + 0.044715 * x * x))),
    ),
    "equinox": (
        "activate + bias",
        lambda x, w, b: jax.vmap(jax.vmap(lambda token: jax.nn.gelu(w @ token + b)))(x),
    ),
    "heads": (
        "activate + bias",
        lambda x, b: jax.nn.silu(x.reshape(B, T, 2, -1) + b.reshape(2, -1)),
    ),
    "swiglu": ("activate + multiplier", lambda x, y: y * jax.nn.silu(x)),
    "two biases": ("activate + bias + multiplier", lambda x, y, b, c: swiglu(x + b, y + c)),
    "the multiplier's bias": ("activate + bias + multiplier", lambda x, y, c: swiglu(x, y + c)),
    "split": ("activate + halves", lambda both: swiglu(*jnp.split(both, 2, -1))),
    "geglu": (
        "activate + bias + halves",
        lambda both, wide: (lambda z: z[..., :D] * exact_gelu(z[..., D:]))(both + wide),
    ),
    "stacked": (
        "activate + halves",
        lambda both: (lambda z: swiglu(z[..., 0, :], z[..., 1, :]))(both.reshape(B, T, 2, D)),
    ),
    "own call": (
        "activate + halves",
        lambda both: jaxmps.activate(both[..., D:], ("leaky_relu", 0.3), multiplier=both[..., :D]),
    ),
    # The near misses.
    "one half twice": ("activate + multiplier", lambda both: swiglu(both[..., :D], both[..., :D])),
    "overlap": ("activate + multiplier", lambda both: swiglu(both[..., :D], both[..., 1 : D + 1])),
    "interleaved": ("activate + multiplier", lambda both: swiglu(both[..., ::2], both[..., 1::2])),
    "small multiplier": ("activate", lambda x, gate: swiglu(x, gate)),
    "the sum is returned": ("activate", lambda x, b: (lambda z: (z, jax.nn.silu(z)))(x + b)),
    "relu": ({}, lambda x, w, b: jax.nn.relu(x @ w + b)),
    "quick gelu": ({}, lambda x: x * jax.nn.sigmoid(1.702 * x)),
}
ALL_PARTS = "add_layer_norm + branch_bias + branch_scale + branch_mask"
BRANCHES = {
    "bias": ("add_layer_norm + branch_bias", lambda x, y, b: norm(x + (y + b))),
    "flax's dropout": (ALL_PARTS, lambda x, y, b: norm(dropout(y + b) + x)),
    "equinox's dropout": (ALL_PARTS, lambda x, y, b: norm(x + eqx.nn.Dropout(0.2)(y + b, key=KEY))),
    "haiku's dropout": (ALL_PARTS, lambda x, y, b: norm(x + (x > 0) * (y + b) / 0.9)),
    "where it is dropped": (ALL_PARTS, lambda x, y, b: norm(x + jnp.where(x > 0, 0, 2 * (y + b)))),
    "drop-path and LayerScale": (
        ALL_PARTS,
        lambda x, y, b, gamma: norm(x + dropout(gamma * (y + b), broadcast_dims=(1, 2))),
    ),
    "a gate after dropout": (ALL_PARTS, lambda x, y, b, gate: norm(x + gate * dropout(y + b))),
    "two factors": (
        "add_layer_norm + branch_scale",
        lambda x, y, gate, gamma: norm(x + gate * (gamma * y)),
    ),
    "own call": (ALL_PARTS, lambda x, y, b: jaxmps.add_layer_norm(x, dropout(y + b))),
    "own parts": (
        f"{ALL_PARTS} + silu",
        lambda x, y, b, gate: jax.nn.silu(
            jaxmps.add_layer_norm(x, y, branch_bias=b, branch_scale=gate, branch_mask=x > 0)[0]
        ),
    ),
    # The near misses.
    "a bias after the scale": (
        "add_layer_norm + branch_bias",
        lambda x, y, b, gate: norm(x + (gate * y + b)),
    ),
    "a bias for each example": ("add_layer_norm", lambda x, y, shift: norm(x + (y + shift))),
    "a whole factor": ("add_layer_norm", lambda x, y: norm(x + y * x)),
    "a filler of 1": ("add_layer_norm", lambda x, y: norm(x + jnp.where(x > 0, y, 1))),
    "a reciprocal": ("add_layer_norm", lambda x, y, gate: norm(x + gate / (2 + jnp.sin(y)))),
    "the biased branch is returned": (
        "add_layer_norm + branch_scale",
        lambda x, y, b, gate: (lambda z: (z, norm(x + gate * z)))(y + b),
    ),
}
MODULATIONS = {
    "adaLN": ("layer_norm + modulation", lambda x, scale, shift: norm(x) * (1 + scale) + shift),
    "after gamma and beta": (
        "layer_norm + modulation",
        lambda x, gamma, b, scale, shift: (norm(x) * gamma + b) * (1 + scale) + shift,
    ),
    "DiT": (
        "add_layer_norm + branch_bias + branch_scale + modulation",
        lambda x, y, b, gate, scale, shift: norm(x + gate * (y + b)) * (1 + scale) + shift,
    ),
    "a U-Net's": (
        "group_norm + modulation + silu",
        lambda image, gamma, b, scale, shift: jax.nn.silu(
            nn.GroupNorm(2).apply(dict(params=dict(scale=gamma, bias=b)), image)
            * (1 + scale[:, None])
            + shift[:, None]
        ),
    ),
}
CASES = {
    f"{group}: {name}": case
    for group, cases in dict(activation=ACTIVATIONS, branch=BRANCHES, norm=MODULATIONS).items()
    for name, case in cases.items()
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(exact_backend, rng, name):
    expected, function = CASES[name]
    assert_becomes(expected, function, *arrays_for(function, rng), backend=exact_backend)


@pytest.mark.parametrize("modulation_dtype", ["bfloat16", "float32"])
def test_a_block_is_fused_through_its_casts(exact_backend, rng, modulation_dtype):
    def block(x, y, b, gate, scale, shift, narrow="bfloat16", real="float32"):
        gate, scale, shift = (
            a.astype(real if "32" in modulation_dtype else narrow) for a in (gate, scale, shift)
        )
        with jax.numpy_dtype_promotion("standard"):
            x += (gate * (y + b)).astype(narrow)
            z = norm(x.astype(real)).astype(narrow) * (1 + scale) + shift
        return z.astype(narrow), x

    args = arrays_for(lambda x, y, b, gate, scale, shift: None, rng, "bfloat16")
    assert outcomes(block, *args) == {MODULATIONS["DiT"][0]: 1}
    oracle = functools.partial(block, narrow="float64", real="float64")
    assert_rounds_like(block, oracle, *args, backend=exact_backend, roundings=4)


def test_an_activation_in_float32_reads_and_writes_bfloat16(exact_backend, rng):
    def unit(x, y, narrow="bfloat16", real="float32"):
        return (exact_gelu(x.astype(real)).astype(narrow) * y,)

    args = arrays_for(lambda x, y: None, rng, "bfloat16")
    assert outcomes(unit, *args) == {"activate + multiplier": 1}
    oracle = functools.partial(unit, narrow="float64", real="float64")
    assert_rounds_like(unit, oracle, *args, backend=exact_backend, roundings=1)


def test_a_dropped_nan_adds_nothing_to_any_gradient(exact_backend, rng):
    def block(x, y, b, gate):
        return norm(x + jnp.where(kept, gate * (y + b) / 0.9, 0))

    x, y, b, gate = args = arrays_for(block, rng)
    kept = rng.random(x.shape) < 0.7
    expected = with_gradients(block, args)(*args)
    dirty = x, np.where(kept, y, np.nan), b, gate
    found = run(with_gradients(jaxmps.accelerate(block), args), *dirty, backend=exact_backend)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-11), found, expected)


def test_a_gate_recomputes_the_norm_before_it_on_a_gpu(exact_backend, rng):
    def excited(image, gamma, b):
        variables = dict(params=dict(scale=gamma, bias=b), batch_stats=dict(mean=b, var=b))
        y, state = nn.BatchNorm(False).apply(variables, image, mutable="batch_stats")
        y = jax.nn.silu(y)
        return y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True)), state

    expected = {"batch_norm + silu": 1, "recomputes the norm's result, in place of keeping it": 1}
    with jaxmps.assume_device("cuda"):
        assert_becomes(expected, excited, *arrays_for(excited, rng), backend=exact_backend)
    with jaxmps.assume_device("cpu"):
        assert outcomes(excited, *arrays_for(excited, rng)) == {"batch_norm + silu": 1}


def convolved(image, kernel, layout):
    return lax.conv_general_dilated(
        image, kernel, (1, 1), "SAME", None, None, (layout, "HWIO", layout)
    )


FUSED_AFTER = "not replaced: XLA fuses it with the step after"
COPIED = "not replaced: its input would have to be copied out of a larger array"
ON_A_GPU = {
    "between matmuls": ("activate + bias", lambda x, w: jax.nn.gelu(x @ w + w[0]) @ w),
    "a view is returned": ("activate", lambda x, w: exact_gelu(x @ w).reshape(16, -1, 1024)),
    "SwiGLU": ("not replaced: XLA is as fast", lambda x, w: swiglu(x @ w, x @ w.T) @ w),
    "matmuls that XLA merges": (
        COPIED,
        lambda x, w: (lambda h: exact_gelu(h @ w) @ w + h @ w.T)(jnp.sin(x)),
    ),
    "small": ("not replaced: it is too small to gain", lambda x, w: exact_gelu(x[:8] @ w) @ w),
    "before dropout": (FUSED_AFTER, lambda x, w: dropout(exact_gelu(x @ w)) @ w),
    "before a sum": (FUSED_AFTER, lambda x, w: exact_gelu(x @ w).sum()),
    "after a product": (
        "not replaced: XLA fuses it with the step before",
        lambda x, w: exact_gelu(x * x) @ w,
    ),
    "a lone half": (COPIED, lambda x, w: exact_gelu((x @ w)[:, :512]) @ w[:512]),
    "channels first": (
        "not replaced: its input would have to be transposed",
        lambda x, w: exact_gelu(
            convolved(x.reshape(16, 1024, 32, 32), jnp.tile(w, (3, 3, 1, 1)), "NCHW")
        ),
    ),
}


@pytest.mark.parametrize("name", ON_A_GPU)
def test_an_activation_is_left_where_xla_would_store_less(name):
    expected, function = ON_A_GPU[name]
    arrays = (jax.ShapeDtypeStruct((rows, 1024), "bfloat16") for rows in (16384, 1024))
    with jaxmps.assume_device("cuda"):
        assert outcomes(function, *arrays) == {expected: 1}
