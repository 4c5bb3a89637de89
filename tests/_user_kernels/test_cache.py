"""Compiled kernels are shared between processes, and saved programs carry their own."""

import concurrent.futures
import ctypes
import os
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.parametrize(
    ("folder", "mode", "reason"),
    [
        (".", 0o777, "other users can write"),
        ("..", 0o777, "other users can write"),
        ("..", 0o770, "other users can write"),
        (".", 0o600, "cannot be read"),
    ],
)
def test_a_cache_with_the_wrong_mode_is_not_used(cache, folder, mode, reason):
    cache.mkdir()
    (cache / folder).chmod(mode)
    with pytest.warns(RuntimeWarning, match=reason):
        entry = compile_answer()
    assert cache not in entry.parents and ctypes.CDLL(str(entry)).answer() == 42


def test_a_cache_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("JAXMPS_CACHE_DIR", "~/mine")
    assert compile_answer().parent == tmp_path / "mine" / "kernels"


def test_a_full_cache_is_passed_over(cache, monkeypatch):
    write = Path.write_bytes

    def write_unless_full(path, data):
        return write(Path("/dev/full") if cache in path.parents else path, data)

    if not Path("/dev/full").exists():
        pytest.skip("this system has no device that is always full")
    monkeypatch.setattr(Path, "write_bytes", write_unless_full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert ctypes.CDLL(str(compile_answer())).answer() == 42
    assert [*cache.iterdir()] == []


def test_a_compiler_that_runs_out_of_space_is_not_blamed_on_the_kernel(cache, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo ld: No space left on device >&2; exit 1'")
    with pytest.raises(RuntimeError, match=r"disk of .* is full"):
        compile_answer()


def test_no_compiler(cache, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(cache))
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*apt install g\+\+"):
        compile_answer()
