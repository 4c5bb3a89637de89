"""Builds the list of launches for one custom call. native/runtime/plan.cc reads it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._msl.params import pack
from .._msl.source import Source
from .._msl.variants import Variant
from .custom_call import custom_call
from .native import SOURCE_OF_KERNEL
from .target import Target

_VERSION = 1
_MAX_GROUPS = 2**31 - 1
_STORED_TYPES = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat",
    "float64": "real",
    "bool": "bool",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    role: str
    name: str
    shape: tuple[int, ...]  # of one item
    dtype: np.dtype
    base: "Buffer | None" = None  # whose memory this is, if it is a view

    def view(self, shape: Sequence[int]) -> "Buffer":
        return dataclasses.replace(self, shape=tuple(shape), base=self.base or self)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def stored_type(buffer: Buffer | None) -> str:
    """The buffer's `Type` in native/kernels/storage.h."""
    return "absent" if buffer is None else _STORED_TYPES[buffer.dtype.name]


@dataclasses.dataclass(frozen=True)
class Grid:
    variant: Variant
    groups: int  # per item
    threads: int
    cost: int  # elements visited per item


class Plan:
    """Describes one item; the runtime takes the number of items from the buffers it is given."""

    def __init__(self, target: Target, real: Any) -> None:
        self.target = target
        self.real = np.dtype(real)
        self._operands: dict[Buffer, jax.Array] = {}
        self._kept: set[Buffer] = set()
        self._results: list[Buffer] = []
        self._launches: list[tuple[str, list[Buffer | str]]] = []

    def input(self, name: str, array: jax.Array | None) -> Any:
        """None stays None. An input that no launch binds is not passed."""
        if array is None:
            return None
        buffer = Buffer("input", name, array.shape, np.dtype(array.dtype))
        self._operands[buffer] = array
        return buffer

    def keep(self, buffer: Buffer) -> None:
        """Passes an input even though no launch binds it."""
        self._kept.add(buffer)

    def output(self, name: str, shape: Sequence[int], dtype: Any = None) -> Buffer:
        return self._result("output", name, shape, dtype)

    def scratch(self, name: str, shape: Sequence[int], dtype: Any = None) -> Buffer:
        return self._result("scratch", name, shape, dtype)

    def _result(self, role: str, name: str, shape: Sequence[int], dtype: Any) -> Buffer:
        dtype = self.real if dtype is None else np.dtype(dtype)
        self._results.append(Buffer(role, name, tuple(shape), dtype))
        return self._results[-1]

    def launch(
        self,
        kernel: str,
        grid: Grid,
        params: Mapping[str, Any],
        threadgroup_reals: int = 0,
        **buffers: Buffer | None,
    ) -> None:
        """Buffers go by the kernel's parameter names; those left out are never accessed."""
        self.launch_from(SOURCE_OF_KERNEL[kernel], kernel, grid, params, buffers, threadgroup_reals)

    def launch_from(
        self,
        source: Source,
        kernel: str,
        grid: Grid,
        params: Mapping[str, Any],
        buffers: Mapping[str, Buffer | None],
        threadgroup_reals: int = 0,
        additions: Sequence[str] = (),
    ) -> None:
        """`additions` are the records that only a user's kernel has."""
        signature = source.kernels[kernel]
        if unknown := buffers.keys() - {p.name for p in signature.buffers}:
            raise TypeError(f"kernel {kernel} has no buffers named {sorted(unknown)}")
        if grid.groups > _MAX_GROUPS:
            raise ValueError(f"jaxmps: the array is too large: it needs {grid.groups} threadgroups")
        packed, options = pack(source, signature.params_type, grid.variant.real, params)
        # Metal wants a multiple of 16 bytes.
        memory = 0 if self.target.is_cpu else -(-threadgroup_reals * self.real.itemsize // 16) * 16
        head = (
            f"launch {source.id} {kernel} {grid.variant} {options} {grid.groups} {grid.threads} "
            f"{memory} {grid.cost} {packed.hex()} {len(signature.buffers)}"
        )
        bound = {name: b.base or b for name, b in buffers.items() if b is not None}
        slots = ["p" if p.is_params else bound.get(p.name, "-") for p in signature.buffers]
        self._launches.append((head, [*slots, *additions]))

    def run(self, wanted: Any) -> Any:
        """Makes the call, and returns the pytree `wanted` with arrays in place of its buffers."""
        bound = {slot for _, slots in self._launches for slot in slots} | self._kept
        operands = {buffer: array for buffer, array in self._operands.items() if buffer in bound}
        buffers = [*operands, *self._results]
        numbers: dict[Buffer | str, str] = {buffer: str(i) for i, buffer in enumerate(buffers)}
        words = [f"plan {_VERSION}"]
        words += [f"{b.role} {b.name} {b.dtype.name} {b.size}" for b in buffers]
        for head, slots in self._launches:
            words += [head, *(slot if isinstance(slot, str) else numbers[slot] for slot in slots)]
        types = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in self._results]
        arrays = custom_call(self.target, " ".join(words), list(operands.values()), types)
        return jax.tree.map(dict(zip(self._results, arrays, strict=True)).get, wanted)
