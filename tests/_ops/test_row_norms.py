import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import check_row_norm
from harness import DTYPES, assert_close, differentiate, normal, on, run, wide
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, each_device, launches_of, plans_of

import jaxmps

each_norm = pytest.mark.parametrize("norm", ["layer", "rms"])

# The shape, and the regime of its backward pass: on a GPU, and on a CPU.
SHAPES = {
    "one row": ((40,), "aligned -several_teams", "-several_steps"),
    "rows of one": ((9, 1), "strided pooled", "end_to_end"),
    "many tiny rows": ((2203, 5), "strided pooled", "end_to_end several_steps"),
    "short rows": ((3, 50, 96), "aligned pooled several_steps", "several_steps -end_to_end"),
    "odd rows": ((21, 201), "strided -exact pooled", "-exact"),
    "long rows": ((5, 4096), "large_team several_packs exact", "several_packs exact -tiles"),
    "tiles": ((3, 16400), "aligned tiles -exact", "tiles"),
    "odd tiles": ((2, 16501), "strided tiles", "tiles -exact"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(kernel_backend, name):
    check_row_norm(kernel_backend, "layer", SHAPES[name][0])
    check_row_norm(kernel_backend, "rms", SHAPES[name][0], branch_dtype="float32", beta_shape=None)


def passes(x, gamma, norm=jaxmps.layer_norm):
    return jax.value_and_grad(lambda *a: norm(*a).sum(), (0, 1))(x, gamma)


@each_device
@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_is_in_its_regime(device, name):
    shape, on_gpu, on_cpu = SHAPES[name]
    arrays = [jax.ShapeDtypeStruct(own, "float32") for own in (shape, shape[-1:])]
    launches = launches_of(device, passes, *arrays)
    assert_regime(launches, f"row_norm_backward {on_cpu if device.is_cpu else on_gpu}")
    if "tiles" not in name:
        assert [x.kernel for x in launches if x.kernel != "sum_partials"] == [
            "row_norm",
            "row_norm_backward",
        ]


@each_device
def test_vmap_over_tokens_makes_the_plans_of_the_unmapped_call(device):
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 512, 768), (768,)]]
    mapped = jax.vmap(jax.vmap(jaxmps.layer_norm, (0, None)), (0, None))
    assert plans_of(device, lambda *a: passes(*a, mapped), *arrays) == plans_of(
        device, passes, *arrays
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_types(backend, dtype):
    check_row_norm(backend, "layer", (7, 72), dtype, branch_dtype=dtype, activation="relu")


@pytest.mark.parametrize(
    ("x", "branch", "result"),
    [
        ("float32", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", None),
        ("float32", None, "float64"),
    ],
)
def test_mixed_types(backend, x, branch, result):
    check_row_norm(backend, "rms", (6, 40), x, branch_dtype=branch, dtype=result, gamma_offset=1.0)


@pytest.mark.parametrize(
    ("axis", "gamma", "beta"),
    [
        (-1, (3, 8), (8,)),  # for each head
        (-1, (4, 1, 1, 8), (4, 1, 1, 1)),  # for each example
        (-1, (5, 1, 8), (4, 1, 3, 1)),
        (-1, (4, 5, 3, 8), None),
        (-1, None, (1,)),
        ((-2, -1), (), (8,)),
        (1, (), (4, 5, 1, 1)),
        ((0, 1), (), (3, 8)),
    ],
    ids=str,
)
def test_axes_and_parameters(backend, axis, gamma, beta):
    check_row_norm(backend, "layer", (4, 5, 3, 8), axis=axis, gamma_shape=gamma, beta_shape=beta)


@pytest.mark.parametrize(
    ("shape", "gamma", "dtype"),
    [
        ((20011, 7), (7,), "float32"),  # several slices, the last of them short
        ((1301, 3, 6), (3, 6), "bfloat16"),  # a band has many periods
        ((37, 9, 64), (9, 64), "float64"),  # just one
        ((21, 523, 4), (523, 4), "float16"),  # a period has several bands, of two sizes
        ((3, 19, 131, 17), (3, 1, 131, 17), "float32"),  # and each item its own parameters
    ],
    ids=str,
)
def test_bands_of_short_rows_on_a_cpu(shape, gamma, dtype):
    options = dict(gamma_shape=gamma, beta_shape=gamma, branch_dtype=dtype, activation="silu")
    with on("cpu"):
        check_row_norm("cpu", "layer", shape, dtype, **options)
        check_row_norm("cpu", "rms", shape, dtype, gamma_shape=gamma, beta_shape=None)


def test_a_vector_goes_along_the_axis(backend, rng):
    x, gamma, flat = normal(rng, (4, 4, 4)), normal(rng, 4), normal(rng, 16)

    def both(x):
        along_two = jaxmps.rms_norm(x, flat, axis=(0, 1), backend=backend)
        return jaxmps.rms_norm(x, gamma, axis=1, backend=backend), along_two

    one, two = run(both, x, backend=backend)
    assert_close(one, oracle.RowNorm(wide(x), gamma[:, None], centred=False, axis=1).y)
    assert_close(two, oracle.RowNorm(wide(x), flat.reshape(4, 4, 1), centred=False, axis=(0, 1)).y)


@pytest.mark.parametrize(
    ("norm", "shape", "mask"),
    [
        ("layer", (4, 6, 24), (4, 6, 1)),
        ("rms", (4, 6, 21), (21,)),
        ("layer", (2, 16400), (2, 16400)),
    ],
)
def test_masks(backend, norm, shape, mask):
    check_row_norm(backend, norm, shape, mask_shape=mask, activation="silu")


@pytest.mark.parametrize("wanted", [["x"], ["branch"], ["gamma"], ["beta"]], ids=str)
def test_some_gradients(kernel_backend, wanted):
    check_row_norm(kernel_backend, "layer", (9, 24), branch_dtype="float32", wanted=wanted)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(backend, shape):
    check_row_norm(backend, "layer", shape, branch_dtype="float32")


def test_only_the_total_is_used(backend, rng):
    arrays = dict(x=normal(rng, (3, 8)), branch=normal(rng, (3, 8)), gamma=normal(rng, 8))
    weights = normal(rng, (3, 8))
    total = lambda a: (jaxmps.add_rms_norm(**a, backend=backend)[1] * weights).sum()  # noqa: E731
    found = run(jax.grad(total), arrays, backend=backend, calls=0)
    assert (found["x"] == weights).all() and (found["branch"] == weights).all()
    assert not found["gamma"].any()


def test_without_gamma_the_offset_does_nothing(backend, rng):
    x = normal(rng, (3, 8))
    y = run(lambda x: jaxmps.rms_norm(x, gamma_offset=3, backend=backend), x, backend=backend)
    assert_close(y, oracle.RowNorm(wide(x), centred=False).y)


@given(data=st.data())
def test_any_combination(kernel_backend, data):
    draw = data.draw
    length = draw(st.sampled_from([1, 2, 5, 8, 12, 33, 64, 100, 130, 520, 1028, 2570]))
    shape = (*draw(st.lists(st.integers(1, 6), max_size=2)), length)
    some = st.tuples(*(st.sampled_from([1, n]) for n in shape))
    dtype = draw(st.sampled_from(DTYPES[:3]))
    check_row_norm(
        kernel_backend,
        draw(st.sampled_from(["layer", "rms"])),
        shape,
        dtype,
        branch_dtype=draw(st.sampled_from([None, dtype])),
        gamma_shape=draw(st.none() | some),
        beta_shape=draw(st.none() | some),
        mask_shape=draw(st.none() | some),
        activation=draw(st.sampled_from([None, "relu", "gelu_exact", "hard_swish"])),
        seed=draw(st.integers(0, 99)),
    )


# The rest are inputs that libraries get wrong.


def test_parameter_gradients_are_not_summed_in_half_precision(backend):
    x, ones = np.tile([1, -1], (3000, 1)).astype(jnp.bfloat16), np.ones(2, jnp.bfloat16)
    arrays = dict(x=x, gamma=ones, beta=ones)
    _, found = differentiate(jaxmps.layer_norm, arrays, np.ones_like(x), epsilon=0, backend=backend)
    np.testing.assert_array_equal(found["gamma"], np.array([3000, -3000], jnp.bfloat16))
    np.testing.assert_array_equal(found["beta"], np.array([3000, 3000], jnp.bfloat16))


def test_the_offset_is_not_rounded(backend):
    x, gamma = np.array([1, -1], jnp.bfloat16), np.full(2, 3 / 1024, jnp.bfloat16)
    options = dict(gamma_offset=1, dtype="float32", epsilon=1e-6, backend=backend)
    y = run(lambda *a: jaxmps.rms_norm(*a, **options), x, gamma, backend=backend)
    assert_close(y, [1.002929, -1.002929])


def test_the_input_is_not_overwritten(backend):
    total = lambda x: jaxmps.rms_norm(x, backend=backend).sum() + x.sum()  # noqa: E731
    found = run(jax.grad(total), np.float32([3, 4]), backend=backend, calls=2)
    assert_close(found, [1.045255, 0.966059])


@each_norm
@pytest.mark.parametrize("length", [24, 96, 16400])
def test_rows_of_any_size_beside_each_other(backend, rng, norm, length):
    """Squares beyond float32, tiny spreads, a large mean, an outlier, and constants."""
    x, signs = normal(rng, (8, length)), np.resize(np.float32([1, -1]), length)
    x[:3] *= np.float32([[1e18], [1e30], [1e-15]])
    x[3], x[4, 0], x[5], x[6] = 1e6 + signs, 1e20, 1e4 / 3, 0
    arrays, dy = dict(x=x, gamma=normal(rng, length, mean=2)), normal(rng, x.shape)
    function = getattr(jaxmps, f"{norm}_norm")
    y, found = differentiate(function, arrays, dy, epsilon=1e-33, backend=backend)
    expected = oracle.RowNorm(**wide(arrays), centred=norm == "layer", epsilon=1e-33)
    gradients = expected.gradients(wide(dy))
    assert_close(found["gamma"], gradients["gamma"])
    for row in range(len(x)):
        assert_close(y[row], expected.y[row], f"y[{row}]")
        assert_close(found["x"][row], gradients["x"][row], f"dx[{row}]", scale=0)


@each_norm
def test_nan_stays_in_its_row_and_out_of_a_mask(backend, rng, norm):
    x, dy, mask = normal(rng, (4, 24)), normal(rng, (4, 24)), rng.random((4, 24)) < 0.7
    mask[3] = False
    function, gamma = getattr(jaxmps, f"{norm}_norm"), normal(rng, 24)
    padded = dict(x=np.where(mask, x, np.nan), gamma=gamma)
    y, found = differentiate(function, padded, dy * mask, dict(mask=mask), backend=backend)
    expected = oracle.RowNorm(wide(x), gamma, centred=norm == "layer", mask=mask)
    assert_close(y, np.where(mask, expected.y, np.nan))
    for name, gradient in found.items():
        assert_close(gradient, expected.gradients(wide(dy * mask))[name], name)

    x[0, 3], x[1, 5] = np.nan, np.inf
    y = run(lambda x: function(x, backend=backend), x, backend=backend)
    assert np.isnan(y[:2]).all() and np.isfinite(y[2:]).all()
