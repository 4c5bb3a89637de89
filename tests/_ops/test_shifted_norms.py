"""Group norm of x + shift, which `accelerate` asks for."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from cases import check_norm
from harness import assert_close, normal, run, wide
from jax.test_util import check_grads
from plans import each_device, launches_of

from jaxmps._ops.norm.channel_api import shifted_group_norm


def group_norm(x, shift, backend=None):
    return shifted_group_norm(x, shift=shift, num_groups=2, backend=backend)


@pytest.mark.parametrize(
    ("shape", "axis", "shift", "dtype", "options"),
    [
        ((3, 5, 7, 6), -1, (3, 1, 1, 6), "float32", dict(activation="silu", per_image=True)),
        ((2, 8, 6, 16), -1, (1, 1, 1, 16), "bfloat16", dict(residual_dtype="bfloat16")),
        (
            (2, 8, 4, 8),
            1,
            (2, 8, 1, 1),
            "float32",
            dict(activation="relu", residual_dtype="float32"),
        ),
        ((2, 9, 300), -1, (2, 1, 300), "float64", dict(groups=30)),
        ((2, 3, 40), 1, (2, 3, 1), "float32", dict(groups=3)),
        ((3, 9, 8), -1, (3, 1, 8), "float32", dict(wanted=["shift"])),
        ((2, 3, 130), -1, (2, 1, 130), "float32", dict(groups=2)),  # added first: large groups
        ((64, 4, 3), 1, (1, 4, 1), "float32", {}),  # added first: taken as rows
    ],
)
def test_values_and_gradients(backend, shape, axis, shift, dtype, options):
    check_norm(backend, "group", shape, dtype, channel_axis=axis, shift_shape=shift, **options)


@each_device
def test_the_kernels_get_the_shift(device):
    types = [jax.ShapeDtypeStruct(s, "float32") for s in [(8, 32, 32, 64), (8, 64)]]
    launches = launches_of(device, group_norm, *types)
    readers = [launch.kernel for launch in launches if "shift" in dict(launch.reads)]
    assert readers == ["norm_tiles" if device.tile_bytes else "norm_shift_pool"]


def test_a_huge_spread_and_a_shift_that_is_not_finite(backend, rng):
    x, shift = normal(rng, (3, 512, 8)), normal(rng, (3, 8))
    x[0] *= 3e18
    shift[1] *= 3e18
    shift[2, 0] = np.inf
    y = run(partial(group_norm, backend=backend), x, shift, backend=backend)
    assert np.isnan(y[2, :, :4]).all()
    expected = oracle.Norm(wide(x) + np.nan_to_num(wide(shift), posinf=0)[:, None], groups=2).y
    assert_close(y[:2], expected[:2])
    assert_close(y[2, :, 4:], expected[2, :, 4:])


def test_higher_derivatives(x64, native_backend, rng):
    arrays = normal(rng, (2, 5, 4), "float64"), normal(rng, (2, 4), "float64")
    check_grads(jax.jit(partial(group_norm, backend=native_backend)), arrays, order=2)
