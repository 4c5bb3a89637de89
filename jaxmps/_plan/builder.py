"""Collects buffers and launches into a plan, and refuses those that could not run."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from .._msl.installed import SOURCE_OF_KERNEL
from .._msl.params import Fields
from .._msl.source import Source
from .device import Setting, ceil_div
from .plan import Buffer, Grid, Launch, Plan, Role, UserKernel, frozen

_MAX_THREADGROUPS = 2**31 - 1
_DTYPE_OPTIONS = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat",
    "float64": "real",
    "bool": "bool",
}


def dtype_option(buffer: Buffer | None) -> str:
    """The buffer's `Dtype` in native/kernels/lib/storage.h."""
    return "absent" if buffer is None else _DTYPE_OPTIONS[buffer.dtype.name]


class PlanBuilder:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self._buffers: dict[str, Buffer] = {}
        self._needed: set[str] = set()
        self._launches: list[Launch] = []

    def _add(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike | None,
        role: Role,
        aliases: str | None = None,
    ) -> Buffer:
        while name in self._buffers:
            name += "_"
        dtype = self.setting.real if dtype is None else np.dtype(dtype)
        self._buffers[name] = Buffer(name, tuple(shape), dtype, role, aliases=aliases)
        return self._buffers[name]

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """An input is left out of the plan unless a launch binds it or it is passed to `keep`."""
        return self._add(name, shape, dtype, Role.INPUT)

    def keep(self, buffer: Buffer) -> None:
        self._needed.add(buffer.name)

    def output(self, name: str, shape: Sequence[int], dtype: DTypeLike | None = None) -> Buffer:
        """The default dtype is that of the arithmetic."""
        return self._add(name, shape, dtype, Role.OUTPUT)

    def scratch(self, name: str, shape: Sequence[int], dtype: DTypeLike | None = None) -> Buffer:
        return self._add(name, shape, dtype, Role.SCRATCH)

    def output_in_place(self, name: str, of: Buffer) -> Buffer:
        """An output that may take an input's memory, if nothing else still needs that input."""
        if of.role is not Role.INPUT or any(b.aliases == of.name for b in self._buffers.values()):
            raise ValueError(f"{name} can alias only an input that nothing else does; got {of}")
        self.keep(of)
        return self._add(name, of.shape, of.dtype, Role.OUTPUT, aliases=of.name)

    def launch(
        self,
        kernel: str,
        grid: Grid,
        params: Fields,
        buffers: Mapping[str, Buffer | None],
        threadgroup_reals: int = 0,
    ) -> None:
        """Adds a launch of a built-in kernel. `buffers` are keyed by its parameters' names."""
        device = self.setting.device
        # Metal wants a multiple of 16 bytes.
        memory = ceil_div(threadgroup_reals * self.setting.real.itemsize, 16) * 16
        memory = 0 if device.is_cpu else memory
        most = device.tile_bytes if "tiling" in params else device.threadgroup_bytes
        if grid.threads > device.max_threads or memory > most:
            raise ValueError(
                f"{kernel} asks for {grid.threads} threads and {memory} bytes, beyond {device}"
            )
        self.launch_from(SOURCE_OF_KERNEL[kernel], kernel, grid, params, buffers, memory)

    def launch_from(
        self,
        source: Source,
        kernel: str,
        grid: Grid,
        params: Fields,
        buffers: Mapping[str, Buffer | None],
        threadgroup_bytes: int = 0,
        user_kernel: UserKernel | None = None,
    ) -> None:
        parameters = {p.name: p for p in source.kernels[kernel].buffers}
        if unknown := buffers.keys() - parameters.keys():
            raise TypeError(f"kernel {kernel} has no buffers named {sorted(unknown)}")
        if grid.threadgroups > _MAX_THREADGROUPS:
            raise ValueError(
                f"jaxmps: the array is too large: it needs {grid.threadgroups} threadgroups"
            )
        bound = {name: buffer.name for name, buffer in buffers.items() if buffer is not None}
        results = {b.name for b in self._buffers.values() if b.role is not Role.INPUT}
        finished = results & {b.name for b in buffers.values() if b and b.role is Role.INPUT}
        reads = tuple(
            (p, b) for p, b in bound.items() if parameters[p].is_read_only or b in finished
        )
        writes = tuple(pair for pair in bound.items() if pair not in reads)
        launch = Launch(
            source, kernel, grid, threadgroup_bytes, frozen(params), reads, writes, user_kernel
        )
        self._check_inputs_are_intact(launch)
        self._needed.update(bound.values())
        self._launches.append(launch)

    def _check_inputs_are_intact(self, launch: Launch) -> None:
        written = [self._buffers[name] for earlier in self._launches for _, name in earlier.writes]
        for _, name in launch.reads:
            if any(buffer.aliases == name for buffer in written):
                raise ValueError(f"{launch.kernel} reads {name}, which may have been overwritten")
        for _, name in launch.writes:
            if self._buffers[name].role is Role.INPUT:
                raise ValueError(f"{launch.kernel} writes {name}, which is an input")

    def build(self) -> Plan:
        buffers = self._buffers.values()
        inputs = [b for b in buffers if b.role is Role.INPUT and b.name in self._needed]
        results = [b for b in buffers if b.role is not Role.INPUT]
        return Plan((*inputs, *results), tuple(self._launches))
