"""The bias, scale and mask of the branch that a row norm adds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import real_for
from harness import (
    DTYPES,
    assert_close,
    assert_gradients,
    differentiate,
    normal,
    precision_for,
    run,
    value_and_vjp,
    wide,
)
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, each_device, launches_of
from subjects import slope

import jaxmps

FLOATS = ["x", "branch", "gamma", "beta", "branch_bias", "branch_scale"]


def drawn(rng, shape, dtype="float32", branch_dtype=None, **shapes):
    """A part's shape is by default a row's, or x's for the mask. None leaves it out.

    The total is exact in float32, so that the kernel and the oracle round it alike.
    """
    real, dtypes = real_for(dtype), dict(x=dtype, branch=branch_dtype or dtype)
    shapes = dict.fromkeys(FLOATS[2:], shape[-1:]) | dict(x=shape, branch=shape) | shapes
    mask = shapes.pop("branch_mask", shape)
    arrays = {
        name: np.asarray(np.round(rng.normal(0.5, 2, own) * 16) / 16).astype(dtypes.get(name, real))
        for name, own in shapes.items()
        if own is not None
    }
    return arrays, {} if mask is None else dict(branch_mask=np.asarray(rng.random(mask) < 0.7))


def check(backend, shape, dtype="float32", *, norm="layer", wanted=None, seed=0, axis=-1, **shapes):
    rng, real = np.random.default_rng(seed), real_for(dtype)
    arrays, options = drawn(rng, shape, dtype, **shapes)
    options |= dict(epsilon=0.01, axis=axis)
    varied = {name: arrays[name] for name in wanted or arrays}

    def function(**varied):
        return getattr(jaxmps, f"add_{norm}_norm")(**arrays | varied, **options, backend=backend)

    cotangents = normal(rng, shape, dtype), normal(rng, shape, dtype)
    with precision_for(real):
        how = dict(backend=backend, calls=2 * all(shape), quickly=True)
        (y, total), found = run(value_and_vjp(function), varied, cotangents, **how)
    *expected, gradients = oracle.add_norm(
        **wide(arrays), **options, centred=norm == "layer", total_dtype=dtype
    )
    assert y.dtype == total.dtype == dtype
    assert_close(y, expected[0], "y", real)
    np.testing.assert_array_equal(wide(total), expected[1])
    assert_gradients(found, gradients(*wide(cotangents)), varied, real, 10.0)


# The shape, and the regime of its backward pass: on a GPU, and on a CPU.
SHAPES = {
    "tiny rows": ((2203, 5), "strided pooled", "end_to_end several_steps"),
    "short rows": ((3, 50, 96), "aligned pooled several_steps", "several_steps -end_to_end"),
    "odd rows": ((21, 201), "strided -exact pooled", "-exact"),
    "long rows": ((5, 2048), "several_packs exact -tiles", "several_packs -tiles"),
    "tiles": ((3, 16400), "aligned tiles", "tiles"),
    "tiles in the backward pass alone": ((3, 8192), "", "-tiles"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(kernel_backend, name):
    check(kernel_backend, SHAPES[name][0])


@each_device
@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_is_in_its_regime_and_one_launch_makes_all_gradients(rng, device, name):
    shape, on_gpu, on_cpu = SHAPES[name]
    arrays, mask = drawn(rng, shape)
    loss = lambda arrays: jaxmps.add_layer_norm(**arrays, **mask)[0].sum()  # noqa: E731
    launches = launches_of(device, jax.grad(loss), arrays)
    words = "row_norm_backward branch_has_bias branch_has_mask branch_scale_gradient"
    assert_regime(launches, f"{words} {on_cpu if device.is_cpu else on_gpu}")
    if "tiles" not in name:
        kernels = [launch.kernel for launch in launches if launch.kernel != "sum_partials"]
        assert kernels == ["row_norm", "row_norm_backward"]


@pytest.mark.parametrize("length", [24, 72])
@pytest.mark.parametrize("absent", [*itertools.combinations(["bias", "scale", "mask"], 2)], ids=str)
def test_each_part_alone(backend, absent, length):
    check(backend, (3, 7, length), norm="rms", **{f"branch_{name}": None for name in absent})


@pytest.mark.parametrize(
    "shapes",
    [
        dict(branch_scale=()),  # dropout
        dict(branch_scale=(4, 1, 1), branch_mask=(4, 1, 1)),  # drop-path
        dict(branch_scale=(4, 1, 72), gamma=(4, 1, 72), beta=(4, 1, 72), branch_mask=None),  # DiT
        dict(branch_bias=(5, 72), branch_mask=(4, 1, 72), gamma=None, beta=None),
        dict(branch_bias=(4, 5, 72), branch_scale=(4, 5, 1), branch_mask=()),
        dict(axis=(1, 2), **dict.fromkeys(FLOATS[2:], (5, 1))),
        dict(axis=1, **dict.fromkeys(FLOATS[2:], (1, 72))),
    ],
    ids=str,
)
def test_broadcasting(backend, shapes):
    check(backend, (4, 5, 72), **shapes)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_types(backend, dtype):
    check(backend, (7, 72), dtype)


def test_a_narrow_branch(backend):
    check(backend, (7, 72), branch_dtype="bfloat16")


@pytest.mark.parametrize("wanted", FLOATS)
def test_some_gradients(backend, wanted):
    check(backend, (9, 72), wanted=[wanted])


def test_empty(backend):
    check(backend, (0, 8))


@given(data=st.data())
def test_any_combination(kernel_backend, data):
    draw = data.draw
    length = draw(st.sampled_from([1, 2, 5, 8, 12, 33, 64, 100, 130, 520, 1028, 2570]))
    shape = (*draw(st.lists(st.integers(1, 6), max_size=2)), length)
    some = st.none() | st.tuples(*(st.sampled_from([1, n]) for n in shape))
    check(
        kernel_backend,
        shape,
        draw(st.sampled_from(DTYPES[:3])),
        norm=draw(st.sampled_from(["layer", "rms"])),
        seed=draw(st.integers(0, 99)),
        **{name: draw(some) for name in (*FLOATS[2:], "branch_mask")},
    )


@pytest.mark.parametrize("length", [24, 96, 16400])
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_a_dropped_position_adds_nothing_whatever_it_holds(backend, rng, length, garbage):
    clean, mask = drawn(rng, (4, length))
    dirty = clean | dict(branch=np.where(mask["branch_mask"], clean["branch"], garbage))
    cotangents = normal(rng, (4, length)), normal(rng, (4, length))
    results, found = differentiate(jaxmps.add_layer_norm, dirty, cotangents, mask, backend=backend)
    *expected, gradients = oracle.add_norm(**wide(clean), **mask, centred=True)
    assert_close(results, expected)
    assert_gradients(found, gradients(*wide(cotangents)), clean, "float32")


def test_dropping_everything_with_an_infinite_scale_leaves_x(backend, rng):
    arrays, _ = drawn(rng, (4, 24), branch_scale=None)
    fixed = dict(branch_scale=np.inf, branch_mask=False)
    cotangents = normal(rng, (4, 24)), normal(rng, (4, 24))
    results, found = differentiate(jaxmps.add_rms_norm, arrays, cotangents, fixed, backend=backend)
    np.testing.assert_array_equal(results[1], arrays["x"])
    assert not found["branch"].any() and not found["branch_bias"].any()


def test_only_the_total_is_used(backend, rng):
    (arrays, mask), weights = drawn(rng, (3, 8)), normal(rng, (3, 8))
    total = lambda a: (jaxmps.add_rms_norm(**a, **mask, backend=backend)[1] * weights).sum()  # noqa: E731
    found = run(jax.grad(total), arrays, backend=backend, calls=0)
    gradients = oracle.add_norm(**wide(arrays), **mask, centred=False)[2]
    assert_gradients(found, gradients(0 * weights, wide(weights)), arrays, "float32")


@pytest.mark.parametrize("inner", FLOATS)
@pytest.mark.parametrize("absent", [{}, dict(branch_scale=None, branch_mask=None)], ids=str)
def test_the_gradient_by_one_array_changes_rightly_with_all(
    native_backend, x64, rng, inner, absent
):
    """The backward pass starts from the total, so each order must count the branch only once."""
    arrays, mask = drawn(rng, (3, 8), "float64", **absent)
    inner = inner if inner in arrays else "x"
    direction, dy = jax.tree.map(lambda a: normal(rng, a.shape, "float64"), (arrays, arrays["x"]))

    def gradient(arrays):
        def loss(array):
            given = arrays | mask | {inner: array}
            return (jaxmps.add_layer_norm(**given, backend=native_backend)[0] * dy).sum()

        return jax.grad(loss)(arrays[inner])

    def expected(arrays):
        return oracle.add_norm(**arrays, **mask, centred=True)[2](dy, 0)[inner]

    found = run(lambda a: jax.jvp(gradient, (a,), (direction,)), arrays, backend=native_backend)[1]
    np.testing.assert_allclose(found, slope(expected, arrays, direction), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("learns_scale", "arrays_kept"), [(False, 1), (True, 2)])
def test_the_branch_is_kept_only_for_the_scales_gradient(rng, learns_scale, arrays_kept):
    arrays, fixed = drawn(rng, (16, 64))
    fixed |= {} if learns_scale else dict(branch_scale=arrays.pop("branch_scale"))
    _, pullback = jax.vjp(lambda arrays: jaxmps.add_layer_norm(**arrays, **fixed), arrays)
    floats = (a for a in jax.tree.leaves(pullback) if jnp.issubdtype(a.dtype, jnp.floating))
    assert sum(a.size == 16 * 64 for a in floats) == arrays_kept
