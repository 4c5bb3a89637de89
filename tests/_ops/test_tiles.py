"""Norms whose threadgroups hold their tiles, and may reduce across threadgroups.

The simulator runs one threadgroup at a time, so there every such reduction reaches its spin limit
and recomputes the missing sums.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import jax
import numpy as np
import oracle
import pytest
from cases import ACTIVATIONS, check_norm
from harness import BACKENDS, DTYPES, assert_close, normal, on, run, wide
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import assert_regime, launches_of, with_gradient

import jaxmps
from jaxmps._backends.cuda import Cuda
from jaxmps._plan.device import ANY_NVIDIA_GPU, APPLE_GPU, NVIDIA_GPU, Setting, nvidia_gpu
from jaxmps._plan.geometry.tiles import Load, choose_tiling, tilings
from jaxmps._plan.geometry.walk import Extent

needs_cuda = pytest.mark.skipif("cuda" not in BACKENDS, reason="needs an NVIDIA GPU")


@pytest.fixture(params=[name for name in BACKENDS if name in ("simulator", "cuda")])
def tile_backend(request):
    with on(request.param) as name:
        yield name


@contextlib.contextmanager
def choosing(choose):
    """Gives a list of the tilings that were used. `choose` gets all the possible ones."""
    used = []

    def choose_tiling(*arguments):
        used.append(choose([*tilings(*arguments)]))
        return used[-1]

    with mock.patch("jaxmps._ops.norm.channel_launches.choose_tiling", choose_tiling):
        yield used


def with_members(count):
    return choosing(lambda found: min(found, key=lambda tiling: abs(tiling.members - count)))


# A shape, its channel axis, and a number of groups.
SHAPES = {
    "columns": ((2, 9, 11, 32), -1, 4),
    "a short last tile": ((2, 7, 5, 88), -1, 11),
    "groups across tiles": ((2, 6, 6, 40), -1, 2),
    "folded rows": ((2, 24, 10, 3), -1, 1),
    "planes": ((2, 6, 20, 12), 1, 2),
    "short runs": ((12, 8, 3, 3), 1, 1),
    "a middle axis": ((2, 5, 6, 16), 2, 3),
}


@pytest.mark.parametrize("members", [1, 6])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(tile_backend, name, members):
    shape, axis, groups = SHAPES[name]
    norms = ["batch"] if name == "short runs" else ["batch", "group"]
    with with_members(members) as used:
        for norm in norms:
            check_norm(tile_backend, norm, shape, channel_axis=axis, groups=groups)
    assert {tiling.load.is_forward for tiling in used} == {False, True}
    assert any((tiling.members > 1) == (members > 1) for tiling in used)


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((3, 3, 3, 1392), 8, "bfloat16"),
        ((3, 3, 5, 696), 4, "float32"),
        ((2, 3, 3, 1024), 1, "float16"),
        ((2, 2, 3, 1740), 6, "float32"),
    ],
)
@pytest.mark.parametrize("activation", [None, "silu", "relu"])
def test_a_wide_tile_holds_whole_groups(tile_backend, shape, groups, dtype, activation):
    options = dict(activation=activation, residual_dtype=dtype if activation == "relu" else None)
    with choosing(lambda found: max(found, key=lambda t: (t.walk.across, -t.members))) as used:
        check_norm(tile_backend, "group", shape, dtype, groups=groups, **options)
    assert {tiling.load.is_forward for tiling in used} == {False, True}
    assert all(tiling.walk.across > 64 and tiling.cluster_tiles == 1 for tiling in used)


def test_wide_groups_of_few_pixels_stay_in_one_threadgroup():
    norm = with_gradient(lambda x: jaxmps.group_norm(x, num_groups=8))
    launches = launches_of(NVIDIA_GPU, norm, jax.ShapeDtypeStruct((2048, 3, 3, 1392), "float32"))
    for kernel in ("norm_tiles", "norm_tiles_backward"):
        assert_regime(launches, f"{kernel} -reduces_across_threadgroups")


@settings(max_examples=25)
@given(
    st.sampled_from([name for name in SHAPES if name != "short runs"]),
    st.sampled_from(["batch", "instance", "group"]),
    st.sampled_from(DTYPES),
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
    st.integers(0, 10_000),
)
def test_any_tiling(tile_backend, name, norm, dtype, activation, has_residual, seed):
    shape, axis, groups = SHAPES[name]
    options = dict(activation=activation, residual_dtype=dtype if has_residual else None, seed=seed)
    with choosing(lambda found: found[seed % len(found)]) as used:
        check_norm(tile_backend, norm, shape, dtype, channel_axis=axis, groups=groups, **options)
    assert used


@pytest.mark.parametrize("members", [1, 6])
@pytest.mark.parametrize("name", ["groups across tiles", "folded rows", "planes"])
def test_a_shift(tile_backend, name, members):
    shape, axis, groups = SHAPES[name]
    shift = tuple(n if i in (0, axis % 4) else 1 for i, n in enumerate(shape))
    with with_members(members) as used:
        check_norm(
            tile_backend, "group", shape, channel_axis=axis, groups=groups, shift_shape=shift
        )
    assert used[0].load.is_shifted


@pytest.mark.parametrize("axis", [1, -1])
def test_hard_channels_reach_every_member_and_no_other_channel(tile_backend, rng, axis):
    """A NaN with every bit set is what a blank exchange buffer holds."""
    x = normal(rng, (640, 8))
    x[:, 0] += 1e4
    x[:, 1] *= 1e18
    x[:, 2] = 3e38
    x[77, 3] = np.uint32(0xFFFFFFFF).view(np.float32)
    x[600, 4] = np.inf
    x = np.moveaxis(x.reshape(4, 160, 8), 2, axis).copy()
    with with_members(8) as used:
        y, moments = run(
            lambda x: jaxmps.batch_norm(x, channel_axis=axis, backend=tile_backend),
            x,
            backend=tile_backend,
        )
    assert used[0].members > 1
    y, finite = np.moveaxis(y, axis, 0), [0, 1, 2, 5, 6, 7]
    expected = oracle.Norm(wide(x.take(finite, axis)), channel_axis=axis)
    assert np.isnan(y[3:5]).all()
    assert_close(moments.variance[0], expected.variance[0, 0])
    assert_close(y[finite[1:]], np.moveaxis(expected.y, axis, 0)[1:])


def kernels_on(device, shape, dtype="bfloat16"):
    x = jax.ShapeDtypeStruct(shape, dtype)
    return launches_of(device, with_gradient(jaxmps.instance_norm), x)


def test_only_a_device_that_can_wait_reduces_across_threadgroups():
    large, small = (64, 128, 128, 64), (4096, 8, 8, 32)
    for kernel in ("norm_tiles", "norm_tiles_backward"):
        assert_regime(kernels_on(NVIDIA_GPU, large), f"{kernel} reduces_across_threadgroups")
        assert_regime(kernels_on(ANY_NVIDIA_GPU, small), f"{kernel} -reduces_across_threadgroups")
    for device, shape in [(ANY_NVIDIA_GPU, large), (APPLE_GPU, large), (APPLE_GPU, small)]:
        assert not any("tiling" in launch.params for launch in kernels_on(device, shape))


@settings(max_examples=60)
@given(
    st.sampled_from([(132, 227), (108, 163), (40, 64), (4, 99)]),
    st.sampled_from([1, 49, 4096, 50176]),
    st.sampled_from([3, 32, 320]),
    st.sampled_from([1, 49, 3136]),
    st.sampled_from([(2,), (2, 2), (4, 4)]),
)
def test_a_cluster_fits_the_device_twice(gpu, outer, planes, inner, element_bytes):
    device = nvidia_gpu(gpu[0], gpu[1] << 10)
    setting, extent = Setting(device, np.dtype("float32"), 16), Extent(outer, planes, inner)
    if tiling := choose_tiling(setting, extent, 16 // element_bytes[0], Load(element_bytes, 1)):
        cluster_bytes = 4 * tiling.members * tiling.threadgroup_reals
        assert 2 * cluster_bytes <= gpu[0] * (gpu[1] + 1 << 10)
        assert tiling.members * tiling.clusters >= tiling.grid.threadgroups
        held = tiling.grid.threadgroups * tiling.walk.threads * tiling.walk.slice_steps
        assert held * tiling.walk.pack_elements >= math.prod(extent)


@needs_cuda
@pytest.mark.parametrize(
    ("norm", "shape", "axis", "dtype"),
    [
        ("instance", (12, 128, 128, 64), -1, "bfloat16"),
        ("group", (8, 64, 64, 320), -1, "float32"),
        ("batch", (64, 14, 14, 512), -1, "bfloat16"),
        ("batch", (64, 32, 56, 56), 1, "float32"),
    ],
)
def test_more_threadgroups_than_run_at_once(norm, shape, axis, dtype):
    with (
        on("cuda"),
        mock.patch("jaxmps._ops.norm.channel_launches.choose_tiling", wraps=choose_tiling) as f,
    ):
        check_norm("cuda", norm, shape, dtype, channel_axis=axis, groups=32, activation="silu")
    assert all(choose_tiling(*call.args).members > 1 for call in f.call_args_list)


@needs_cuda
def test_a_cluster_larger_than_the_gpu_still_ends():
    """As if most of the GPU were taken by other work."""
    imagined = nvidia_gpu(4000, 99 << 10)
    with (
        on("cuda"),
        mock.patch.object(
            Cuda, "tailored", lambda self: dataclasses.replace(self, device=imagined)
        ),
        choosing(
            lambda found: max(found, key=lambda t: t.members * (t.per_multiprocessor == 3))
        ) as used,
    ):
        check_norm("cuda", "instance", (1, 512, 512, 32))
    assert min(tiling.members for tiling in used) > 2 * NVIDIA_GPU.resident_threadgroups
