"""Depthwise convolution against the oracle, in each regime of its kernels."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import compare_depthwise, depthwise_arrays
from harness import (
    BACKENDS,
    DTYPES,
    OPERATION_BACKENDS,
    SIMULATED,
    assert_gradients,
    normal,
    on,
    run,
    value_and_vjp,
    wide,
)
from hypothesis import given
from hypothesis import strategies as st
from plans import assert_regime, each_device, launches_of, plans_of, with_gradient

import jaxmps
from jaxmps._plan.device import CPU, NVIDIA_GPU

# A large GPU would spread a test's few pixels over as many threads as it can, in tiny blocks.
WITH_LARGE_BLOCKS = ["simulator-small"] * ("simulator" in BACKENDS)


@pytest.fixture(params=[b for b in OPERATION_BACKENDS + WITH_LARGE_BLOCKS if b != "reference"])
def kernel_backend(request):
    with on(request.param) as name:
        yield name


@pytest.mark.parametrize(("window", "stride"), [*itertools.product([3, 4, 5, 7], [1, 2])])
def test_the_usual_windows(kernel_backend, rng, window, stride):
    """20 channels are more than a CPU's vector, and leave part of one."""
    arrays = depthwise_arrays(rng, (3, 13, 18, 20), (window, window), DTYPES[window % 3])
    compare_depthwise(kernel_backend, rng, arrays, strides=stride)


@each_device
@pytest.mark.parametrize(("window", "stride"), [*itertools.product([3, 4, 5, 7], [1, 2])])
def test_the_usual_windows_are_unrolled(device, rng, window, stride):
    x, weights, _ = depthwise_arrays(rng, (3, 13, 18, 20), (window, window)).values()
    function = with_gradient(functools.partial(jaxmps.depthwise_conv, strides=stride))
    for launch in launches_of(device, function, x, weights):
        assert launch.params["options"]["shape"]["columns"]["taps"] == window


@each_device
@pytest.mark.parametrize("window", [3, 7, 13, 31])
def test_the_partial_sums_stay_small(device, window):
    shapes = (64, 28, 28, 512), (window, window, 1, 512)
    x, weights = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    gradient = jax.grad(lambda *arrays: jaxmps.depthwise_conv(*arrays).sum(), 1)
    plan, _ = plans_of(device, gradient, x, weights)[-1]
    assert sum(buffer.nbytes for buffer in plan.results) < 1.1 * x.size * 4


