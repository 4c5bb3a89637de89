"""No built-in kernel may have MSL that would mean something else outside Metal."""

import re

import pytest

from jaxmps._msl.installed import SOURCES
from jaxmps._msl.source import Source

_TYPE = r"(?:[\w\s:]|<[^;<>]*(?:<[^;<>]*>[^;<>]*)*>)*"
_THREADGROUP_VARIABLE = re.compile(rf"\bthreadgroup\s(?!{_TYPE}[*&])")
_LITERAL = r"(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+"
_BARE_LITERAL = re.compile(rf"(?<![\w.])(?:{_LITERAL})(?![\w.])", re.IGNORECASE)
_CONVERTED_LITERAL = re.compile(rf"\b(?:real|float)\(-?({_LITERAL})\)", re.IGNORECASE)


def portability_errors(source: Source) -> list[str]:
    """Finds MSL that would compile on every backend but mean something else outside Metal."""
    found = {
        match.start(): "a threadgroup variable would be private to each thread outside Metal. Take "
        "`threadgroup real* memory [[threadgroup(0)]]`, and give its size in the launch."
        for match in _THREADGROUP_VARIABLE.finditer(source.text)
    }
    converted = {match.start(1) for match in _CONVERTED_LITERAL.finditer(source.text)}
    found |= {
        match.start(): f"{match[0]} is a float in Metal and a double elsewhere. Write "
        f"real({match[0]}), or give it the suffix f."
        for match in _BARE_LITERAL.finditer(source.text)
        if match.start() not in converted
    }
    return ["{}:{}: {}".format(*source.place_of(start), found[start]) for start in sorted(found)]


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
    (problem,) = portability_errors(source_with(tmp_path, line))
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
    assert portability_errors(source_with(tmp_path, line)) == []


def test_the_built_in_kernels_are_accepted():
    assert SOURCES
    assert [error for source in SOURCES for error in portability_errors(source)] == []
