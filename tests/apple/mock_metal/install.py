"""Builds the mock's library, and makes the real host code load it."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from jax import export

from jaxmps._backends import ffi
from jaxmps._runtime.native import extension

from . import kernels
from .runtime import WORD

_current = []


@ctypes.CFUNCTYPE(WORD, ctypes.c_char_p, ctypes.POINTER(WORD))
def _forward(symbol, words):
    return _current[-1].call(symbol, words)


@functools.cache
def library():
    """Loads the library and returns its path, which dlopen still accepts after the file is gone."""
    source = Path(__file__).with_name("exports.c")
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/mock_metal.so"
        flags = ["-shared", "-fPIC", "-fno-omit-frame-pointer", "-Wall", "-Werror"]
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "jaxmps_mock")
    slot.value = ctypes.cast(_forward, ctypes.c_void_p).value

    _watch_plans()
    return path


def _watch_plans():
    """Tells the mock about every plan that it may be asked to run, whether lowered or loaded."""
    compile_plan, deserialize = ffi.compile_plan, export.deserialize

    def learn_and_compile(plan):
        kernels.learn(plan)
        compile_plan(plan)

    def deserialize_and_learn(data):
        loaded = deserialize(data)
        programs = [loaded, loaded.vjp()] if loaded.has_vjp() else [loaded]
        text = "".join(program.mlir_module() for program in programs)
        for plan in re.findall(r'@jaxmps_metal\(.*?plan = "([^"]*)"', text):
            kernels.learn(plan)
        return loaded

    ffi.compile_plan, export.deserialize = learn_and_compile, deserialize_and_learn


def installed():
    return _current[-1] if _current else None


def install(mock):
    """Closes the open GPU and replaces it with `mock`. None removes the mock."""
    extension.substitute_metal_frameworks(library() if mock else "")
    _current[:] = [mock]
    if mock:
        mock.library = library()
    return mock
