import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import clear_of_kinks, real_for
from harness import (
    DTYPES,
    assert_close,
    assert_gradients,
    differentiate,
    kernels_in,
    normal,
    on,
    precision_for,
    run,
    value_and_vjp,
    wide,
)
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, each_device, launches_of

import jaxmps

ACTIVATIONS = [None, "relu", "relu6", ("leaky_relu", 0.2), "silu", "gelu", "gelu_exact"]
ACTIVATIONS += ["hard_swish"]
MULTIPLIERS = [None, "float32", "first_half", "second_half"]


def check(
    backend, shape, activation="silu", dtype="float32", *, bias=True, multiplier=None, **more
):
    """`shape` is y's. `multiplier` is a dtype or names a half."""
    rng, is_halved = np.random.default_rng(more.get("seed", 0)), "half" in str(multiplier)
    factor_dtype = dtype if is_halved else multiplier or dtype
    real, options = real_for(dtype, factor_dtype), dict(activation=activation)
    arrays = dict(x=normal(rng, (*shape[:-1], 2 * shape[-1]) if is_halved else shape, dtype, 0, 2))
    if bias:
        arrays["bias"] = normal(rng, arrays["x"].shape[-1:], real)
    if is_halved:
        options["multiplier"] = multiplier
    elif multiplier:
        arrays["multiplier"] = normal(rng, shape, multiplier)
    z = wide(arrays["x"]) + wide(arrays.get("bias", 0))
    z = np.split(z, 2, -1)[multiplier == "first_half"] if is_halved else z
    varied = {name: arrays[name] for name in more.get("wanted", arrays)}

    def function(**varied):
        return jaxmps.activate(**arrays | varied, **options, backend=backend)

    with precision_for(real):
        dy = clear_of_kinks(rng, z, jnp.promote_types(dtype, factor_dtype))
        how = dict(backend=backend, calls=2 * all(shape), quickly=True)
        y, found = run(value_and_vjp(function), varied, dy, **how)
    expected, gradients = oracle.activate(**wide(arrays), **options)
    assert y.dtype == dy.dtype
    assert_close(y, expected, "y", real)
    assert_gradients(found, gradients(wide(dy)), varied, real)


# The shape, and the regime of its backward pass with a bias: on a GPU, and on a CPU.
SHAPES = {
    "one row": ((40,), "columns aligned", "columns"),
    "rows of one": ((300, 1), "planar", "planar"),
    "narrow rows": ((700, 6), "folded aligned", "folded"),
    "odd rows": ((21, 201), "strided -folded", "-folded"),
    "wide rows": ((3, 50, 1280), "aligned tiles slices", "tiles slices"),
}


@pytest.mark.parametrize("multiplier", MULTIPLIERS)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(kernel_backend, name, multiplier):
    check(kernel_backend, SHAPES[name][0], multiplier=multiplier)


@each_device
@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_is_in_its_regime_and_one_launch_makes_both_gradients(device, name):
    shape, on_gpu, on_cpu = SHAPES[name]
    both = jax.grad(lambda x, bias: jaxmps.activate(x, "gelu", bias=bias).sum(), (0, 1))
    launches = launches_of(device, both, jnp.zeros(shape), jnp.zeros(shape[-1:]))
    assert [x.kernel for x in launches] == ["activation_backward", "sum_partials"]
    assert_regime(launches, f"activation_backward {on_cpu if device.is_cpu else on_gpu}")


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(backend, activation):
    check(backend, (9, 40), activation, multiplier="float32")


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_types(backend, dtype):
    check(backend, (9, 72), "gelu_exact", dtype, multiplier="second_half")
    check(backend, (9, 72), "gelu", dtype, bias=False, multiplier="float32")


@pytest.mark.parametrize("wanted", ["x", "bias", "multiplier"])
def test_some_gradients(kernel_backend, wanted):
    check(kernel_backend, (9, 24), multiplier="float32", wanted=[wanted])


@pytest.mark.parametrize("shape", [(), (0, 8), (3, 0)])
def test_scalars_and_empty_arrays(backend, shape):
    check(backend, shape, multiplier="float32")


@given(data=st.data())
def test_any_combination(kernel_backend, data):
    draw = data.draw
    length = draw(st.sampled_from([1, 2, 3, 4, 12, 33, 64, 100, 130, 520, 1028, 2570]))
    check(
        kernel_backend,
        (*draw(st.lists(st.integers(1, 17), max_size=2)), length),
        draw(st.sampled_from(ACTIVATIONS)),
        draw(st.sampled_from(DTYPES[:3])),
        bias=draw(st.booleans()),
        multiplier=draw(st.sampled_from([*MULTIPLIERS, "bfloat16"])),
        seed=draw(st.integers(0, 99)),
    )


def test_a_bias_may_be_a_scalar_or_have_leading_ones_and_keeps_the_type(backend, rng):
    x, row = normal(rng, (2, 3, 8), "bfloat16"), normal(rng, (1, 1, 8))
    for bias in (0.5, np.float32([0.5]), row):
        y = run(
            lambda x, b=bias: jaxmps.activate(x, jax.nn.silu, bias=b, backend=backend),
            x,
            backend=backend,
        )
        assert y.dtype == x.dtype
        assert_close(y, oracle.activate(wide(x), "silu", bias)[0])


def test_the_biass_gradient_is_not_summed_in_half_precision(backend):
    arrays = dict(x=np.ones((3000, 2), jnp.bfloat16), bias=np.ones(2, jnp.bfloat16))
    _, found = differentiate(
        jaxmps.activate, arrays, arrays["x"], activation="relu", backend=backend
    )
    np.testing.assert_array_equal(found["bias"], np.full(2, 3000, jnp.bfloat16))


def test_padding_that_holds_nan_adds_nothing(backend, rng):
    clean = dict(x=normal(rng, (6, 16)), multiplier=normal(rng, (6, 16)), bias=normal(rng, 16))
    is_real = np.arange(6)[:, None] < 4
    padded = clean | {name: np.where(is_real, clean[name], np.nan) for name in ("x", "multiplier")}
    dy = normal(rng, (6, 16)) * is_real
    _, found = differentiate(jaxmps.activate, padded, dy, activation="gelu", backend=backend)
    expected = oracle.activate(**wide(clean), activation="gelu")[1](wide(dy))
    assert_gradients(found, expected, clean, "float32")


def test_the_backward_pass_keeps_only_the_inputs(rng):
    arrays = dict(x=normal(rng, (8, 16)), bias=normal(rng, 16), multiplier=normal(rng, (8, 16)))
    _, pullback = jax.vjp(lambda given: jaxmps.activate(**given, activation="gelu"), arrays)
    kept = sorted(np.asarray(array).tobytes() for array in jax.tree.leaves(pullback))
    assert kept == sorted(array.tobytes() for array in arrays.values())


def test_halves_are_not_copied():
    def both(x, dy):
        y, pullback = jax.vjp(
            lambda x: jaxmps.activate(x, "silu", multiplier="second_half", backend="cpu"), x
        )
        return y, pullback(dy)

    with on("cpu"):
        compiled = jax.jit(both).lower(jnp.zeros((64, 512)), jnp.zeros((64, 256))).compile()
    assert sorted(kernels_in(compiled.as_text())) == ["activation_backward", "activation_forward"]
    assert compiled.memory_analysis().temp_size_in_bytes == 0
