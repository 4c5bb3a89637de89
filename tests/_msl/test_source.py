"""What Python reads from a kernel's text, and how it encodes the parameters."""

import struct

import pytest

from jaxmps._msl.params import encode_params
from jaxmps._msl.source import read_sources

HEADER = """#pragma once
enum Mode : uint { kPlain, kTwoWords };
struct Options {
  uint mode;  // a comment; with a semicolon
};
"""
KERNEL = """#include "../lib/options.h"
#include "../lib/options.h"
struct Params {
  Options options;
  ulong sizes[2];
  real scale;
};
kernel void sample(constant Params& p [[buffer(0)]], device const real* x [[buffer(1)]],
                   device real* y [[buffer(2)]], uint i [[thread_index_in_threadgroup]]) {
}
"""


@pytest.fixture
def source(tmp_path):
    for name, text in {"lib/options.h": HEADER, "op/sample.metal": KERNEL}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (source,) = read_sources(tmp_path)
    return source


def test_declarations(source):
    buffers = source.kernels["sample"].buffers
    assert [(p.name, p.is_read_only) for p in buffers] == [("p", True), ("x", True), ("y", False)]
    assert source.text.count("struct Options") == 1
    assert source.place_of(source.text.index("uint mode")) == ("options.h", 4)
    assert source.place_of(source.text.index("real scale")) == ("sample.metal", 6)


@pytest.mark.parametrize(("real", "layout"), [("float", "I4xQQf4x"), ("double", "I4xQQd")])
def test_parameters_are_laid_out_as_in_c(source, real, layout):
    values = dict(options=dict(mode="two_words"), sizes=[2**40], scale=0.5)
    expected = struct.pack(layout, 1, 2**40, 0, 0.5)
    assert encode_params(source, "Params", real, values) == (expected, "1")


def test_a_number_that_would_wrap(source):
    with pytest.raises(ValueError, match="too large: mode would be 4294967296"):
        encode_params(source, "Params", "float", dict(options=dict(mode=2**32)))
