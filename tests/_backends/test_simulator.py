"""The simulator must catch each kind of faulty kernel, and pass the corrected one."""

import platform

import harness
import jax
import numpy as np
import pytest
from apple.representative import CASES
from cases import SOFTMAX, check_loss, check_norm

import jaxmps
from jaxmps._backends.ffi import SIMULATOR
from jaxmps._jax.call import Call
from jaxmps._jax.operation import Target
from jaxmps._user_kernels.call import add_launch
from jaxmps._user_kernels.entries import load
from jaxmps._user_kernels.source import Definition, Input, Output

X = np.arange(70, dtype=np.float32) ** 2


@pytest.fixture(autouse=True)
def on_cpu():
    with harness.on("simulator"):
        yield


def simulate(source, fault, threads=70, **options):
    """`fault` is an input, so that one compiled kernel is both the faulty and the corrected one."""
    body = "const uint i = thread_position_in_grid.x;\n" + source
    atomic = "atomic_fetch" in source and "threadgroup" not in source
    kernel = jaxmps.metal_kernel("suspect", ["x", "fault"], ["out"], body, atomic_outputs=atomic)
    (out,) = kernel(
        inputs=[X, fault],
        output_shapes=[X.shape],
        output_dtypes=[X.dtype],
        grid=(threads, 1, 1),
        threadgroup=(128, 1, 1),
        backend="simulator",
        **options,
    )
    return np.asarray(out)


def reports(message):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


