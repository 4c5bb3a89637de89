"""Finds the tools that check.sh installs, and cross-compiles the project."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
RUNTIME = ROOT / "native" / "runtime"
TOOLS = ROOT / "build" / "apple-tools"


def installed(path):
    if not (TOOLS / path).exists():
        raise FileNotFoundError(f"{TOOLS / path} is missing; tests/apple/check.sh installs it")
    return TOOLS / path


def run(*command, **options):
    """Runs a command and returns its output. If it fails, the error includes the output."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
    return result.stdout


def cross_build(name, targets=("all",), **definitions):
    """Builds with the project's own CMakeLists.txt, and returns the folder."""
    folder = TOOLS / name
    definitions |= dict(
        CMAKE_COMPILE_WARNING_AS_ERROR="ON",
        CMAKE_TRY_COMPILE_TARGET_TYPE="STATIC_LIBRARY",
        Python_EXECUTABLE=sys.executable,
        Python_INCLUDE_DIR=sysconfig.get_path("include"),
        nanobind_DIR=installed("linux/nanobind/cmake"),
    )
    run("cmake", "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in definitions.items()))
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()), "--target", *targets)
    return folder
