"""What a GPU forgives or leaves undefined must be named, and not become a wrong number."""

import subprocess
import sys
from pathlib import Path

import harness
import jax
import numpy as np
import pytest

import jaxmps

X = np.random.default_rng(2).normal(size=(2, 8, 8)).astype(np.float32)

# Each SIMD group squares the other's matrix. `fault` and `reach` are inputs, so it compiles once.
SQUARES = """threadgroup float tiles[128];
    const uint i = thread_position_in_grid.x, group = simdgroup_index_in_threadgroup;
    const long at = i + (long(reach[0]) << reach[1]);
    const float masked = x[at] * float(at < 0);
    simdgroup_float8x8 m;
    simdgroup_load(m, x + 64 * group + (fault == 1 ? 8 : fault == 2 ? i % 2 : 0));
    simdgroup_store(m, tiles + 64 * group, fault == 3 ? 9 : 8);
    if (fault != 4) threadgroup_barrier(mem_flags::mem_threadgroup);
    if (fault == 5 && i == 40) return;
    if (fault != 6 || i % 2) simdgroup_load(m, tiles + 64 * (1 - group));
    simdgroup_multiply(m, m, m);
    m.thread_elements() = m.thread_elements() + masked;
    m.thread_elements()[fault == 7 ? 2 : 1] *= 1;
    simdgroup_store(m, out + 64 * group);
"""


def squares(backend, fault=0, reach=(0, 0), threads=64):
    kernel = jaxmps.metal_kernel("squares", ["x", "fault", "reach"], ["out"], SQUARES)
    size = {"output_shapes": [X.shape], "grid": (threads, 1, 1), "threadgroup": (64, 1, 1)}
    inputs = [X, fault, np.int32(reach)]
    with harness.on(backend):
        return np.asarray(
            kernel(inputs=inputs, output_dtypes=[X.dtype], backend=backend, **size)[0]
        )


def reports(message):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


def test_without_a_fault(kernel_backend):
    other = X[::-1].astype(np.float64)
    harness.assert_close(squares(kernel_backend), other @ other)


def test_a_discarded_stray_read_leads_from_the_cpu_to_the_simulator():
    # Only an address that no process has is sure to fault on the cpu.
    with reports('not its own.* even if its value is discarded.* with backend="simulator"'):
        squares("cpu", reach=(1, 58))
    with reports(r"reads or writes past the end of 'x', at element 1\d\d of 128"):
        squares("simulator", reach=(128, 0))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, "past the end of 'x'"),
        (3, "past the end of threadgroup variable 'tiles'"),
        (4, "depends on the order in which threads run: a barrier is missing"),
    ],
)
def test_the_simulator_sees_into_loads_and_stores(fault, message):
    with reports(message):
        squares("simulator", fault)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 63}, r"without all 32 lanes.*\(line 6 of the source\)"),
        ({"fault": 5}, r"without all 32 lanes.*\(line 10 of the source\)"),
        ({"fault": 6}, r"without all 32 lanes.*\(line 10 of the source\)"),
        ({"fault": 2}, r"arguments that differ between lanes \(line 6 of the source\)"),
        ({"fault": 7}, r"indexes thread_elements\(\) beyond the two"),
    ],
)
def test_misuse_of_a_simd_matrix(backend, changes, message):
    with reports(f"custom_kernel_squares .*{message}"):
        squares(backend, **changes)


@pytest.mark.skipif("cuda" not in harness.BACKENDS, reason="needs an NVIDIA GPU")
def test_a_partial_simd_group_on_cuda():
    """In a process of its own, since a failed launch ends all use of the GPU."""
    tests = Path(__file__).parents[1]
    script = (
        f"import sys; sys.path += {[str(tests), str(tests / 'support')]}\n"
        "from _user_kernels.test_faults import squares\n"
        "squares('cuda', threads=63)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert result.returncode != 0
    assert "without all 32 lanes" in result.stdout + result.stderr


def test_a_race_between_any_two_simd_groups_is_found():
    source = """const uint group = simdgroup_index_in_threadgroup;
        if (group == a || group == b) simdgroup_store(simdgroup_float8x8(group), out);"""
    kernel = jaxmps.metal_kernel("race", ["a", "b"], ["out"], source)
    size = {"output_shapes": [(64,)], "grid": (128, 1, 1), "threadgroup": (128, 1, 1)}
    for pair in [[a, b] for a in range(4) for b in range(a)]:
        with harness.on("simulator"), reports("depends on the order in which threads run"):
            np.asarray(kernel(inputs=pair, output_dtypes=[X.dtype], backend="simulator", **size)[0])


# Each thread reads what another has written. `fault` is an input, so that it compiles once.
MIRROR = """threadgroup int shared[64];
    const uint i = thread_position_in_grid.x, own = thread_index_in_threadgroup;
    const bool is_last_group = threadgroup_position_in_grid.x + 1 == threadgroups_per_grid.x;
    if (fault != 3 || own != 9) shared[own] = x[i];
    const bool waits = fault != 1 && !(fault == 4 && is_last_group);
    if (waits) threadgroup_barrier(mem_flags::mem_threadgroup);
    const int seen = shared[63 - own];
    if (fault == 2) shared[own] = 0;
    atomic_fetch_add_explicit(y + i, seen, memory_order_relaxed);
"""


def test_a_race_is_an_error_on_the_cpu(cpu):
    kernel = jaxmps.metal_kernel("mirror", ["x", "fault"], ["y"], MIRROR, atomic_outputs=True)
    size = dict(output_shapes=[(640,)], grid=(640, 1, 1), threadgroup=(64, 1, 1), init_value=7)

    def mirrored(x, fault):
        return np.asarray(
            kernel(inputs=[x, fault], output_dtypes=["int32"], backend=cpu, **size)[0]
        )

    x = np.arange(640, dtype=np.int32)
    # A read before a write, a write before a read, no write, and a race in the last group alone.
    for given, fault in [(x, 1), (0 * x, 1), (x, 2), (x, 3), (x, 4)]:
        with reports("output 'y' of custom_kernel_mirror depends on the order in which threads"):
            mirrored(given, fault)
    # The check's own launches must add nothing.
    np.testing.assert_array_equal(mirrored(x, 0), 7 + x.reshape(10, 64)[:, ::-1].ravel())
