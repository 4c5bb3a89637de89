"""Builds the double's library, and makes the real host code load it."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from jaxmps._runtime import metal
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

    compile_plan = metal.compile_plan

    def learn_and_compile(plan):
        kernels.learn(plan)
        compile_plan(plan)

    metal.compile_plan = learn_and_compile
    return path


def install(double):
    """Closes the GPU that is open, and puts `double` in its place. None restores Linux."""
    extension.substitute_metal_frameworks(library() if double else "")
    _current[:] = [double]
    if double:
        double.library = library()
    return double
