"""Builds the source that each backend compiles, loads it, and reports compile errors."""

import functools
import json
import re

from .._backends.backend import Backend, CompileError
from .._backends.choice import BACKENDS
from .._msl.source import Parameter
from .._msl.translate import Language
from .._runtime.host_compiler import CompilerRefusal
from .._runtime.native import extension
from .dialect import user_text_to_cxx
from .source import FAST_MATH, PARAMS, VARIANT, Definition, UserSource, library_text, source_of

# The runtime defines these macros before the source, where they could clash with a user's names.
_UNDEFINE = "".join(f"#undef {name}\n" for name in [*VARIANT.macros, "THREADS_BOUND"])
_MLX_BUFFERS = 31

# GCC and Clang write `source:12`, and NVRTC writes `source(12)`.
_LOCATION = re.compile(r"\b(source|header)[:(](\d+)")
# Clang's "in instantiation" notes are kept, since they lead from a template to the user's line.
_NOT_AN_ERROR = re.compile(r"warning|note(?!: in instantiation)")
_MAX_LOG_LINES = 30
_PURPOSE = "jaxmps.metal_kernel: running a kernel on the CPU"


def _guarded(source: UserSource, text: str) -> str:
    return f"#ifdef KERNEL_{source.name}\n{_UNDEFINE}{text}#endif\n"


def _call(source: UserSource) -> str:
    """Returns the entry point's call of the kernel. Prefixes protect its names from user macros."""

    def argument(p: Parameter) -> str:
        if p.attribute != "buffer":
            return f"jaxmps_place.{p.attribute}()"
        if p.is_params:
            return PARAMS
        element = p.type.split()[-1][:-1]
        return f"{'*' if p.type.endswith('&') else ''}({element}*)jaxmps_buffer{p.slot}"

    return f"{source.function}({', '.join(map(argument, source.kernel.parameters))});"


def to_metal(source: UserSource) -> str:
    text = source.metal_text
    if source.function != source.name:
        name, function = source.name, source.function
        text += f'template [[host_name("{name}")]] kernel decltype({function}) {function};\n'
    return _guarded(
        source, f'{text}static_assert(sizeof(jaxmps_Params) == PARAMS_BYTES, "layout");\n'
    )


def to_cuda(source: UserSource) -> str:
    pointers = "".join(f"void* jaxmps_buffer{p.slot}, " for p in source.kernel.buffers[:-1])
    return _guarded(
        source,
        f"""{library_text(source.words, without="host.h")}namespace msl {{
{user_text_to_cxx(source.text)}
static_assert(sizeof(jaxmps_Params) == PARAMS_BYTES, "parameter layout");
namespace jaxmps_entry {{
extern "C" __global__ void __launch_bounds__(compat::block_size(FIXED_OPTIONS))
{source.name}({pointers}JAXMPS_PARAMS jaxmps_Params {PARAMS}) {{
  compat::Place jaxmps_place({PARAMS}, jaxmps_Extent{{FIXED_OPTIONS}}, blockIdx.x);
  if (jaxmps_place.enter()) msl::{_call(source)}
}}
}}
}}
""",
    )


def to_host(source: UserSource) -> str:
    """Returns the source of a shared library, for both the cpu backend and the simulator."""
    buffers = source.kernel.buffers
    pointers = "".join(
        f"  void* jaxmps_buffer{p.slot} = jaxmps_slots[{p.slot}];\n" for p in buffers
    )
    needs_services = str(source.needs_threadgroup).lower()
    return f"""{library_text(source.words, without="cuda.h")}namespace msl {{
{user_text_to_cxx(source.text)}
static void jaxmps_run(void* const* jaxmps_slots, const ::jaxmps::HostThread* jaxmps_thread) {{
{pointers}  const auto {PARAMS} = *(const jaxmps_Params*)jaxmps_buffer{buffers[-1].slot};
  compat::run_threads<{needs_services}>({PARAMS}, *jaxmps_thread,
      [&](const compat::Place& jaxmps_place) {{ {_call(source)} }});
}}
}}
static const jaxmps::HostKernel jaxmps_table[] = {{
    {{"{source.id} {source.name} {VARIANT}", msl::jaxmps_run, {len(buffers)},
     sizeof(msl::jaxmps_Params), {needs_services}}},
    {{}}}};
extern "C" __attribute__((visibility("default")))
const jaxmps::HostKernel* const jaxmps_kernel_tables[] = {{jaxmps_table, nullptr}};
"""


def to_mlx(source: UserSource) -> str:
    """Returns JSON of the header, the body and the arrays' names. MLX generates the rest."""
    definition = source.definition
    if definition.atomic_outputs:
        raise CompileError("jax-mps's call has no atomic outputs")
    if source.is_template:
        raise CompileError("jax-mps's call has no templates, which `if constexpr` needs")
    if len(definition.inputs) + len(definition.outputs) + len(source.metadata) > _MLX_BUFFERS:
        raise CompileError(
            f"jax-mps's call has {_MLX_BUFFERS} buffers, for the arrays and also each `_shape`, "
            "`_strides` and `_ndim`"
        )
    fast_math = [FAST_MATH] * (definition.math_mode == "fast")
    header = [*fast_math, '#line 1 "header"', definition.header, "", '#line 1 "signature"', ""]
    body = [*source.template_as_locals, '#line 1 "source"', definition.source]
    # MLX looks only in the body for the names that the signature must declare.
    needed = [p.name for p in source.kernel.parameters] + [f.name for f in source.metadata]
    body.append(f"// {' '.join(needed)}")
    names = ([array.name for array in side] for side in (definition.inputs, definition.outputs))
    return json.dumps(["\n".join(header), "\n".join(body), *names])


TRANSLATORS = {
    Language.METAL: to_metal,
    Language.CUDA: to_cuda,
    Language.HOST: to_host,
    Language.MLX: to_mlx,
}


def compile_error(definition: Definition, backend: Backend, log: str) -> ValueError:
    """Builds an error that quotes the user's line that caused the compiler's first error."""
    lines = log.strip().splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
    # For an error inside our headers, the log names the user's line just before or after it.
    nearest = [*lines[first : first + 1], *reversed(lines[:first]), *lines[first:]]
    locations = (_LOCATION.search(line) for line in nearest if not _NOT_AN_ERROR.search(line))
    where = ""
    if location := next(filter(None, locations), None):
        user_lines = getattr(definition, location[1]).split("\n")
        number = min(int(location[2]), len(user_lines))
        where = f" at line {number} of its {location[1]}:\n    {user_lines[number - 1].strip()}"
    shown = "\n".join(lines[max(0, first - 5) :][:_MAX_LOG_LINES])
    return ValueError(
        f"jaxmps.metal_kernel: kernel {definition.name!r} does not compile for the "
        f"{backend.name} backend{where}\n{shown}"
    )


@functools.cache
def load(backend: Backend, encoded: str) -> None:
    source = source_of(encoded)
    try:
        backend.load(source.id, TRANSLATORS[backend.language](source), _PURPOSE)
    except CompilerRefusal as refusal:
        raise compile_error(source.definition, backend, str(refusal)) from None


# The runtime calls this when an exported program needs a kernel that is not yet compiled.
extension.set_definition_loader(lambda name, encoded: load(BACKENDS[name], encoded))
