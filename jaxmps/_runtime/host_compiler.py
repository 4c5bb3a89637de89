"""Compiles C++ with the system's compiler, into a cache that processes share.

An entry's name holds a hash of the compiler's input and a hash of its output. Entries are renamed
into place atomically, so no lock is needed. One whose content does not match its name is ignored.
"""

import errno
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .cache import cache_directory, store
from .native import instruction_set

_FLAGS = [
    *("-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fstack-clash-protection", "-Werror=return-type"),
    # As in Metal: char is signed, integers wrap, and any pointer may be cast to any other.
    *("-fsigned-char", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]


class CompilerRefusal(Exception):
    """The compiler rejected the text. The message is its output."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _compiler(purpose: str) -> list[str]:
    named = os.environ.get("CXX", "").strip()
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    found = f"CXX is {named!r}, which does not exist" if named else "none was found"
    raise RuntimeError(
        f"{purpose} needs a C++ compiler, and {found}. Install GCC 11 or Clang 14 or later "
        "(`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), or set CXX to one."
    )


def _intact_entry(directory: Path, key: str) -> Path | None:
    for path in directory.glob(f"{key}-*.so"):
        try:
            if path.name == f"{key}-{_digest(path.read_bytes())}.so":
                return path
        except OSError:
            continue
    return None


def compile_library(text: str, purpose: str) -> Path:
    """Compiles a self-contained text to a shared library, unless that is already in the cache.

    `purpose` is the subject of any error message, as in "<purpose> needs a C++ compiler".
    """
    flags = _FLAGS + (["-mavx2", "-mfma"] if instruction_set().startswith("avx") else [])
    system = [sys.platform, platform.machine(), *platform.libc_ver()]
    key = _digest("\n".join([*system, *flags, text]).encode())
    directory = cache_directory("kernels")
    if entry := _intact_entry(directory, key):
        return entry
    with tempfile.TemporaryDirectory(prefix="jaxmps-") as workspace:
        built = Path(workspace, "kernel.so")
        result = subprocess.run(
            [*_compiler(purpose), *flags, "-x", "c++", "-", "-o", str(built)],
            input=text.encode(),
            capture_output=True,
            # In another directory, errors could quote an unrelated file that is called "source".
            cwd=workspace,
            env={**os.environ, "LC_ALL": "C"},
        )
        if result.returncode != 0:
            log = result.stderr.decode(errors="replace")
            if os.strerror(errno.ENOSPC) in log:
                raise RuntimeError(
                    f"{purpose} needs room for the compiler's files, and the disk of "
                    f"{tempfile.gettempdir()} is full. Free some space, or set TMPDIR."
                )
            raise CompilerRefusal(log or f"the compiler ended with status {result.returncode}")
        library = built.read_bytes()
    return store(directory / f"{key}-{_digest(library)}.so", library)
