"""Checks the built-in kernels, and writes the C++ of a host library. The build runs this script."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .source import Source, read_sources
from .translate import host_index, host_macros, host_table
from .variants import VARIANTS, Variant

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


def write_library(
    sources: Sequence[Source], variants: Sequence[Variant], directory: Path
) -> list[Path]:
    tables = [f"kernels_{v.real}_{v.pack_size}_{v.layout.lower()}" for v in variants]
    texts = {}
    for table, variant in zip(tables, variants, strict=True):
        kernels = host_table([source for source in sources if source.has(variant)], table)
        texts[table] = f"{host_macros(str(variant))}#include <metal_stdlib>\n{kernels}"
    texts["tables"] = f'#include "host_abi.h"\n{host_index(tables)}'
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{name}.cc" for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        # An unchanged file keeps its time stamp, and is not compiled again.
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")
    return paths


if __name__ == "__main__":
    processor, kernels, output = sys.argv[1:]
    sources = read_sources(Path(kernels))
    if found := dict.fromkeys(error for source in sources for error in portability_errors(source)):
        sys.exit("\n".join(found))
    print(*write_library(sources, VARIANTS[processor], Path(output)), sep=";")
