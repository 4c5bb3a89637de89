"""Turns MSL into CUDA and host C++: address spaces and attributes go, and entry points come."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from .source import Kernel, Parameter, Source, flatten

_STDLIB = "#include <metal_stdlib>"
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

# Threads in a usual threadgroup. Metal compiles each kernel for no more.
MAX_THREADS = 256


def as_plain_functions(text: str) -> str:
    """Ready to go inside a namespace: without the library, and with kernels as inline functions."""
    text = _ATTRIBUTE.sub("", text.replace(_STDLIB, ""))
    return re.sub(r"\bkernel void\b", "inline __attribute__((always_inline)) void", text)


def to_cxx(text: str) -> str:
    """MSL as C++ with one address space. Line numbers are kept."""
    text = re.sub(
        r"\b(const constant|constant const|constant)\b", "const", as_plain_functions(text)
    )
    return re.sub(r"\b(device|threadgroup|thread)\b", "", text)


def guard_kernels(source: Source, finish: Callable[[Kernel], str]) -> str:
    """The text with each kernel, followed by `finish(kernel)`, inside `#ifdef KERNEL_<name>`."""
    text = source.text
    for kernel in reversed(source.kernels.values()):
        start, end = kernel.span
        size = f'static_assert(sizeof({kernel.params_type}) == PARAMS_BYTES, "parameter layout");'
        text = (
            f"{text[:start]}#ifdef KERNEL_{kernel.name}\n{_line_directive(source, start)}"
            f"{text[start:end]}\n{size}\n{finish(kernel)}#endif\n"
            f"{_line_directive(source, end)}{text[end:]}"
        )
    return text


def _line_directive(source: Source, position: int) -> str:
    file, line = source.place_of(position)
    return f'#line {line} "{file}"\n'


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


def to_cuda(source: Source, compat: Path) -> str:
    """A self-contained text for NVRTC, to follow the macros that choose a kernel and a variant."""
    stdlib = flatten(compat / "metal_stdlib", seen={compat / "host.h"})
    return f"{stdlib}namespace msl {{\n{to_cxx(guard_kernels(source, _cuda_entry))}}}\n"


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
    """What precedes a host text. Exports hold such texts, so these macros must stay."""
    definitions = [*variant.split(";"), f'VARIANT="{variant}"']
    return "".join(f"#define {definition.replace('=', ' ', 1)}\n" for definition in definitions)


def host_table(sources: Sequence[Source], table: str) -> str:
    """C++ that defines `table`, with every kernel of the sources. It follows Metal's library."""
    lines = ["namespace {"]
    lines.append("inline uint3 position(const uint32_t* p) { return {p[0], p[1], p[2]}; }")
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
    """C++ for the one symbol that a library of host kernels exports."""
    return (
        "".join(f"extern const jaxmps::HostKernel {table}[];\n" for table in tables)
        + 'extern "C" __attribute__((visibility("default"))) const jaxmps::HostKernel* const '
        + f"jaxmps_kernel_tables[] = {{{', '.join(tables)}, nullptr}};\n"
    )


def to_host(source: Source, compat: Path) -> str:
    """A self-contained text for a library of one source, to follow `host_macros`."""
    stdlib = flatten(compat / "metal_stdlib", seen={compat / "cuda.h"})
    return stdlib + host_table([source], "jaxmps_table") + host_index(["jaxmps_table"])
