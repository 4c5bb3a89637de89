"""Builds the cpu backend for arm64, as on a Mac, and runs it under qemu."""

from cases import SOFTMAX, check_loss, check_norm

from apple.neon import QEMU, TARGET, emulated_cpu_backend
from apple.representative import CASES, check_remaining_kernels
from apple.tools import HERE, RUNTIME, run


def test_every_kernel_agrees_with_the_oracle():
    with emulated_cpu_backend() as server:
        for check in CASES:
            check("cpu")
        check_norm("cpu", "batch", (3, 5, 4, 24), "float64", activation="silu")
        check_loss("cpu", SOFTMAX, (9, 72), "float64", indices=True)
        check_remaining_kernels("cpu", server.kernels_run)


def test_faults_and_fibers(tmp_path):
    sources = [HERE / "fault_driver.cc", RUNTIME / "host/fault.cc", RUNTIME / "host/fiber.cc"]
    program = tmp_path / "driver"
    run("clang++-19", "-target", TARGET, "-std=c++17", "-I", RUNTIME, *sources, "-o", program)
    trap, division, *overflows, recursion, zeroed = run(*QEMU, program).splitlines()
    assert trap == "trap runs into undefined behaviour"
    assert division == "division gives 0"
    assert len(overflows) == 2 and all(line.endswith("overflows its stack") for line in overflows)
    # It needs far more stack than makecontext was given.
    assert (recursion, zeroed) == ("recursion gives 200", "16384 bytes zeroed")
