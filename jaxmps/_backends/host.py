"""The backends whose kernels are compiled for this processor, and run on XLA's threads."""

from .._msl.translate import Language
from .._plan import device
from .._plan.device import NVIDIA_GPU
from .._runtime.host_compiler import compile_library
from .._runtime.native import HOST_KERNELS, extension, instruction_set
from .ffi import FfiBackend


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
