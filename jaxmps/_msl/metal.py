"""The text that Apple's compiler is given."""

import re

from .source import Source
from .translate import MAX_THREADS, guard_kernels

# Metal fuses a * b + c even with fast math off. As on the other backends, only fma() may fuse.
_PREAMBLE = "#pragma METAL fp contract(off)\n"

# This tells the compiler to leave enough registers for a full threadgroup.
_KERNEL = f"[[kernel, max_total_threads_per_threadgroup({MAX_THREADS})]] void"


def to_metal(source: Source) -> str:
    """A self-contained text, to follow the macros that choose a kernel and a variant."""
    text = guard_kernels(source, lambda kernel: "")
    return _PREAMBLE + re.sub(r"^kernel void\b", _KERNEL, text, flags=re.MULTILINE)
