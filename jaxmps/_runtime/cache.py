"""The on-disk cache, in which processes share compiled kernels and timings."""

import atexit
import functools
import os
import shutil
import stat
import sys
import tempfile
import warnings
from pathlib import Path


def _root() -> Path:
    if chosen := os.environ.get("JAXMPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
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


def _problem_with(directory: Path) -> str | None:
    """Creates the directory if it is missing, and returns the reason if it cannot be used."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError as error:
        return f"{directory} cannot be made ({error.strerror})"
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"other users can write to {directory}"
    if ~status.st_mode & (stat.S_IRUSR | stat.S_IXUSR):
        return f"{directory} cannot be read (its mode is {stat.S_IMODE(status.st_mode):o})"
    return None


def cache_directory(name: str) -> Path:
    """Returns a folder of the cache, or a temporary one if the cache is unusable or unsafe.

    Cached kernels are executed, so no other user may be able to write to the folder or its parent.
    """
    directory = _root() / name
    problem = _problem_with(directory.parent) or _problem_with(directory)
    return _temporary_directory(name, problem) if problem else directory


def _write_atomically(path: Path, data: bytes) -> Path:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="writing-") as workspace:
        unfinished = Path(workspace, path.name)
        unfinished.write_bytes(data)
        return unfinished.replace(path)


def store(path: Path, data: bytes) -> Path:
    """Writes an entry and returns its path, which is temporary if the cache cannot be written."""
    try:
        return _write_atomically(path, data)
    except OSError as error:
        reason = f"{path.parent} cannot be written ({error.strerror})"
        return _write_atomically(_temporary_directory(path.parent.name, reason) / path.name, data)
