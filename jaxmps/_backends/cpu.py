"""Kernels compiled for this processor, run on XLA's threads."""

from .._msl.translate import Language
from .._plan import device
from .._runtime.native import HOST_KERNELS, extension, instruction_set
from .ffi import HostBackend


class Cpu(HostBackend):
    name = "cpu"
    platform = "cpu"
    language = Language.HOST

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
