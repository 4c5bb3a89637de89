"""Translates the built-in kernels for each compiler, and gives each kernel an entry point.

For CUDA and the host, address spaces and attributes are removed, which leaves plain C++.
"""

import enum
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from .source import Kernel, Parameter, Source, flatten

_ATTRIBUTE = re.compile(r"[ ]*\[\[\w+(\(\d+\))?\]\]")

_CUDA_POSITIONS = {
    "threadgroup_position_in_grid": "blockIdx",
    "threadgroups_per_grid": "uint3(gridDim)",
    "thread_index_in_threadgroup": "threadIdx.x",
}
_HOST_POSITIONS = {
    "threadgroup_position_in_grid": "position(at->threadgroup_position_in_grid)",
    "threadgroups_per_grid": "position(at->threadgroups_per_grid)",
    "thread_index_in_threadgroup": "at->thread_position_in_threadgroup[0]",
}

# The usual size of a threadgroup. Metal is told to leave enough registers for this many threads.
MAX_THREADS = 256


class Language(enum.StrEnum):
    METAL = "metal"
    CUDA = "cuda"
    HOST = "host"  # C++ for a CPU
    MLX = "mlx"  # a header of plain functions; MLX writes the entry point


def translate(source: Source, language: Language, compat: Path) -> str:
    """Returns a self-contained text, to follow the macros that select a kernel and a variant."""
    if language is Language.CUDA:
        stdlib = flatten(compat / "metal_stdlib", seen={compat / "host.h"})
        return f"{stdlib}namespace msl {{\n{to_cxx(_guard_kernels(source, _cuda_entry))}}}\n"
    if language is Language.HOST:
        stdlib = flatten(compat / "metal_stdlib", seen={compat / "cuda.h"})
        return stdlib + host_table([source], "jaxmps_table") + host_index(["jaxmps_table"])
    # Metal fuses a * b + c even with fast math off. As on the other backends, only fma() may fuse.
    text = "#pragma METAL fp contract(off)\nnamespace jaxmps {\n"
    text += _as_plain_functions(_guard_kernels(source, lambda kernel: "")) + '}\n#line 1 "entry"\n'
    if language is Language.MLX:
        # MLX passes the parameter struct in device memory, like any other array.
        return "#define JAXMPS_UNALIGNED_INPUTS\n" + re.sub(r"\bconstant\b", "device const", text)
    our_types = set(re.findall(r"\b(?:struct |typedef \w+ |using metal::)(\w+)", source.text))
    return text + "".join(_metal_entry(kernel, our_types) for kernel in source.kernels.values())


def _as_plain_functions(text: str) -> str:
    """Makes kernels into inline functions and drops the include, so the text fits a namespace."""
    text = _ATTRIBUTE.sub("", text.replace("#include <metal_stdlib>", ""))
    return re.sub(r"\bkernel void\b", "inline __attribute__((always_inline)) void", text)


def to_cxx(text: str) -> str:
    """Converts MSL to C++, which has only one address space. Line numbers stay the same."""
    text = _as_plain_functions(text)
    text = re.sub(r"\b(const constant|constant const|constant)\b", "const", text)
    return re.sub(r"\b(device|threadgroup|thread)\b", "", text)


def _guard_kernels(source: Source, entry: Callable[[Kernel], str]) -> str:
    """Wraps each kernel, followed by `entry(kernel)`, in `#ifdef KERNEL_<name>`."""
    text = source.text
    for kernel in reversed(source.kernels.values()):
        start, end = kernel.span
        size = f'static_assert(sizeof({kernel.params_type}) == PARAMS_BYTES, "parameter layout");'
        text = (
            f"{text[:start]}#ifdef KERNEL_{kernel.name}\n{_line_directive(source, start)}"
            f"{text[start:end]}\n{size}\n{entry(kernel)}#endif\n"
            f"{_line_directive(source, end)}{text[end:]}"
        )
    return text


def _line_directive(source: Source, position: int) -> str:
    file, line = source.place_of(position)
    return f'#line {line} "{file}"\n'


