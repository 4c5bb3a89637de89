"""Compiled kernels are shared between processes, and saved programs carry their own."""

import concurrent.futures
import ctypes
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import plans_in

import jaxmps
from jaxmps._runtime import host_compiler

TEXT = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


def compile_answer():
    return host_compiler.compile_library(TEXT, "this test")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMPS_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_another_process_runs_a_saved_plan_without_a_compiler(cache, cpu):
    source = "uint i = thread_position_in_grid.x; y[i] = x[i] + simd_sum(x[i]);"
    kernel = jaxmps.metal_kernel("saved", ["x"], ["y"], source)
    size = {"output_shapes": [(4,)], "grid": (4, 1, 1), "threadgroup": (4, 1, 1)}
    function = jax.jit(lambda x: kernel(inputs=[x], output_dtypes=["int32"], backend=cpu, **size))
    saved = plans_in(function.lower(np.int32([0, 1, 2, 3])).as_text())[0]
    assert str(cache) not in saved
    script = (
        "import sys, jax, jaxmps, numpy\n"
        "x = numpy.arange(4, dtype='int32')\n"
        "print(jax.ffi.ffi_call('jaxmps_cpu', x)(x, plan=sys.stdin.read()))"
    )
    environment = {**os.environ, "CXX": "no-such-compiler", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", script], input=saved, env=environment, capture_output=True, text=True
    )
    assert result.stdout.strip() == "[6 7 8 9]", result.stderr


@pytest.mark.parametrize("damage", [lambda b: b[:999], lambda b: b[:999] + b"?" + b[1000:]])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    entry = compile_answer()
    damaged = damage(entry.read_bytes())
    entry.write_bytes(damaged)
    rebuilt = compile_answer()
    assert rebuilt.read_bytes() != damaged
    assert ctypes.CDLL(str(rebuilt)).answer() == 42


def test_simultaneous_compiles_leave_only_whole_entries(cache):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        entries = set(pool.map(lambda _: compile_answer(), range(4)))
    assert set(cache.iterdir()) == entries
    assert {ctypes.CDLL(str(entry)).answer() for entry in entries} == {42}


def test_a_cache_that_others_can_write_is_not_used(cache):
    cache.mkdir()
    cache.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert cache not in compile_answer().parents


def test_no_compiler(cache, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(cache))
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*apt install g\+\+"):
        compile_answer()
