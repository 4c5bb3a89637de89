"""Geometry, with no kernel run: every element is visited once, within the device's limits."""

import itertools
import math

import numpy as np
import pytest
from harness import SIMULATED
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmps._msl.variants import VARIANTS, Layout
from jaxmps._plan.builder import gather
from jaxmps._plan.device import APPLE_GPU, NVIDIA_GPU, REDUCED_REALS, Device, Setting
from jaxmps._plan.geometry.choice import choose_walk, whole_plane_walk
from jaxmps._plan.geometry.classes import ClassGeometry
from jaxmps._plan.geometry.walk import MAX_CHAIN, Extent, Purpose, axis_blocks, summing_extent

FLOAT = np.dtype("float32")
DEVICES = [NVIDIA_GPU, *SIMULATED.values()]

SETTINGS = st.builds(
    Setting,
    st.sampled_from(DEVICES),
    st.sampled_from([FLOAT, np.dtype("float64")]),
    st.sampled_from([1, 3, 4096]),
)
PACK_SIZES = st.sampled_from([4, 8])
SIZES = st.sampled_from([1, 2, 3, 8, 21, 64, 100, 128, 129, 1000, 1024, 4097, 50257, 2**20])


def extents(outer, planes, inner):
    return st.builds(Extent, outer, planes, inner, st.just(1))


def assert_fits(setting, grid, threadgroup_reals):
    device = setting.device
    assert grid.variant in VARIANTS["cpu" if device.is_cpu else "gpu"]
    assert grid.threads <= device.max_threads
    assert device.is_cpu or threadgroup_reals * setting.real.itemsize <= device.threadgroup_bytes


def offsets_in_tile(walk):
    """For each thread side by side, where its pack's elements lie."""
    cells = np.arange(walk.tile_size)
    if walk.variant.layout is Layout.STRIDED:
        return cells.reshape(walk.pack_elements, walk.across).T
    return cells.reshape(walk.across, walk.pack_elements)


def visits(walk):
    """How often each element of a block is visited, by the meaning that walk.h gives the fields."""
    p, counts = walk.params, np.zeros(walk.params["size"], int)
    cells = offsets_in_tile(walk).ravel()
    places = itertools.product(range(p["slices"]), range(p["tiles"]), range(p["down"]))
    for (number, tile, y), step in itertools.product(places, range(p["slice_steps"])):
        along, line = divmod(number, p["lines"])
        travelled = along * p["slice_pitch"] + step * p["step_pitch"]
        if not walk.planar:
            columns = tile * walk.tile_size + cells
            found = travelled + y * p["row"] + columns[columns < p["row"]]
        elif (plane := tile * p["down"] + y) >= p["planes"]:
            continue
        elif p["along_runs"]:
            within = travelled + cells
            found = line * p["row"] + plane * p["inner"] + within[within < p["inner"]]
        else:
            within = line * walk.tile_size + cells
            found = travelled + plane * p["inner"] + within[within < p["inner"]]
        counts[found[found < p["size"]]] += 1
    return counts


@settings(max_examples=150)
@given(
    SETTINGS,
    extents(st.sampled_from([1, 2, 7, 70, 300]), st.integers(1, 20), st.integers(1, 70))
    | extents(st.integers(1, 2), st.integers(1, 3), st.integers(500, 9000)),
    PACK_SIZES,
    st.sampled_from(Purpose),
)
def test_every_element_is_visited_once(setting, extent, pack_size, purpose):
    counts = visits(choose_walk(setting, extent, pack_size, purpose))
    assert counts.size == math.prod(extent) and (counts == 1).all()


@settings(max_examples=400)
@given(SETTINGS, extents(SIZES, SIZES, SIZES), PACK_SIZES)
def test_a_reduction_fits_the_device_and_keeps_its_chains_short(setting, extent, pack_size):
    walk = choose_walk(setting, extent, pack_size, Purpose.REDUCE)
    assert_fits(setting, walk.grid, walk.threadgroup_reals(4))
    assert walk.slice_steps <= MAX_CHAIN
    grid, _ = gather(setting, walk.partials_shape)
    assert_fits(setting, grid, REDUCED_REALS * grid.threads)
    if whole := whole_plane_walk(setting, extent, pack_size):
        assert_fits(setting, whole.grid, whole.threadgroup_reals(4))
        assert whole.slices == 1 and whole.slice_steps <= MAX_CHAIN


@settings(max_examples=400)
@given(SETTINGS, SIZES, SIZES, st.sampled_from([1, 1, 5, 4096]), st.sampled_from([2, 4, 8]))
def test_a_loss_fits_the_device(setting, outer, classes, inner, element_bytes):
    geometry = ClassGeometry(setting, outer, classes, inner, element_bytes, pack_size=8)
    for walk, reduces in [(geometry.forward_walk(), True), (geometry.backward_walk(), False)]:
        assert_fits(setting, walk.grid, geometry.threadgroup_reals(walk, reduces))


@pytest.mark.parametrize("resident", [40, 528, 4000])
def test_a_reduction_fills_the_device_once(resident):
    device = Device("GPU", 256, 32 << 10, resident, has_float64=False)
    walk = choose_walk(Setting(device, FLOAT), Extent(1, 4, 2**23), 4, Purpose.REDUCE)
    shortest = 4 * 2**23 // (16 * walk.tile_size)  # threadgroups, at the fewest steps worth taking
    assert 0.9 * min(resident, shortest) <= walk.grid.threadgroups <= max(resident, 128)


def test_apples_limits():
    assert APPLE_GPU.max_threads <= 256 and APPLE_GPU.threadgroup_bytes <= 16 << 10


def test_broadcast_blocks():
    full = (2, 3, 4, 5, 6)
    assert axis_blocks((3, 4, 1, 1), full) == [(False, 30), (True, 12), (False, 2)]
    assert summing_extent((3, 4, 1, 1), full) == Extent(outer=2, planes=12, inner=30)
    assert summing_extent((2, 1, 1, 1, 6), full) == Extent(outer=60, planes=6, inner=1, blocks=2)