CASES = {
    "causal": ((2, 37, 12), (4,), dict(padding=[(3, 0)])),
    "conformer": ((2, 50, 8), (31,), {}),
    "channels first": ((2, 6, 9, 11), (3, 3), dict(channel_axis=1, strides=(2, 1))),
    "a sequence, channels first": ((2, 6, 19), (5,), dict(channel_axis=1, padding="VALID")),
    "dilated": ((2, 17, 21, 8), (3, 3), dict(dilation=(2, 3))),
    "dilated past the image": ((1, 5, 6, 4), (3, 3), dict(dilation=12)),
    "dilated and strided": ((1, 17, 21, 4), (3, 2), dict(dilation=(2, 3), strides=(2, 2))),
    "a large window": ((2, 12, 20, 6), (11, 9), {}),
    "a stride past the window": ((2, 15, 23, 5), (2, 1), dict(strides=(5, 3))),
    "an image smaller than the window": ((3, 1, 2, 3), (7, 7), {}),
    "padding past the window": ((1, 3, 4, 2), (3, 3), dict(padding=[(9, 0), (5, 21)])),
    "negative padding": ((2, 12, 14, 4), (3, 3), dict(padding=[(-3, 1), (-1, -4)], strides=2)),
    "an empty result": ((2, 2, 9, 4), (3, 3), dict(padding="VALID")),
    "no images": ((0, 5, 5, 4), (3, 3), {}),
    "no channels": ((2, 5, 5, 0), (3, 3), {}),
    "one channel": ((2, 9, 9, 1), (3, 3), {}),
    "many channels": ((1, 3, 9, 522), (3, 3), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_other_windows(backend, rng, case):
    shape, window, options = CASES[case]
    arrays = depthwise_arrays(rng, shape, window, channel_axis=options.get("channel_axis", -1))
    compare_depthwise(backend, rng, arrays, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATION_BACKENDS + WITH_LARGE_BLOCKS)
@given(data=st.data())
def test_any_window(name, data):
    draw, rng = data.draw, np.random.default_rng(0)
    rank = draw(st.integers(1, 2))

    def each_axis(strategy):
        return tuple(draw(strategy) for _ in range(rank))

    sizes = each_axis(st.sampled_from([1, 2, 3, 6, 7, 8, 9, 17, 30]))
    window = each_axis(st.sampled_from([1, 2, 3, 3, 4, 5, 7, 9]))
    pairs = [(draw(st.integers(-(n // 2), 9)), draw(st.integers(-(n // 2), 9))) for n in sizes]
    options = dict(
        strides=each_axis(st.sampled_from([1, 1, 2, 2, 3, 5])),
        dilation=each_axis(st.sampled_from([1, 1, 1, 2, 3])),
        padding=draw(st.sampled_from(["SAME", "VALID", pairs])),
        channel_axis=draw(st.sampled_from([-1, 1])),
    )
    batch, channels = draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 4, 6, 16, 21, 40, 66]))
    shape = (batch, channels, *sizes) if options["channel_axis"] == 1 else (batch, *sizes, channels)
    dtype, has_bias = draw(st.sampled_from(DTYPES)), draw(st.booleans())
    arrays = depthwise_arrays(rng, shape, window, dtype, options["channel_axis"], has_bias)
    wanted = draw(st.sets(st.sampled_from([*arrays]), min_size=1))
    with on(name) as backend:
        compare_depthwise(backend, rng, arrays, sorted(wanted), **options)


LARGE = [
    ("cpu", (4, 64, 66, 128), 3, "streams several_steps -channel_parts"),
    ("cpu", (2, 4, 4, 1000), 5, "channel_parts"),
    ("simulator-small", (6, 20, 30, 12), 3, "fetches_whole_patch several_steps pairs"),
    ("simulator-small", (6, 21, 21, 67), 7, "-fetches_whole_patch several_steps channel_parts"),
    ("simulator-small", (6, 20, 30, 12), 9, "-holds_window several_steps"),
    ("cuda", (128, 28, 28, 66), 3, "fetches_whole_patch several_steps pairs"),
    ("cuda", (32, 22, 21, 70), 9, "-holds_window pairs"),
    ("cuda", (128, 14, 14, 384), 7, "-fetches_whole_patch several_steps channel_parts"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape", "window", "words"), LARGE)
def test_the_regimes_of_large_arrays(rng, name, shape, window, words):
    arrays = depthwise_arrays(rng, shape, (window, window))
    device = (SIMULATED | dict(cpu=CPU, cuda=NVIDIA_GPU))[name]
    step = jax.grad(lambda arrays: jaxmps.depthwise_conv(**arrays).sum())
    assert_regime(launches_of(device, step, arrays), f"depthwise_backward {words}")
    if name.partition("-")[0] not in BACKENDS:
        pytest.skip(f"{name} is not among the backends")
    with on(name) as backend:
        compare_depthwise(backend, rng, arrays)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16", "float32", "float32"),
        ("float16", "float64", "float32"),
        ("float32", "bfloat16", "bfloat16"),
        ("bfloat16", "bfloat16", "float16"),
    ],
    ids=str,
)
def test_mixed_types(backend, rng, dtypes):
    pairs = zip(depthwise_arrays(rng, (2, 6, 7, 8), (3, 3)).items(), dtypes, strict=True)
    compare_depthwise(
        backend, rng, {name: x.astype(jnp.dtype(dtype)) for (name, x), dtype in pairs}
    )


@pytest.mark.parametrize("wanted", ["x", "weights", "bias"])
def test_one_gradient_alone(kernel_backend, rng, wanted):
    compare_depthwise(kernel_backend, rng, depthwise_arrays(rng, (3, 9, 10, 8), (3, 3)), [wanted])


@each_device
@pytest.mark.parametrize(
    ("wanted", "buffers"),
    [(0, {"dy", "weights", "dx"}), (1, {"dy", "x", "partials"}), (2, {"dy", "partials"})],
)
def test_unwanted_gradients_are_skipped(device, rng, wanted, buffers):
    arrays = depthwise_arrays(rng, (3, 9, 10, 8), (7, 7)).values()
    gradient = jax.grad(lambda *arrays: jaxmps.depthwise_conv(*arrays).sum(), wanted)
    launches = launches_of(device, gradient, *arrays)
    (backward,) = (launch for launch in launches if launch.kernel == "depthwise_backward")
    assert {name for name, _ in backward.reads + backward.writes} == buffers


@pytest.mark.slow
def test_the_gradients_of_a_million_bfloat16_positions(kernel_backend, rng):
    """Every term is positive, so a plain float32 sum would lose the fourth digit."""
    shape = (16, 256, 256, 2)
    arrays = depthwise_arrays(rng, shape, (3, 3)) | dict(x=normal(rng, shape, "bfloat16", mean=5))
    compare_depthwise(kernel_backend, rng, arrays, dy=normal(rng, shape, "bfloat16", mean=5))


@pytest.mark.parametrize(
    ("window", "options"),
    [
        (3, {}),
        (7, {}),
        (9, dict(dilation=(1, 2))),
        (5, dict(strides=2)),
        (3, dict(strides=2, padding="VALID")),
    ],
)
def test_a_nan_in_x_reaches_only_the_windows_that_hold_it(kernel_backend, rng, window, options):
    """Each channel has one, in a corner, at an edge or inside. The last row may be in no window."""
    arrays = depthwise_arrays(rng, (9, 10, 14, 12), (window, window))
    arrays["x"][1, [0, 9, 4, 5], [0, 13, 13, 6], range(4)] = np.nan
    compare_depthwise(kernel_backend, rng, arrays, **options)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_nan_in_dy_reaches_only_the_pixels_of_its_window(backend, rng, stride):
    dy = normal(rng, (2, 12 // stride, 18 // stride, 4))
    dy[1, [0, 2, 3], [0, 4, 8], range(3)] = np.nan
    arrays = depthwise_arrays(rng, (2, 12, 18, 4), (3, 3))
    compare_depthwise(backend, rng, arrays, ["x", "bias"], dy, strides=stride)


@pytest.mark.parametrize("mapped", [["x"], ["weights", "bias"], ["x", "weights", "bias"]], ids=str)
def test_gradients_for_each_example_or_member(kernel_backend, rng, mapped):
    """However many there are, each pass is one call."""
    members = [depthwise_arrays(rng, (2, 6, 9, 8), (3, 3)) for _ in range(3)]
    members = [members[0] | {name: own[name] for name in mapped} for own in members]
    stacked = members[0] | {name: np.stack([own[name] for own in members]) for name in mapped}
    dy = normal(rng, (3, 2, 6, 9, 8))
    both = value_and_vjp(functools.partial(jaxmps.depthwise_conv, backend=kernel_backend))
    axes = {name: 0 if name in mapped else None for name in stacked}, 0
    _, found = run(jax.vmap(both, axes), stacked, dy, backend=kernel_backend, calls=2)
    for index, own in enumerate(members):
        expected = oracle.depthwise_conv(**wide(own))[1](wide(dy[index]))
        assert_gradients({k: v[index] for k, v in found.items()}, expected, own, "float32")
    each = jax.vmap(value_and_vjp(jaxmps.depthwise_conv), axes)
    assert len(plans_of(CPU, each, stacked, dy)) == 2


@each_device
def test_examples_under_vmap_are_one_batch(device, rng):
    x, weights, bias = depthwise_arrays(rng, (5, 6, 9, 8), (3, 3)).values()

    def loss(weights):
        return jax.vmap(lambda x: jaxmps.depthwise_conv(x[None], weights, bias))(x).sum()

    assert {items for _, items in plans_of(device, jax.value_and_grad(loss), weights)} == {1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(x=np.ones((5, 4))), r"x must have a batch axis.*got shape \(5, 4\)"),
        (dict(x=np.ones((1, 5, 5, 5, 4))), "one or two spatial axes"),
        (dict(weights=np.ones((3, 3, 4))), r"weights must have shape \(window rows.*, 1, 4\)"),
        (dict(weights=np.ones((3, 3, 1, 8))), r"got \(3, 3, 1, 8\)"),
        (dict(weights=np.ones((0, 3, 1, 4))), "weights must have shape"),
        (dict(bias=np.ones(3)), r"bias must have shape \(4,\); got \(3,\)"),
        (dict(strides=0), "strides must be an integer from 1"),
        (dict(strides=(1, 1, 1)), "each of the 2 spatial axes"),
        (dict(dilation=1.5), "dilation must be a Python integer"),
        (dict(padding="CIRCULAR"), "padding must be 'SAME', 'VALID' or a"),
        (dict(padding=(1, 1)), r"pair for each of the 2 spatial axes; got \(1, 1\)"),
        (dict(padding=[(-4, -2), (0, 0)]), "negative padding may remove at most the 5 pixels"),
        (dict(padding=[(2**31, 0), (0, 0)]), "must be at most 1073741824 long"),
        (dict(channel_axis=2), "channel_axis must be -1 or 1; got 2"),
    ],
)
def test_errors(rng, changes, message):
    with pytest.raises((ValueError, TypeError), match=f"jaxmps.depthwise_conv: .*{message}"):
        jaxmps.depthwise_conv(**depthwise_arrays(rng, (2, 5, 5, 4), (3, 3)) | changes)
