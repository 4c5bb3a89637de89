"""Pooling, upsampling and padding against the oracle, and against JAX's own functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import check_resizing, compare_resizing
from harness import (
    BACKENDS,
    DTYPES,
    OPERATION_BACKENDS,
    SIMULATED,
    assert_close,
    normal,
    on,
    run,
    value_and_vjp,
    wide,
)
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from plans import assert_regime, each_device, launches_of, plans_of, with_gradient

import jaxmps
from jaxmps._plan.device import CPU, NVIDIA_GPU

USUAL = {
    "max 3x3/2": ("max_pool", dict(window_shape=3, strides=2, padding="SAME")),
    "max 2x2/2": ("max_pool", dict(window_shape=2, strides=2)),
    "max 5x5": ("max_pool", dict(window_shape=5, padding="SAME")),
    "average 2x2/2": ("avg_pool", dict(window_shape=2, strides=2)),
    "average 3x3": ("avg_pool", dict(window_shape=3, padding="SAME")),
    "average inside": (
        "avg_pool",
        dict(window_shape=3, strides=2, padding=[(1, 1), (1, 1)], count_include_pad=False),
    ),
    "nearest": ("upsample", dict(factors=2)),
    "bilinear": ("upsample", dict(factors=2, method="bilinear")),
    "aligned": ("upsample", dict(factors=(4, 3), method="bilinear", align_corners=True)),
    "reflect": ("pad", dict(padding=1)),
    "symmetric": ("pad", dict(padding=[(2, 0), (1, 3)], mode="symmetric")),
    "edge": ("pad", dict(padding=[(0, 3), (2, 1)], mode="edge")),
}
each_usual = pytest.mark.parametrize(("name", "options"), USUAL.values(), ids=USUAL)


@pytest.mark.parametrize("case", USUAL)
def test_the_usual_layers(backend, case):
    """The cases take turns at the dtypes, and at channels that suit each width of access."""
    (name, options), turn = USUAL[case], [*USUAL].index(case)
    channels = (24, 20, 18, 21, 40)[turn % 5]
    check_resizing(backend, name, (2, 13, 18, channels), DTYPES[(turn + 2) % 3], **options)


PAIRS = [(9, 0), (5, 21)]
CASES = {
    "one tap": ("max_pool", (2, 7, 6, 3), dict(window_shape=1, strides=2)),
    "a sequence": ("max_pool", (2, 37, 12), dict(window_shape=4, strides=3, padding="SAME")),
    "channels first": ("avg_pool", (2, 6, 9, 11), dict(window_shape=(2, 3), channel_axis=1)),
    "a large window": ("max_pool", (1, 14, 20, 8), dict(window_shape=13, padding="SAME")),
    "more than 256 taps": ("max_pool", (1, 19, 20, 8), dict(window_shape=(17, 18))),
    "the whole image": ("avg_pool", (2, 7, 7, 8), dict(window_shape=7, strides=7)),
    "a whole sequence": ("max_pool", (2, 50, 8), dict(window_shape=50)),
    "a stride past the window": ("max_pool", (2, 15, 23, 5), dict(window_shape=2, strides=5)),
    "windows of only padding": ("max_pool", (1, 3, 4, 2), dict(window_shape=3, padding=PAIRS)),
    "nothing to average": (
        "avg_pool",
        (1, 3, 4, 2),
        dict(window_shape=3, padding=PAIRS, count_include_pad=False),
    ),
    "an empty result": ("max_pool", (2, 2, 9, 4), dict(window_shape=3)),
    "no images": ("upsample", (0, 5, 5, 4), dict(factors=2, method="bilinear")),
    "no rows": ("upsample", (2, 0, 5, 4), dict(factors=2, method="bilinear")),
    "no channels": ("pad", (2, 5, 5, 0), dict(padding=2)),
    "one pixel, enlarged": (
        "upsample",
        (2, 1, 1, 4),
        dict(factors=(5, 40), method="bilinear", align_corners=True),
    ),
    "a large factor": ("upsample", (1, 2, 3, 4), dict(factors=(33, 20), method="bilinear")),
    "one pixel, reflected": ("pad", (2, 1, 1, 4), dict(padding=2)),
    "padding past the image": ("pad", (1, 3, 4, 2), dict(padding=PAIRS)),
    "many channels": ("max_pool", (1, 3, 9, 522), dict(window_shape=2)),
}


@pytest.mark.parametrize("case", CASES)
def test_other_layers(backend, case):
    name, shape, options = CASES[case]
    check_resizing(backend, name, shape, **options)


def in_jax(name, x, channel_axis=-1, **options):
    """The same layer from `lax`, `jax.image` or `jnp.pad`."""
    x = jnp.moveaxis(x, channel_axis, -1)

    def whole(sizes):
        return (1, *np.broadcast_to(sizes, x.ndim - 2).tolist(), 1)

    padding = options.get("padding", "VALID")
    if not isinstance(padding, str):
        padding = [(0, 0), *np.broadcast_to(padding, (x.ndim - 2, 2)).tolist(), (0, 0)]
    if name == "pad":
        y = jnp.pad(x, padding, options.get("mode", "reflect"))
    elif name == "upsample":
        shape = np.multiply(x.shape, whole(options["factors"])).tolist()
        y = jax.image.resize(x, shape, options.get("method", "nearest"))
    else:
        window = whole(options["window_shape"]), whole(options.get("strides", 1)), padding
        if name == "max_pool":
            y = lax.reduce_window(x, -jnp.inf, lax.max, *window)
        else:
            y, counts = (lax.reduce_window(a, 0.0, lax.add, *window) for a in (x, jnp.ones_like(x)))
            y /= np.prod(window[0]) if options.get("count_include_pad", True) else counts
    return jnp.moveaxis(y, -1, channel_axis)


def assert_as_in_jax(backend, rng, name, x, **options):
    y, dx, dy = compare_resizing(backend, rng, name, x, **options)
    # JAX has no align_corners, and its bilinear resize spreads a NaN over the whole channel.
    spreads = options.get("method") == "bilinear" and not np.isfinite(x).all()
    if options.get("align_corners") or spreads or not y.size:
        return
    both = jax.jit(value_and_vjp(functools.partial(in_jax, name, **options)))
    with jax.enable_x64(x.dtype == "float64"):
        real = jnp.promote_types(x.dtype, "float32")
        expected, gradients = both(dict(x=x.astype(real)), dy.astype(real))
    if name == "max_pool":
        # On a CPU, XLA's maximum drops a NaN for some windows. The oracle has checked those.
        expected = np.where(np.isnan(wide(y)), np.nan, expected)
    assert_close(y, expected, "y")
    assert_close(dx, gradients["x"], "dx")


def with_odd_values(rng, x, values):
    """Like the result of a ReLU, it has many ties."""
    x = np.maximum(np.round(wide(x)), 0).astype(x.dtype)
    return np.where(rng.random(x.shape) < 0.3, rng.choice(values, x.shape), wide(x)).astype(x.dtype)


@pytest.mark.parametrize("values", [[0], [-np.inf], [np.nan, 0, 0, np.inf, -np.inf]], ids=str)
@pytest.mark.parametrize(("window", "stride"), [(1, 2), (2, 2), (3, 2), (3, 1), (5, 1), (7, 1)])
def test_the_gradient_of_a_maximum_goes_where_xlas_does(backend, rng, values, window, stride):
    x = with_odd_values(rng, normal(rng, (2, 9, 10, 8), "bfloat16"), values)
    x[0, :4] = values[0]
    options = dict(window_shape=window, strides=stride, padding=[(1, 1), (1, 0)])
    assert_as_in_jax(backend, rng, "max_pool", x, **options)


@pytest.mark.parametrize("case", ["max 3x3/2", "average inside", "bilinear", "aligned", "edge"])
def test_a_nan_reaches_only_the_pixels_that_are_linked_with_it(backend, rng, case):
    name, options = USUAL[case]
    x = normal(rng, (1, 7, 9, 8))
    dy = normal(rng, getattr(oracle, name)(x, **options)[0].shape)
    for array in x, dy:
        array[0, [0, -1, 2, 1] * 2, [0, -1, 3, -2] * 2, range(8)] = [np.nan] * 4 + [np.inf] * 4
    compare_resizing(backend, rng, name, x, dy, **options)


@st.composite
def layers(draw, rank):
    def each_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    pairs = [*zip(each_axis(0, 1, 1, 2, 4, 11), each_axis(0, 1, 1, 2, 3, 9), strict=True)]
    name = draw(st.sampled_from(["max_pool", "avg_pool", "upsample", "pad"]))
    if name == "pad":
        return name, dict(
            padding=pairs, mode=draw(st.sampled_from(["reflect", "symmetric", "edge"]))
        )
    if name == "upsample":
        bilinear = [dict(method="bilinear", align_corners=flag) for flag in (False, True)]
        return name, dict(
            factors=each_axis(1, 2, 2, 3, 4, 8), **draw(st.sampled_from([{}, *bilinear]))
        )
    options = dict(
        window_shape=each_axis(1, 2, 2, 3, 3, 4, 5, 9),
        strides=each_axis(1, 1, 2, 2, 3, 5),
        padding=draw(st.sampled_from(["SAME", "VALID", pairs])),
    )
    if name == "avg_pool" and options["padding"] == "SAME":
        options["count_include_pad"] = draw(st.booleans())
    return name, options


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATION_BACKENDS)
@given(data=st.data())
def test_any_layer(name, data):
    draw = data.draw
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 6, 7, 8, 9, 17]), min_size=1, max_size=2))
    layer, options = draw(layers(len(sizes)))
    batch, channels = draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 4, 6, 16, 21, 40, 66]))
    x = normal(rng, (batch, *sizes, channels), draw(st.sampled_from(DTYPES)))
    if values := draw(st.sampled_from([[], [0], [-np.inf], [np.nan, 0, 0, -np.inf]])):
        x = with_odd_values(rng, x, values)
    axis = draw(st.sampled_from([-1, 1]))
    with on(name) as backend:
        assert_as_in_jax(
            backend, rng, layer, np.moveaxis(x, -1, axis), channel_axis=axis, **options
        )


@pytest.mark.slow
@each_usual
@pytest.mark.parametrize(
    ("backend_name", "shape", "dtype", "words"),
    [
        ("cpu", (2, 90, 94, 128), "float32", "streams several_steps"),
        ("cuda", (8, 45, 47, 320), "bfloat16", "aligned channel_parts"),
    ],
)
def test_the_regimes_of_large_arrays(backend_name, shape, dtype, words, name, options):
    device = (SIMULATED | dict(cpu=CPU, cuda=NVIDIA_GPU))[backend_name]
    step = with_gradient(functools.partial(getattr(jaxmps, name), **options))
    assert_regime(launches_of(device, step, jax.ShapeDtypeStruct(shape, dtype)), words)
    if backend_name not in BACKENDS:
        pytest.skip(f"{backend_name} is not among the backends")
    with on(backend_name) as backend:
        check_resizing(backend, name, shape, dtype, **options)


def test_the_average_of_a_large_window_keeps_its_digits(native_backend):
    """In one chain of additions, equal terms would all round the same way."""
    x = np.full((1, 201, 200, 1), 0.1, "float32")
    y = run(lambda x: jaxmps.avg_pool(x, 200, backend=native_backend), x, backend=native_backend)
    assert_close(y, np.full((1, 2, 1, 1), 0.1), scale=0.1)


def test_the_average_of_a_whole_image_is_a_mean(rng):
    x = normal(rng, (2, 7, 5, 8), "bfloat16")
    y = run(functools.partial(jaxmps.avg_pool, window_shape=(7, 5)), x, backend="reference")
    assert_close(y, wide(x).mean((1, 2), keepdims=True))


def test_aligned_positions_stay_exact_in_a_long_sequence(backend):
    """Positions times steps pass 2**32 here, and float32 positions would be off by a hundredth."""
    size = 70001
    x = (np.arange(size) % 2).astype("float32").reshape(1, size, 1)
    options = dict(method="bilinear", align_corners=True, backend=backend)
    y = run(functools.partial(jaxmps.upsample, factors=2, **options), x, backend=backend)
    positions = np.linspace(0, size - 1, 2 * size)
    assert_close(y.ravel(), np.interp(positions, np.arange(size), x.ravel()))


@each_usual
def test_the_backward_pass_keeps_at_most_a_byte_for_each_result(name, options):
    x = jax.ShapeDtypeStruct((2, 12, 12, 8), "float32")
    function = functools.partial(getattr(jaxmps, name), **options)
    y, pullback = jax.eval_shape(lambda x: jax.vjp(function, x), x)
    kept = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(pullback))
    assert kept == y.size * (name == "max_pool")


@each_device
def test_only_a_differentiated_max_pool_writes_its_winners(device):
    x = jax.ShapeDtypeStruct((2, 12, 12, 8), "float32")
    (launch,) = launches_of(device, functools.partial(jaxmps.max_pool, window_shape=2), x)
    assert [name for name, _ in launch.writes] == ["y"]


@each_usual
def test_examples_under_vmap_are_one_batch(name, options):
    each = jax.vmap(lambda x: getattr(jaxmps, name)(x[None], **options))
    plans = plans_of(CPU, with_gradient(each), jax.ShapeDtypeStruct((5, 6, 9, 8), "float32"))
    assert [items for _, items in plans] == [1, 1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("max_pool", dict(window_shape=0), "window_shape must be an integer from 1.*got 0"),
        ("max_pool", dict(window_shape=(1, 2, 2, 1)), "window_shape.*each of the 2 spatial axes"),
        ("max_pool", dict(window_shape=5000), "window_shape may span at most 16777216 pixels"),
        ("avg_pool", dict(window_shape=2, strides=(2, 0)), r"strides must be.*got \(2, 0\)"),
        ("avg_pool", dict(window_shape=2, padding=1), "padding must be 'SAME', 'VALID' or a"),
        ("avg_pool", dict(window_shape=2, padding=[(0, -1)] * 2), "padding must not be negative"),
        ("upsample", dict(factors=1.5), "factors must be a Python integer; got 1.5"),
        ("upsample", dict(factors=0), "factors must be an integer from 1"),
        ("upsample", dict(factors=2, method="cubic"), "method must be one of 'nearest', 'bilin"),
        ("upsample", dict(factors=2, align_corners=True), "align_corners needs method='bilinear'"),
        ("upsample", dict(x=np.ones((1, 600, 1)), factors=2**20), "factors may make a spatial"),
        ("pad", dict(padding="SAME"), "padding must be one integer or a .* pair.*got 'SAME'"),
        ("pad", dict(padding=[(0, 0), (1, 1), (1, 1), (0, 0)]), "each of the 2 spatial axes"),
        ("pad", dict(padding=-1), "padding must not be negative; got -1"),
        ("pad", dict(padding=2**29), "padding may make a spatial axis at most 536870912 long"),
        ("pad", dict(padding=1, mode="wrap"), "mode must be one of 'reflect', 'symmetric', 'edge'"),
        ("pad", dict(x=np.ones((1, 0, 3)), padding=1), "padding needs a pixel to copy"),
    ],
)
def test_errors(name, options, message):
    with pytest.raises((ValueError, TypeError), match=f"jaxmps.{name}: .*{message}"):
        getattr(jaxmps, name)(**dict(x=np.ones((2, 5, 5, 4))) | options)
