"""Writes the C++ of a host library. The build runs this script."""

import sys
from collections.abc import Sequence
from pathlib import Path

from .source import Source, read_sources
from .translate import host_index, host_macros, host_table
from .variants import VARIANTS, Variant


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
    print(*write_library(sources, VARIANTS[processor], Path(output)), sep=";")
