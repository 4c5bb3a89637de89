"""Kernels run by the jax-mps plugin on its own device, as one custom call for each launch.

The call is MLX's `metal_kernel`: it takes the body of a kernel, and writes the signature itself.
It allocates its own uninitialised results, so only one launch can write each array.
"""

import functools
import hashlib
import importlib
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._msl.installed import COMPAT
from .._msl.source import Parameter, Source
from .._msl.translate import Language, translate
from .._plan.device import APPLE_GPU
from .._plan.plan import Launch, Plan
from .._runtime.encoding import launch_params
from .backend import ArrayTypes, Backend, CallContext, CompileError, outside_trace

_PACKAGE = "jax_plugins.mps"
_CALL = "metal_kernel_jit"
# MLX puts a smaller input in the constant address space, and counts elements and threads in an int.
_FEWEST_ELEMENTS, _MOST = 8, 2**31 - 1
_Option = str | float | Sequence[str] | Sequence[int]


def plugin_call(
    name: str,
    options: Mapping[str, _Option],
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: jax.Array,
) -> Sequence[jax.Array]:
    """The plugin reads a call's options only as a string of JSON."""
    config = json.dumps(options)
    return jax.ffi.ffi_call(
        f"mps.{name}", results, custom_call_api_version=2, legacy_backend_config=config
    )(*operands)


class Text(NamedTuple):
    """The arguments of `metal_kernel` that define a kernel."""

    header: str
    source: str
    input_names: Sequence[str]
    output_names: Sequence[str]


class _PluginKernel(NamedTuple):
    title: str
    text: Text
    inputs: tuple[jax.ShapeDtypeStruct, ...]  # the smallest arrays that give the same signature
    output_dtypes: tuple[np.dtype, ...]
    threadgroup: tuple[int, ...]

    def launch(
        self, grid: Sequence[int], operands: Sequence[jax.Array], shapes: Sequence[Sequence[int]]
    ) -> Sequence[jax.Array]:
        # MLX keeps one library for each name.
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        options = self.text._asdict() | dict(grid=grid, threadgroup=self.threadgroup)
        results = [*map(jax.ShapeDtypeStruct, shapes, self.output_dtypes)]
        return plugin_call(_CALL, dict(options, name=f"{self.title}_{digest}"), results, *operands)


@functools.cache
def _header(source: Source) -> str:
    return translate(source, Language.MLX, COMPAT)


def _built_in_text(launch: Launch) -> Text:
    """The body returns at once in a grid of depth 2, which `_refusal` uses to compile it."""
    params, options = launch_params(launch)
    macros = {f"KERNEL_{launch.kernel}": "", "FIXED_OPTIONS": options, "PARAMS_BYTES": len(params)}
    macros |= launch.grid.variant.macros
    header = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    inputs = {parameter: f"in{i}" for i, (parameter, _) in enumerate(launch.reads)}
    outputs = {parameter: f"out{i}" for i, (parameter, _) in enumerate(launch.writes)}

    def argument(p: Parameter) -> str:
        if p.is_params:
            return f"*(device const jaxmps::{p.element}*)params"
        if p.slot is None:
            return p.attribute
        array = "memory" if p.attribute == "threadgroup" else (inputs | outputs).get(p.name)
        is_ours = p.element in ("real", *launch.source.structs)
        pointer = p.type.replace(p.element, f"jaxmps::{p.element}") if is_ours else p.type
        return f"({pointer}){array}" if array else "nullptr"

    arguments = ", ".join(map(argument, launch.source.kernels[launch.kernel].parameters))
    body = (
        f"threadgroup uint4 memory[{max(launch.threadgroup_bytes // 16, 1)}];\n"
        "if (threadgroups_per_grid.z > 1) return;\n"
        f"jaxmps::{launch.kernel}({arguments});"
    )
    names = (*inputs.values(), "params"), (*outputs.values(),)
    return Text(header + _header(launch.source), body, *names)


def _flat(array: jax.Array) -> jax.Array:
    padding = _FEWEST_ELEMENTS - array.size
    return jnp.pad(array.ravel(), (0, padding)) if padding > 0 else array.ravel()


@functools.cache
def _refusal(kernel: _PluginKernel, device: jax.Device) -> str | None:
    """Tries an empty launch, since MLX compiles only at the first run: too late to fall back."""

    def launch(*operands: jax.Array) -> Sequence[jax.Array]:
        shapes = [(_FEWEST_ELEMENTS,)] * len(kernel.output_dtypes)
        return kernel.launch((*kernel.threadgroup[:2], 2), operands, shapes)

    def run() -> None:
        operands = jax.device_put([np.zeros(x.shape, x.dtype) for x in kernel.inputs], device)
        jax.device_get(jax.jit(launch)(*operands))

    try:
        outside_trace(run)
    except (RuntimeError, ValueError) as failure:
        return f"jax-mps cannot run kernel {kernel.title}: {failure}"
    return None


