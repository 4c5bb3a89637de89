"""The directory in which processes share what they have compiled or measured."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path


def _root() -> Path:
    if chosen := os.environ.get("JAXMPS_CACHE_DIR"):
        return Path(chosen).absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "jaxmps").absolute()


@functools.cache
def _temporary_directory(name: str, reason: str) -> Path:
    warnings.warn(
        f"jaxmps: cached {name} will not outlive this process, because {reason}. Set "
        "JAXMPS_CACHE_DIR to a directory of your own.",
        RuntimeWarning,
        stacklevel=2,
    )
    directory = tempfile.mkdtemp(prefix="jaxmps-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def cache_directory(name: str) -> Path:
    """Kernels from the cache get executed, so nobody else may be able to write to it."""
    directory = _root() / name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError as error:
        return _temporary_directory(name, f"{directory} cannot be made ({error.strerror})")
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        return _temporary_directory(name, f"other users can write to {directory}")
    return directory


def writable(directory: Path) -> Path:
    """A read-only cache still serves what it holds, but new entries must go elsewhere."""
    if os.access(directory, os.W_OK):
        return directory
    return _temporary_directory(directory.name, f"{directory} is read-only")
