"""The build refuses a built-in kernel that would mean something else outside Metal."""

import subprocess
import sys
from pathlib import Path

import pytest

from jaxmps._msl import generate
from jaxmps._msl.installed import SOURCES
from jaxmps._msl.source import Source


def source_with(folder, line):
    (folder / "helper.h").write_text(f"// A threadgroup has 1.0 of them.\n{line}\n")
    (folder / "sample.metal").write_text('#include "helper.h"\n')
    return Source(folder / "sample.metal")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("threadgroup float a[4];", "a threadgroup variable"),
        ("threadgroup real best;", "a threadgroup variable"),
        ("float threadgroup a[4];", "a threadgroup variable"),
        ("threadgroup Wide<uint, 4> a[2 * 4];", "a threadgroup variable"),
        ("x = y * 1.0;", "1.0 is a float in Metal and a double elsewhere"),
        ("x = .5 + y;", ".5 is a float"),
        ("x = 2. * y;", "2. is a float"),
        ("x = 1e-5;", "1e-5 is a float"),
        ("x = 0x1.8p3;", "0x1.8p3 is a float"),
        ("x = real(y * 0.1);", "0.1 is a float"),
    ],
)
def test_refused(tmp_path, line, complaint):
    (problem,) = generate.portability_errors(source_with(tmp_path, line))
    assert problem.startswith(f"helper.h:2: {complaint}")


@pytest.mark.parametrize(
    "line",
    [
        "threadgroup const Wide<Wide<uint, 2>, 4>* p = (threadgroup T*)memory;",
        "void f(threadgroup real& a, threadgroup real* memory [[threadgroup(0)]]);",
        "x = 1.0f * real(-0.5) + 1e-5f + 2.5h + 0x1e5 + v1.x + 10;",
    ],
)
def test_accepted(tmp_path, line):
    assert generate.portability_errors(source_with(tmp_path, line)) == []


def test_the_built_in_kernels_are_accepted():
    assert SOURCES and not any(map(generate.portability_errors, SOURCES))


def test_the_build_stops(tmp_path):
    source_with(tmp_path, "threadgroup float a[4];")
    command = [sys.executable, "-B", "-m", "_msl.generate", "cpu", tmp_path, tmp_path / "out"]
    package = Path(generate.__file__).parents[1]
    result = subprocess.run(command, cwd=package, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("helper.h:2: a threadgroup variable")
