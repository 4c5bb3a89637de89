"""The text that Apple's compiler is given."""

import re

from .source import Kernel, Parameter, Source
from .translate import MAX_THREADS, as_plain_functions, guard_kernels

# Metal fuses a * b + c even with fast math off. As on the other backends, only fma() may fuse.
_PREAMBLE = "#pragma METAL fp contract(off)\n"

# This tells the compiler to leave enough registers for a full threadgroup.
_KERNEL = f"[[kernel, max_total_threads_per_threadgroup({MAX_THREADS})]] void"


def _entry(kernel: Kernel, our_types: set[str]) -> str:
    """Outside the namespace, so that Metal knows the kernel by its bare name."""

    def declare(p: Parameter) -> str:
        is_ours = p.element in our_types
        type_ = p.type.replace(p.element, f"jaxmps::{p.element}") if is_ours else p.type
        return f"{type_} {p.name} [[{p.attribute}{'' if p.slot is None else f'({p.slot})'}]]"

    return (
        f"#ifdef KERNEL_{kernel.name}\n"
        f"{_KERNEL} {kernel.name}({', '.join(map(declare, kernel.parameters))}) {{\n"
        f"  jaxmps::{kernel.name}({', '.join(p.name for p in kernel.parameters)});\n}}\n#endif\n"
    )


def _functions(source: Source) -> str:
    functions = as_plain_functions(guard_kernels(source, lambda kernel: ""))
    return f'{_PREAMBLE}namespace jaxmps {{\n{functions}}}\n#line 1 "entry"\n'


def to_metal(source: Source) -> str:
    """A text to follow <metal_stdlib> and the macros that choose a kernel and a variant."""
    our_types = set(re.findall(r"\b(?:struct |typedef \w+ |using metal::)(\w+)", source.text))
    entries = "".join(_entry(kernel, our_types) for kernel in source.kernels.values())
    return _functions(source) + entries


def to_mlx_header(source: Source) -> str:
    """The same without entry points. MLX puts the parameters, like any array, in device memory."""
    functions = re.sub(r"\bconstant\b", "device const", _functions(source))
    return f"#define JAXMPS_UNALIGNED_INPUTS\n{functions}"
