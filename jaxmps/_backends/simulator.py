"""Runs any device's plans on the CPU, thread by thread, and reports races and stray accesses."""

from .._msl.translate import Language
from .._plan.device import NVIDIA_GPU
from .._runtime.native import HOST_KERNELS, extension, instruction_set
from .ffi import HostBackend


class Simulator(HostBackend):
    name = "simulator"
    platform = "cpu"
    language = Language.HOST
    is_for_debugging = True

    def register(self) -> None:
        super().register()
        # The first has the variants that GPUs' plans ask for, and the second those of a CPU's.
        for library in "simulator", instruction_set():
            extension.load_host_kernels(self.name, str(HOST_KERNELS / f"{library}.so"))


SIMULATOR = Simulator(NVIDIA_GPU)
