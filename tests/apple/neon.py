"""Sends the cpu backend's plans to its NEON build, compiled by clang as on a Mac, under qemu."""

import contextlib
import struct
import subprocess
import threading
from unittest import mock

import harness
import jax
import numpy as np

from apple.tools import HERE, ROOT, RUNTIME, cross_build, run
from jaxmps._backends.ffi import CPU
from jaxmps._jax import call
from jaxmps._runtime.encoding import encode

TARGET = "aarch64-linux-gnu"
QEMU = ["qemu-aarch64", "-L", f"/usr/{TARGET}"]


def build():
    folder = cross_build(
        "neon-build",
        ["neon"],
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="clang++-19",
        CMAKE_CXX_COMPILER_TARGET=TARGET,
        CMAKE_BUILD_TYPE="Release",
    )
    includes = ["-I", RUNTIME, "-I", ROOT / "native" / "compat"]
    sources = [HERE / "neon_server.cc", RUNTIME / "core/plan.cc"]
    run("clang++-19", "-target", TARGET, "-std=c++17", *includes, *sources, "-o", folder / "server")
    return [folder / "server", folder / "neon.so"]


class Server:
    def __init__(self, process):
        self.kernels_run = set()
        self._process = process
        self._lock = threading.Lock()

    def _run_item(self, plan, operands, results):
        poison = [b"\xff" * (r.nbytes) for r in results]
        with self._lock:
            for data in [plan.encode(), *(np.asarray(a).tobytes() for a in operands), *poison]:
                self._process.stdin.write(struct.pack("<Q", len(data)) + data)
            self._process.stdin.flush()
            self.kernels_run.update(harness.kernels_in(plan))
            return [np.frombuffer(self._process.stdout.read(len(p)), np.uint8) for p in poison]

    def run_plan(self, target, plan, operands):
        """Passes arrays as bytes, because a callback's thread would convert float64 to float32."""
        results = plan.results
        sizes = [r.nbytes for r in results]
        replies = jax.pure_callback(
            lambda *operands: self._run_item(encode(plan), operands, results),
            [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes],
            *(operand.reshape(-1).view(np.uint8) for operand in operands),
            vmap_method="sequential",
        )
        return [a.view(r.dtype).reshape(r.shape) for a, r in zip(replies, results, strict=True)]


@contextlib.contextmanager
def emulated_cpu_backend():
    def callbacks_in(text):
        return ["jaxmps_cpu"] * text.count('custom_call_target="xla_ffi_python_cpu_callback"')

    def run_plan(target, plan, operands, as_usual=call.run_plan):
        """Redirects only the cpu backend, so that the one that records plans still gets them."""
        return (server.run_plan if target.backend is CPU else as_usual)(target, plan, operands)

    command = [*QEMU, *build()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        server = Server(process)
        with (
            mock.patch.object(call, "run_plan", run_plan),
            mock.patch.object(harness, "custom_calls_in", callbacks_in),
        ):
            jax.clear_caches()
            yield server
    jax.clear_caches()