_USER_TEXTS: dict[str, Text] = {}


class Mps(Backend):
    name = "mps"
    platform = "mps"
    language = Language.MLX
    is_plugin = True

    def jax_devices(self) -> list[jax.Device]:
        """jax-metallib has the same platform name. JAX imports each plugin as it lists devices."""
        devices = super().jax_devices()
        return devices if _PACKAGE in sys.modules else []

    def why_unusable(self) -> str | None:
        if super().jax_devices() and not self.jax_devices():
            return "JAX's mps device belongs to another plugin than jax-mps"
        return super().why_unusable()

    def problem(self, arrays: ArrayTypes = ()) -> str | None:
        try:
            has_call = hasattr(importlib.import_module(f"{_PACKAGE}.ops"), _CALL)
        except ImportError:
            return "jax-mps is not installed"
        if not has_call:
            return f"this release of jax-mps has no {_CALL}, the call that runs a kernel"
        sizes = [math.prod(array.shape) for array in arrays]
        if not all(isinstance(size, int) and size <= _MOST for size in sizes):
            return "jax-mps takes only arrays of a fixed size, below 2^31 elements"
        return self.dtype_problem(arrays)

    def status(self) -> str:
        return "available (experimental)"

    def register(self) -> None:
        """The plugin registers its own custom call."""

    def load(self, source_id: str, text: str, purpose: str) -> None:
        header, source, *names = json.loads(text)
        _USER_TEXTS[source_id] = Text(header, source, *map(tuple, names))

    def _kernel(self, plan: Plan, launch: Launch) -> _PluginKernel:
        buffers = {buffer.name: buffer for buffer in plan.buffers}
        reads = [buffers[name] for _, name in launch.reads]
        written = tuple(buffers[name].dtype for _, name in launch.writes)
        if user := launch.user_kernel:
            inputs = tuple(jax.ShapeDtypeStruct(b.shape, b.dtype) for b in reads)
            text = _USER_TEXTS[launch.source.id]
            return _PluginKernel(launch.kernel, text, inputs, written, user.threadgroup)
        dtypes = [*(buffer.dtype for buffer in reads), np.dtype("uint32")]
        inputs = tuple(jax.ShapeDtypeStruct((_FEWEST_ELEMENTS,), dtype) for dtype in dtypes)
        threadgroup = launch.grid.threads, 1, 1
        return _PluginKernel(launch.kernel, _built_in_text(launch), inputs, written, threadgroup)

    def prepare(self, plan: Plan) -> None:
        written = [name for launch in plan.launches for _, name in launch.writes]
        if len(written) > len(set(written)):
            raise CompileError("jax-mps's call takes no init_value, and writes no array twice")
        for launch in plan.launches:
            if launch.user_kernel:
                continue
            if launch.grid.threadgroups * launch.grid.threads > _MOST:
                raise CompileError(f"kernel {launch.kernel} has too many threads for jax-mps")
            for device in self.jax_devices()[:1]:
                if refusal := _refusal(self._kernel(plan, launch), device):
                    raise CompileError(refusal)

    def emit(self, plan: Plan, operands: Sequence[jax.Array], call: CallContext) -> list[jax.Array]:
        items = math.prod(call.batch)
        arrays = {buffer.name: x for buffer, x in zip(plan.inputs, operands, strict=True)}
        # These give the shapes. A result that no launch writes may hold anything, so it stays zero.
        arrays |= {b.name: jnp.zeros((*call.batch, *b.shape), b.dtype) for b in plan.results}
        for launch in plan.launches:
            given = [arrays[name] for _, name in launch.reads]
            if launch.user_kernel:
                grid = launch.user_kernel.grid
            else:
                params, _ = launch_params(launch, plan.shared_parameters(launch))
                words = np.frombuffer(params.ljust(4 * _FEWEST_ELEMENTS, b"\0"), np.uint32)
                given = [*map(_flat, given), jnp.asarray(words)]
                grid = launch.grid.threadgroups * launch.grid.threads, items, 1
            written = [name for _, name in launch.writes]
            shapes = [arrays[name].shape for name in written]
            if 0 not in grid:
                found = self._kernel(plan, launch).launch(grid, given, shapes)
                arrays.update(zip(written, found, strict=True))
        return [arrays[buffer.name] for buffer in plan.results]


MPS = Mps(APPLE_GPU)
