import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ARITHMETIC, check_arithmetic
from harness import DTYPES, assert_close, run, wide
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, launches_of

import jaxmps
from jaxmps._plan.device import NVIDIA_GPU

OPTIONS = dict(primary_scale=1.5, secondary_scale=-0.75, bias=0.25, minimum=-1.0, maximum=2.0)

SHAPES = {
    "scalars": ((), ()),
    "same, odd": ((37, 41), (37, 41)),
    "scalar secondary": ((40, 64), ()),
    "per channel, last": ((9, 50, 16), (16,)),
    "three channels": ((500, 3), (3,)),
    "per channel, second": ((4, 1, 1), (5, 4, 8, 9)),
    "per row": ((70, 3), (70, 1)),
    "per pair of short axes": ((70, 1, 1), (70, 2, 4)),
    "per image and channel": ((3, 1, 1, 8), (3, 5, 7, 8)),
    "both sides": ((6, 1, 300), (7, 1)),
    "alternating": ((2, 3, 4, 5, 2, 3), (3, 1, 5, 1, 3)),
    "beyond eight blocks": ((2,) * 9, (2, 1) * 4 + (2,)),
    "empty": ((0, 3), (3,)),
}


# How a GPU reads the operands and sums their gradients.
REGIMES = {
    "same, odd": "strided full",
    "scalar secondary": "scalar",
    "per channel, last": "columns in_runs",
    "three channels": "columns folded scattered",
    "per channel, second": "planar several_teams in_runs",
    "per row": "planar several_teams scattered",
    "per image and channel": "columns blocks",
    "alternating": "blocks scattered",
    "beyond eight blocks": "full -scattered -in_runs",
}


@pytest.mark.parametrize("name", REGIMES)
def test_each_shape_is_in_its_regime(name):
    gradients = jax.grad(lambda a, b: jaxmps.divide(a, b).sum(), (0, 1))
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in SHAPES[name]]
    assert_regime(launches_of(NVIDIA_GPU, gradients, *arrays), REGIMES[name])


@pytest.mark.parametrize("shapes", SHAPES)
def test_broadcasting(backend, shapes):
    check_arithmetic(backend, "divide", SHAPES[shapes], **OPTIONS)


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(backend, name, dtype):
    check_arithmetic(backend, name, ((5, 6, 8), (6, 1)), (dtype, dtype), **OPTIONS)


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("wanted", [["primary"], ["secondary"], None], ids=str)
def test_defaults(kernel_backend, name, wanted):
    check_arithmetic(kernel_backend, name, ((5, 8), (5, 8)), wanted=wanted)


@pytest.mark.parametrize(
    ("primary", "secondary", "dtype"),
    [
        (jnp.ones(2, "bfloat16"), 0.5, "bfloat16"),
        (jnp.ones(2, "bfloat16"), jnp.ones(2, "float16"), "float32"),
        (jnp.ones(2, "int32"), jnp.ones(2, "float16"), "float16"),
        (np.ones(2, "int8"), 2, "float32"),
        (1.0, True, "float32"),
    ],
)
def test_result_types_follow_jax_numpy(native_backend, primary, secondary, dtype):
    z = jaxmps.add(*jax.tree.map(jax.device_get, (primary, secondary)), backend=native_backend)
    assert z.dtype == dtype
    np.testing.assert_array_equal(np.float32(z), np.float32(primary) + np.float32(secondary))


def test_no_gradient_at_a_limit_and_nan_passes_the_clamp(backend):
    def clamp(x):
        return jaxmps.add(x, 0.0, minimum=0, maximum=1, backend=backend)

    x = np.float32([0, 0.5, 1, np.inf])
    np.testing.assert_array_equal(
        run(jax.grad(lambda x: clamp(x).sum()), x, backend=backend), [0, 1, 0, 0]
    )
    assert np.isnan(clamp(np.float32("nan")))


def test_a_zero_factor_wins_in_the_references_gradient_on_each_platform(native_backend):
    values = np.float32([0, -0.0, 2, -3, np.inf, -np.inf, np.nan])
    b, dy = values[:, None], np.tile(values, (len(values), 1))

    def gradient(a, b, dy):
        return jax.vjp(lambda a: jaxmps.multiply(a, b, backend="reference"), a)[1](dy)[0]

    with np.errstate(invalid="ignore"):
        expected = np.where((b == 0) | (dy == 0), 0, np.float64(b) * dy)
    np.testing.assert_array_equal(jax.jit(gradient)(np.ones_like(dy), b, dy), expected)


@pytest.mark.parametrize("shape", [(), (1, 5), (4, 1)])
def test_the_reference_does_not_take_a_constant_divisors_reciprocal(native_backend, rng, shape):
    # That is subnormal, and so may count as 0.
    a, b = (np.float32(rng.uniform(1e38, 2e38, size)) for size in [(4, 5), shape])
    found = jax.jit(lambda a: jaxmps.divide(a, b, backend="reference"))(a)
    np.testing.assert_allclose(found, np.float64(a) / b, rtol=1e-6)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_mapped_second_derivatives_with_a_broadcast_divisor(native_backend, rng, axes):
    a, b = (
        np.float32(rng.uniform(1, 2, (3,) * (axis == 0) + shape))
        for axis, shape in zip(axes, [(4, 5), (4, 1)], strict=True)
    )

    def gradient(a, b):
        return jax.grad(lambda b: jaxmps.divide(a, b, backend="reference").sum())(b).sum()

    by_a, by_b = jax.jit(jax.vmap(jax.grad(gradient, (0, 1)), axes))(a, b)
    a, b = (np.broadcast_to(x, (3, 4, 5)) for x in wide((a, b)))
    assert_close(by_a, -1 / b**2)
    assert_close(by_b, (2 * a / b**3).sum(-1, keepdims=True))


def test_a_nan_dividend_has_the_usual_derivative(native_backend):
    a, b = np.float32([[np.nan, 1], [2, np.nan]]), np.float32([[4], [-8]])
    gradient = jax.grad(lambda a: jaxmps.divide(a, b, backend="reference").sum())
    np.testing.assert_array_equal(jax.jit(gradient)(a), np.broadcast_to(1 / b, a.shape))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_number_is_read_and_rounded_exactly(kernel_backend, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype))
    x = x[~(np.abs(x.astype(np.float32)) < 1e-37)]  # float32's subnormals are flushed
    with np.errstate(over="ignore", invalid="ignore"):
        expected = (x.astype(np.float32) * np.float32(1.5)).astype(x.dtype)
    z = run(lambda x: jaxmps.multiply(x, 1.5, backend=kernel_backend), x, backend=kernel_backend)
    np.testing.assert_array_equal(z.astype(np.float32), expected.astype(np.float32))


@st.composite
def arithmetic_cases(draw):
    full = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13, 70]), max_size=5))
    full = full if np.prod(full) < 5000 else full[:2]
    shapes = [
        tuple(size if draw(st.integers(0, 2)) else 1 for size in full)[draw(st.integers(0, 1)) :]
        for _ in range(2)
    ]
    return dict(
        name=draw(st.sampled_from(ARITHMETIC)),
        shapes=shapes,
        dtypes=[draw(st.sampled_from(DTYPES)) for _ in range(2)],
        seed=draw(st.integers(0, 1000)),
        **{name: value for name, value in OPTIONS.items() if draw(st.booleans())},
    )


@given(case=arithmetic_cases())
@pytest.mark.slow
def test_any_shapes_and_options(backend, case):
    check_arithmetic(backend, **case)
