"""Compiles the kernels with NVRTC, which needs no GPU."""

import functools
import importlib.util
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from harness import needs_nvrtc, plans_in
from plans import program_text

import jaxmps
from jaxmps._msl.installed import SOURCE_OF_KERNEL
from jaxmps._msl.variants import VARIANTS
from jaxmps._runtime.native import extension

pytestmark = [needs_nvrtc, pytest.mark.usefixtures("all_kernels")]

SOFTMAX = functools.partial(jaxmps.loss, kind="softmax_cross_entropy")

# Every layout, and options that the kernels' defaults leave out.
CASES = {
    "columns": (
        lambda x: jaxmps.group_norm(x, num_groups=2, activation="relu", residual=x),
        (4, 50, 16),
        "bfloat16",
    ),
    "planes": (
        lambda x: jaxmps.instance_norm(x, channel_axis=1, activation="gelu", mask=x[:, :1] > 0),
        (4, 3, 101),
        "float16",
    ),
    "rows": (lambda x: SOFTMAX(x, x), (4, 200), "float32"),
    "staged rows": (lambda x: SOFTMAX(x, jnp.zeros(4, "int32")), (4, 8), "float64"),
    "row norm": (lambda x: jaxmps.add_layer_norm(x, x, x[0])[0], (40, 96), "bfloat16"),
    "broadcast": (lambda x: jaxmps.divide(x, x[0], minimum=0), (4, 8), "float32"),
}


def lowered_for_cuda(function, shape, dtype):
    with jax.enable_x64(dtype == "float64"):
        both = jax.jit(jax.value_and_grad(lambda x: function(x).sum()))
        traced = both.trace(jax.ShapeDtypeStruct(shape, dtype))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def programs_in(text):
    return {program for plan in plans_in(text) for program in extension.program_texts("cuda", plan)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_compiles_to_machine_code(case, tmp_path):
    programs = programs_in(lowered_for_cuda(*CASES[case]))
    assert len(programs) >= 2
    for program in programs:
        assert before_the_wait(instructions_of(program, tmp_path)) == []


def test_the_oldest_architecture():
    """It takes the other side of every `#if` on the architecture."""
    oldest = min(extension.nvrtc_architectures())
    for program in programs_in(lowered_for_cuda(*CASES["rows"])):
        assert extension.compile_cubin(program, oldest).startswith(b"\x7fELF")


@pytest.mark.parametrize("kernel", SOURCE_OF_KERNEL)
def test_every_kernel_compiles_and_loads_nothing_before_its_wait(kernel, tmp_path):
    """As for a plan in which everything is shared and a result aliases an input."""
    variant = f"{VARIANTS['gpu'][1]};FIXED_SHARED={2**30 - 1};BUFFERS_OVERLAP=1"
    program = program_text("cuda", kernel, variant)
    assert before_the_wait(instructions_of(program, tmp_path)) == []


def test_only_large_layers_are_compiled_for_their_sizes():
    def programs(*shape):
        return programs_in(lowered_for_cuda(lambda x: jaxmps.multiply(x, x), shape, "bfloat16"))

    assert programs(64, 1024) == programs(96, 2048)
    assert programs(4096, 1024) != programs(8192, 1024)


def stack_bytes(cubin):
    """From its EIATTR_FRAME_SIZE record, which is a tag, a symbol's number and the size."""
    return struct.unpack_from("<I", cubin, cubin.index(b"\x04\x11\x08\x00") + 8)[0]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: jaxmps.multiply(x, x[:, :1, :]), (64, 33, 1000)),
        (lambda x: jaxmps.instance_norm(x), (16, 128, 128, 64)),
    ],
    ids=["broadcast", "tiles"],
)
def test_sizes_that_are_compiled_in_stay_off_the_stack(function, shape):
    programs = programs_in(lowered_for_cuda(function, shape, "bfloat16"))
    fixed = [program for program in programs if "#define FIXED_PARAMS" in program]
    assert {stack_bytes(extension.compile_cubin(program, 90)) for program in fixed} == {0}


@pytest.mark.parametrize(("side", "count"), [(128, 2), (127, 1)])
def test_a_backward_pass_with_narrow_loads_keeps_its_sizes_as_parameters(side, count):
    def both(x):
        y, pullback = jax.vjp(lambda x: jaxmps.instance_norm(x, channel_axis=1), x)
        return pullback(y)[0]

    programs = programs_in(lowered_for_cuda(both, (16, 16, side, side), "bfloat16"))
    assert sum("#define FIXED_PARAMS" in program for program in programs) == count


def test_a_compile_error_carries_the_log():
    with pytest.raises(RuntimeError, match="undefined"):
        extension.compile_cubin("void f() { g(); }", 90)


def instructions_of(program, folder):
    """The names of those in its machine code for Hopper, in order."""
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    folders = [path for root in roots for path in Path(root).glob("*/bin")]
    tool = shutil.which("nvdisasm", path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    (folder / "kernel.cubin").write_bytes(extension.compile_cubin(program, 90))
    listing = subprocess.check_output([tool, "--print-code", folder / "kernel.cubin"], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?([A-Z]\w*)", listing)


def before_the_wait(instructions):
    """Those that could touch device memory, or jump over the wait. LDC reads only parameters."""
    early = instructions[: instructions.index("ACQBULK")]
    return [name for name in early if re.match(r"LD(?!C)|ST|ATOM|RED|CCTL|BR|JM|CALL", name)]


def test_a_seeded_load_before_the_wait_is_found(tmp_path):
    program = """extern "C" __global__ void early(const volatile float* x, float* y) {
        const float value = *x;
        asm volatile("griddepcontrol.wait;" : : : "memory");
        *y = value; }"""
    assert before_the_wait(instructions_of(program, tmp_path)) == ["LDG"]


def test_only_a_launch_that_ours_follows_lets_it_start_early(tmp_path):
    plans = plans_in(lowered_for_cuda(lambda x: jaxmps.loss(x, x, kind="log"), (4, 200), "float32"))
    programs = max((extension.program_texts("cuda", plan) for plan in plans), key=len)
    lets_start = ["PREEXIT" in instructions_of(program, tmp_path) for program in programs]
    assert len(programs) > 1 and lets_start == [True] * (len(programs) - 1) + [False]