def _metal_entry(kernel: Kernel, our_types: set[str]) -> str:
    def declare(p: Parameter) -> str:
        is_ours = p.element in our_types
        type_ = p.type.replace(p.element, f"jaxmps::{p.element}") if is_ours else p.type
        return f"{type_} {p.name} [[{p.attribute}{'' if p.slot is None else f'({p.slot})'}]]"

    # The entry point is outside the namespace, so that Metal knows the kernel by its bare name.
    return (
        f"#ifdef KERNEL_{kernel.name}\n"
        f"[[kernel, max_total_threads_per_threadgroup({MAX_THREADS})]] void "
        f"{kernel.name}({', '.join(map(declare, kernel.parameters))}) {{\n"
        f"  jaxmps::{kernel.name}({', '.join(p.name for p in kernel.parameters)});\n}}\n#endif\n"
    )


def _cuda_entry(kernel: Kernel) -> str:
    def declare(p: Parameter) -> str:
        if p.is_params:
            return f"JAXMPS_PARAMS {p.element} {p.name}"
        return f"{p.type} JAXMPS_RESTRICT {p.name}"

    def argument(p: Parameter) -> str:
        if p.attribute == "threadgroup":
            return f"({p.type})jaxmps_memory"
        if p.is_params:
            return f"compat::parameters({p.name})"
        return p.name if p.attribute == "buffer" else _CUDA_POSITIONS[p.attribute]

    # The namespace lets the entry point have the kernel's own name, which profilers show.
    return (
        f'namespace entry {{\nextern "C" __global__ void __launch_bounds__(RESIDENT_THREADS) '
        f"{kernel.name}({', '.join(map(declare, kernel.buffers))}) {{\n"
        "  extern __shared__ __align__(16) uchar jaxmps_memory[];\n"
        "  if (!compat::await_inputs()) return;\n"
        f"  msl::{kernel.name}({', '.join(map(argument, kernel.parameters))});\n}}\n}}\n"
    )


def _host_entry(kernel: Kernel) -> str:
    def argument(p: Parameter) -> str:
        if p.is_params:
            return "params"
        if p.attribute == "buffer":
            return f"({p.type})buffers[{p.slot}]"
        if p.attribute == "threadgroup":
            return f"({p.type})at->threadgroup_memory"
        return _HOST_POSITIONS[p.attribute]

    # A local copy of the parameters cannot alias the outputs, so they stay in registers.
    slot = next(p.slot for p in kernel.buffers if p.is_params)
    return (
        f"void run_{kernel.name}(void* const* buffers, const jaxmps::HostThread* at) {{\n"
        "  metal::wait_for_threadgroup = at->barrier;\n"
        f"  const auto params = *(const {kernel.params_type}*)buffers[{slot}];\n"
        f"  {kernel.name}({', '.join(map(argument, kernel.parameters))});\n}}\n"
    )


def host_macros(variant: str) -> str:
    """Returns the macros that precede a host text. Exported texts rely on every one of them."""
    definitions = [*variant.split(";"), f'VARIANT="{variant}"']
    return "".join(f"#define {definition.replace('=', ' ', 1)}\n" for definition in definitions)


def host_table(sources: Sequence[Source], table: str) -> str:
    """Returns C++ for the sources' kernels and a `table` of them, to follow <metal_stdlib>."""
    lines = ["namespace {\ninline uint3 position(const uint32_t* p) { return {p[0], p[1], p[2]}; }"]
    rows = []
    for source in sources:
        entries = "".join(map(_host_entry, source.kernels.values()))
        scope = f"msl_{source.name}"
        lines.append(f"namespace {scope} {{\n{to_cxx(source.text + entries)}}}")
        rows += [
            f'{{"{source.id} {k.name} " VARIANT, {scope}::run_{k.name}, {len(k.buffers)}, '
            f"sizeof({scope}::{k.params_type})}},"
            for k in source.kernels.values()
        ]
    lines += ["}", f"extern const jaxmps::HostKernel {table}[] = {{", *rows, "{}};", ""]
    return "\n".join(lines)


def host_index(tables: Sequence[str]) -> str:
    """Returns C++ for the one symbol that a library of host kernels exports."""
    return (
        "".join(f"extern const jaxmps::HostKernel {table}[];\n" for table in tables)
        + 'extern "C" __attribute__((visibility("default"))) const jaxmps::HostKernel* const '
        + f"jaxmps_kernel_tables[] = {{{', '.join(tables)}, nullptr}};\n"
    )
