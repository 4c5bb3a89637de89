"""Builds the double's library, and makes the real host code load it."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from jax import export

from jaxmps._backends import metal
from jaxmps._runtime.native import extension

from . import kernels
from .runtime import WORD

_current = []


@ctypes.CFUNCTYPE(WORD, ctypes.c_char_p, ctypes.POINTER(WORD))
def _forward(symbol, words):
    return _current[-1].call(symbol, words)


@functools.cache
def library():
    """The path under which it is loaded; dlopen finds it by that name once the file is gone."""
    source = Path(__file__).with_name("exports.c")
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/metal_double.so"
        flags = ["-shared", "-fPIC", "-fno-omit-frame-pointer", "-Wall", "-Werror"]
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "jaxmps_double")
    slot.value = ctypes.cast(_forward, ctypes.c_void_p).value

    _watch_plans()
    return path


def _watch_plans():
    """Shows the double every plan that may reach it: those lowered here, and those loaded."""
    compile_plan, deserialize = metal.compile_plan, export.deserialize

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

    metal.compile_plan, export.deserialize = learn_and_compile, deserialize_and_learn


def installed():
    return _current[-1] if _current else None


def install(double):
    """Closes the GPU that is open, and puts `double` in its place. None restores Linux."""
    extension.substitute_metal_frameworks(library() if double else "")
    _current[:] = [double]
    if double:
        double.library = library()
    return double