REVERSE = """threadgroup float tile[70];
    if (fault == 2) { tile[i] = 0; threadgroup_barrier(mem_flags::mem_threadgroup); }
    if (fault == 4 && i == 33) return;
    if (fault != 3 || i != 5) tile[i] = x[i];
    if (fault == 5) tile[i + 1] = 0;
    if (fault == 6) simdgroup_barrier(mem_flags::mem_threadgroup);
    else if (fault == 7 && i < 40) threadgroup_barrier(mem_flags::mem_threadgroup);
    else if (fault != 1 && fault != 2) threadgroup_barrier(mem_flags::mem_threadgroup);
    out[i] = tile[69 - i];
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, "depends on the order in which threads run: a barrier is missing"),
        (2, "depends on the order in which threads run: a barrier is missing"),
        (3, "element 64 of output 'out' depends on a read of unwritten threadgroup memory"),
        (
            4,
            "only some .* barrier: thread 0 waits at line 9 of the source while thread 33 has fini",
        ),
        (5, "writes past the end of threadgroup variable 'tile', at byte 28[0-3] of 280"),
        (6, "a barrier is missing"),
        (7, "only some .* barrier: thread 0 waits at line 8 .* thread 40 waits at line 9"),
    ],
)
def test_threadgroup_faults(fault, message):
    with reports(message):
        simulate(REVERSE, fault)
    np.testing.assert_array_equal(simulate(REVERSE, 0), X[::-1])


def test_unwritten_output():
    source = "out[long(i) + fault] = x[i];"
    with reports("element 69 of output 'out' is never written"):
        simulate(source, 0, threads=69)
    np.testing.assert_array_equal(simulate(source, 0, threads=69, init_value=69**2), X)


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (1, "writes past the end of 'out', at element 70 of 70"),
        (3, "writes past the end of 'out', at element 72 of 70"),
        (2**31 - 1, "writes past the end of 'out', at element 21474"),
        (-1, "writes before the start of 'out', at element -1 of 70"),
        (-(10**6), "writes before the start of 'out', at element -(99|1000000)"),
    ],
)
def test_write_outside_a_buffer(shift, message):
    source = "out[long(i) + fault] = x[i];"
    with reports(message):
        simulate(source, shift)
    np.testing.assert_array_equal(simulate(source, 0), X)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, "element 69 of output 'out' depends on .* memory outside a buffer"),
        (500, "reads or writes past the end of 'x'"),
        pytest.param(
            -1,
            "divides an integer by zero",
            marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps"),
        ),
        (-2, "accesses memory that is not its own"),
        (-3, "element 0 of output 'out' depends on the order"),
        (-4, "runs into undefined behaviour"),
    ],
)
def test_other_faults_leave_the_process_running(fault, message):
    source = """
        out[i] = x[i + max(fault, 0)] + int(x[0]) / (fault + 1);
        if (fault == -2) *(device float*)ulong(64 + 4 * i) = 1;
        if (fault == -3) out[0] = i;
        if (fault == -4) __builtin_trap();
    """
    with reports(message):
        simulate(source, fault)
    np.testing.assert_array_equal(simulate(source, 0), X)


def test_float_atomics_may_depend_on_order_but_not_overrun():
    source = "atomic_fetch_add_explicit(&out[fault], 1 / (1 + x[i]), memory_order_relaxed);"
    total = (1 / (1 + X.astype(np.float64))).sum()
    harness.assert_close(simulate(source, 69, init_value=0), np.append(np.zeros(69), total))
    with reports("writes past the end of 'out', at element 70"):
        simulate(source, 70, init_value=0)
    with reports("element 0 of output 'out'"):
        simulate(source, 0)


def test_simd_groups_are_32_wide_and_inactive_lanes_are_poison():
    source = "out[i] = simd_sum(x[i]) + simd_shuffle(x[i], fault);"
    groups = np.split(X, [32, 64])
    expected = np.concatenate([np.full(len(g), g.sum() + g[5]) for g in groups])
    np.testing.assert_array_equal(simulate(source, 5), expected)
    with reports("element 64 of output 'out' .* a shuffle from an inactive lane"):
        simulate(source, 6)


def test_too_much_threadgroup_memory():
    with reports("32772 bytes of threadgroup memory, and the limit is 32 KiB"):
        simulate("threadgroup float a[8192], b; out[i] = a[0] + b;", 0)


def test_read_of_unwritten_scratch():
    source = "const uint i = thread_position_in_grid.x; to[i] = max(from[69 - i], 0.0f);"
    inputs, outputs = (Input("from", "float32", 1, False),), (Output("to", "float32"),)
    reverse = Definition("reverse", source, "", inputs, outputs)

    def two_launches(x, written):
        load(SIMULATOR, reverse.encoded)
        plan = Call(Target(SIMULATOR), "float32")
        scratch, out = plan.scratch("middle", x.shape), plan.output("out", x.shape)
        buffers = {"from": plan.operand("x", x), "to": scratch}
        add_launch(plan, reverse, buffers, (written, 1, 1), (32, 1, 1))
        add_launch(plan, reverse, {"from": scratch, "to": out}, (70, 1, 1), (32, 1, 1))
        return plan.run(out)

    two_launches = jax.jit(two_launches, static_argnums=1)
    with reports("element 0 of output 'out' depends on a read of unwritten scratch"):
        np.asarray(two_launches(X, 69))
    np.testing.assert_array_equal(two_launches(X, 70), X)


@pytest.mark.parametrize("device", ["simulator-cpu", "simulator-small"])
def test_any_devices_plans(device):
    """Apple's and NVIDIA's get the operations' whole suite."""
    with harness.on(device) as backend:
        for check in CASES:
            check(backend)
        check_norm(backend, "instance", (2, 3, 700), "float64", channel_axis=1, activation="silu")
        check_loss(backend, SOFTMAX, (70, 128), "float64", indices=True)


@pytest.mark.parametrize(
    ("device", "threads"),
    [("simulator", 1024), ("simulator-apple", 256), ("simulator-small", 64), ("simulator-cpu", 1)],
)
def test_the_device_shapes_what_is_simulated(device, threads):
    with harness.on(device) as backend:
        norm = jax.jit(lambda x: jaxmps.instance_norm(x, channel_axis=1, backend=backend))
        (plan,) = harness.plans_in(norm.lower(np.ones((1, 2, 32767), np.float32)).as_text())
    assert int(plan.split(" launch ")[1].split()[5]) == threads
