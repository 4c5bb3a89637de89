"""Builds the cpu backend for arm64, as on a Mac, and runs it under qemu."""

import collections
import re

from cases import SOFTMAX, check_loss, check_norm

from apple.neon import QEMU, TARGET, build, emulated_cpu_backend
from apple.representative import CASES, check_remaining_kernels
from apple.tools import HERE, RUNTIME, run


def test_every_kernel_agrees_with_the_oracle():
    with emulated_cpu_backend() as server:
        for check in CASES:
            check("cpu")
        check_norm("cpu", "batch", (3, 5, 4, 24), "float64", activation="silu")
        check_loss("cpu", SOFTMAX, (9, 72), "float64", indices=True)
        check_remaining_kernels("cpu", server.kernels_run)


def float32_functions(pattern):
    """Returns the machine code of each function that matches, without its float64 copy."""
    listing = run(f"{TARGET}-objdump", "-d", "-C", "--no-show-raw-insn", build()[1])
    found = re.findall(rf"^\w+ <(.*{pattern}.*)>:\n((?:.+\n)+)", listing, re.MULTILINE)
    return {name: code for name, code in found if code.count(".4s") > code.count(".2d")}


def arithmetic_in(code, register):
    names = re.findall(rf"\t(fadd|fmul|fdiv|fmla|fmadd)\t{register}", code)
    return collections.Counter(name.replace("fmadd", "fmla") for name in names)


VECTOR, SCALAR = r"v\d+\.4s", r"s\d"
VECTOR_ON_STACK = re.compile(r"\t(?:ld|st)u?[rp]\tq.*\[sp")


def test_convolutions_and_pools_keep_vectors_of_sums_in_registers():
    convolutions, pools = map(float32_functions, ["compute_pass<", "pool_block<"])
    assert len(convolutions) >= 24 and len(pools) >= 9
    for name, code in (convolutions | pools).items():
        assert not VECTOR_ON_STACK.search(code), name
        assert not arithmetic_in(code, SCALAR).keys() & {"fadd", "fmla"}, name
    assert all(arithmetic_in(code, VECTOR)["fmla"] >= 8 for code in convolutions.values())


def test_activations_and_upsampling_are_vectorised():
    """An activation's scalar instructions are for a row's end, so each has a vector twin."""
    activations, upsamplings = map(float32_functions, ["run_activation_", "run_bilinear_"])
    assert len(activations) == len(upsamplings) == 2
    for code in activations.values():
        assert arithmetic_in(code, VECTOR) >= arithmetic_in(code, SCALAR)
    for code in upsamplings.values():
        assert arithmetic_in(code, VECTOR)["fmla"] and not arithmetic_in(code, SCALAR)["fmla"]
        assert not VECTOR_ON_STACK.search(code)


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
