"""The backends in our native extension, which run a whole plan in one FFI call. See cuda.py too."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax

from .._msl.installed import COMPAT, SOURCES
from .._msl.translate import Language, translate
from .._plan import device
from .._plan.device import APPLE_GPU, NVIDIA_GPU
from .._plan.plan import Plan
from .._runtime.encoding import encode, text_records
from .._runtime.host_compiler import compile_library
from .._runtime.native import HOST_KERNELS, extension, instruction_set
from .backend import ArrayTypes, Backend, CallContext, CompileError


class FfiBackend(Backend):
    ffi_platform: ClassVar[str] = "cpu"  # the platform as XLA's FFI spells it
    needs_whole_buffers: ClassVar[bool] = False

    @property
    def target(self) -> str:
        return f"jaxmps_{self.name}"

    def register(self) -> None:
        stages = extension.handlers()[self.name]
        jax.ffi.register_ffi_target(self.target, stages, platform=self.ffi_platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(self.target)

    def emit(self, plan: Plan, operands: Sequence[jax.Array], call: CallContext) -> list[jax.Array]:
        text = encode(plan) + (text_records(plan, self.language) if call.is_exported else "")
        return call.custom_call(self.target, plan, text, operands, self.needs_whole_buffers)


class GpuBackend(FfiBackend):
    """Hands a kernel's source to the GPU's compiler when the kernel is first needed."""

    def register(self) -> None:
        super().register()
        for source in SOURCES:
            self.load(source.id, translate(source, self.language, COMPAT))

    def load(self, source_id: str, text: str, purpose: str = "") -> None:
        extension.register_source(self.name, source_id, text)


class HostBackend(FfiBackend):
    """Runs libraries that a C++ compiler made. The built-in kernels come precompiled."""

    platform = "cpu"
    language = Language.HOST

    def load(self, source_id: str, text: str, purpose: str) -> None:
        extension.load_host_kernels(self.name, str(compile_library(text, purpose)))


class Cpu(HostBackend):
    name = "cpu"

    def register(self) -> None:
        super().register()
        self.use_instruction_set(instruction_set())

    def use_instruction_set(self, name: str) -> None:
        """Every later call runs the kernels built for `name`."""
        if name not in extension.instruction_sets():
            raise ValueError(
                f"jaxmps: JAXMPS_CPU_ISA is {name!r}, but this processor runs only "
                f"{', '.join(extension.instruction_sets())}"
            )
        extension.load_host_kernels(self.name, str(HOST_KERNELS / f"{name}.so"))

    def status(self) -> str:
        return f"available, with {instruction_set()}"


CPU = Cpu(device.CPU)


class Simulator(HostBackend):
    """Runs any device's plans thread by thread, and reports races and stray accesses."""

    name = "simulator"
    is_for_debugging = True

    def register(self) -> None:
        super().register()
        # The first library has the kernel variants for GPU plans, and the second for CPU plans.
        for library in "simulator", instruction_set():
            extension.load_host_kernels(self.name, str(HOST_KERNELS / f"{library}.so"))


SIMULATOR = Simulator(NVIDIA_GPU)


def compile_plan(text: str) -> None:
    try:
        extension.prepare_metal(text)
    except RuntimeError as error:
        raise CompileError(str(error)) from None


class Metal(GpuBackend):
    """Kernels compiled by Metal, and run on an Apple GPU over XLA's CPU arrays."""

    name = "metal"
    platform = "cpu"
    language = Language.METAL

    def gpu(self) -> tuple[str, int]:
        """The GPU's name and its largest buffer size in bytes. Raises an error without a GPU."""
        return extension.open_metal_gpu()

    def problem(self, arrays: ArrayTypes = ()) -> str | None:
        try:
            self.gpu()
        except RuntimeError as error:
            return str(error)
        return self.dtype_problem(arrays)

    def status(self) -> str:
        return "{}, for arrays of up to {} bytes".format(*self.gpu())

    def prepare(self, plan: Plan) -> None:
        compile_plan(encode(plan))

    def emit(self, plan: Plan, operands: Sequence[jax.Array], call: CallContext) -> list[jax.Array]:
        # MSL forbids a kernel's buffers to overlap, so every result gets its own memory.
        unaliased = tuple(dataclasses.replace(buffer, aliases=None) for buffer in plan.buffers)
        return super().emit(Plan(unaliased, plan.launches), operands, call)


METAL = Metal(APPLE_GPU)
