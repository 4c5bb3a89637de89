"""Kernels compiled by Metal, and run on an Apple GPU over XLA's CPU arrays."""

import dataclasses
from collections.abc import Sequence

import jax

from .._msl.translate import Language
from .._plan.device import APPLE_GPU
from .._plan.plan import Plan
from .._runtime.encoding import encode
from .._runtime.native import extension
from .backend import ArrayTypes, CallContext, CompileError
from .ffi import GpuBackend


def compile_plan(text: str) -> None:
    try:
        extension.prepare_metal(text)
    except RuntimeError as error:
        raise CompileError(str(error)) from None


class Metal(GpuBackend):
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
