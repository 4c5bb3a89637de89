"""Compiles C++ with the system's compiler, into a cache that processes share.

An entry is named by the hash of what went in and the hash of what came out. It appears by an atomic
rename, so no lock is needed, and one whose content does not match its name is passed over.
"""

import atexit
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from .._runtime.native import instruction_set

_FLAGS = [
    *("-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fstack-clash-protection", "-Werror=return-type"),
    # As in Metal: char is signed, integers wrap, and any pointer may be cast to any other.
    *("-fsigned-char", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]


class CompilerRefusal(Exception):
    """Holds the compiler's messages."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _compiler() -> list[str]:
    named = os.environ.get("CXX", "").strip()
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    found = f"CXX is {named!r}, which does not exist" if named else "none was found"
    raise RuntimeError(
        f"jaxmps.metal_kernel: running a kernel on the CPU needs a C++ compiler, and {found}. "
        "Install GCC 11 or Clang 14 or later (`apt install g++`, `dnf install gcc-c++` or "
        "`xcode-select --install`), or set CXX to one."
    )


def _preferred_directory() -> Path:
    if chosen := os.environ.get("JAXMPS_CACHE_DIR"):
        return Path(chosen).absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "jaxmps").absolute()


@functools.cache
def _temporary_directory(reason: str) -> Path:
    warnings.warn(
        f"jaxmps: compiled kernels will not outlive this process, because {reason}. Set "
        "JAXMPS_CACHE_DIR to a directory of your own.",
        RuntimeWarning,
        stacklevel=2,
    )
    directory = tempfile.mkdtemp(prefix="jaxmps-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _cache_directory() -> Path:
    """What lies there gets executed, so nobody else may be able to write to it."""
    directory = _preferred_directory() / "kernels"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError as error:
        return _temporary_directory(f"{directory} cannot be made ({error.strerror})")
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        return _temporary_directory(f"other users can write to {directory}")
    return directory


def _intact_entry(directory: Path, key: str) -> Path | None:
    for path in directory.glob(f"{key}-*.so"):
        try:
            if path.name == f"{key}-{_digest(path.read_bytes())}.so":
                return path
        except OSError:
            continue
    return None


def compile_library(text: str) -> Path:
    """The shared library for a self-contained text. A cached one needs no compiler."""
    flags = _FLAGS + (["-mavx2", "-mfma"] if instruction_set().startswith("avx") else [])
    system = [sys.platform, platform.machine(), *platform.libc_ver()]
    key = _digest("\n".join([*system, *flags, text]).encode())
    directory = _cache_directory()
    if entry := _intact_entry(directory, key):
        return entry
    if not os.access(directory, os.W_OK):
        directory = _temporary_directory(f"{directory} is read-only")
    with tempfile.TemporaryDirectory(dir=directory, prefix="building-") as workspace:
        built = Path(workspace, "kernel.so")
        result = subprocess.run(
            [*_compiler(), *flags, "-x", "c++", "-", "-o", str(built)],
            input=text.encode(),
            capture_output=True,
            # Compilers quote lines from any file that happens to be called "source".
            cwd=workspace,
            env={**os.environ, "LC_ALL": "C"},
        )
        if result.returncode != 0:
            log = result.stderr.decode(errors="replace")
            raise CompilerRefusal(log or f"the compiler ended with status {result.returncode}")
        return built.replace(directory / f"{key}-{_digest(built.read_bytes())}.so")
