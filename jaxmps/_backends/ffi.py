"""The backends in our native extension, which run a whole plan in one FFI call."""

from collections.abc import Sequence
from typing import ClassVar

import jax

from .._msl.installed import COMPAT, SOURCES
from .._msl.translate import translate
from .._plan.plan import Plan
from .._runtime.encoding import encode, text_records
from .._runtime.native import extension
from .backend import Backend, CallContext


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
