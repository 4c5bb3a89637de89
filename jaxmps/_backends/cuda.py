"""Kernels compiled by NVRTC, and run on XLA's stream."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import jax

from .._msl.params import encode_params
from .._msl.translate import Language
from .._msl.variants import Layout, Variant
from .._plan.device import ANY_NVIDIA_GPU, SIMD_WIDTH, nvidia_gpu
from .._plan.plan import Launch, Plan
from .._runtime.encoding import encode
from .._runtime.native import extension
from .backend import ArrayTypes, CallContext
from .ffi import GpuBackend

# From this many elements, a launch is compiled for its own sizes, which saves up to a third.
_LARGE_LAUNCH = 1 << 21
# NVRTC runs on these threads while XLA compiles the rest of the program.
_COMPILING = ThreadPoolExecutor(thread_name_prefix="jaxmps")


def nvrtc_candidates() -> list[str]:
    """The NVRTC libraries to try, in order.

    The CUDA version of JAX's plugin comes first, since the driver may be too old for another.
    Within a version, NVIDIA's wheels come first, since jax[cuda12] and jax[cuda13] install those.
    """
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    found = [str(path) for root in roots for path in Path(root).glob("*/lib/libnvrtc.so.*")]
    candidates = [*sorted(found), "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
    matching = [
        f"libnvrtc.so.{n}" for n in (12, 13) if importlib.util.find_spec(f"jax_cuda{n}_plugin")
    ]
    return sorted(candidates, key=lambda path: Path(path).name not in matching)


def _architecture(device: jax.Device) -> int:
    return int(device.compute_capability.replace(".", ""))


@functools.cache
def nvrtc_problem() -> str | None:
    try:
        supported = extension.nvrtc_architectures()
    except RuntimeError as error:
        return str(error)
    for device in CUDA.jax_devices():
        if _architecture(device) not in supported:
            return (
                f"the installed NVRTC cannot compile for compute capability "
                f"{device.compute_capability} ({device.device_kind})"
            )
    return None


@dataclasses.dataclass(frozen=True)
class _Specialised(Variant):
    shared: int  # a bit for each of the launch's sharable parameters
    overlaps: bool  # whether a result may have the memory of an input
    is_last: bool  # whether it ends its custom call, so that a kernel of XLA's may come next
    resident_threads: int
    params: bytes  # empty unless they are compiled in as constants

    @property
    def macros(self) -> dict[str, str]:
        overlap = {"BUFFERS_OVERLAP": "1"} if self.overlaps else {}
        resident = {"RESIDENT_THREADS": str(self.resident_threads)} if self.resident_threads else {}
        words = ",".join(f"{word}u" for word in memoryview(self.params).cast("I"))
        params = {"FIXED_PARAMS": words} if words else {}
        followed = {} if self.is_last else {"NEXT_LAUNCH_IS_OURS": "1"}
        shared = {"FIXED_SHARED": str(self.shared)}
        return super().macros | shared | overlap | followed | resident | params


def _gains_from_sizes(launch: Launch) -> bool:
    """Constant sizes slow a norm's strided backward kernels over columns or whole planes."""
    if launch.grid.variant.layout is not Layout.STRIDED:
        return True
    options = launch.params.get("options")
    is_planar = isinstance(options, Mapping) and options.get("planar")
    return launch.kernel != "norm_plane_backward" and (
        launch.kernel != "norm_backward" or bool(is_planar)
    )


def _adapted(launch: Launch, plan: Plan, call: CallContext) -> Launch:
    grid = launch.grid
    if launch.user_kernel:
        # native/compat/user/cuda.h assumes whole SIMD groups.
        grid = dataclasses.replace(grid, threads=grid.threads + -grid.threads % SIMD_WIDTH)
    else:
        shared = sum(1 << launch.sharable.index(name) for name in plan.shared_parameters(launch))
        bound = {name for _, name in launch.reads + launch.writes}
        overlaps = any({buffer.name, buffer.aliases} <= bound for buffer in plan.results)
        struct = launch.source.kernels[launch.kernel].params_type
        params, _ = encode_params(launch.source, struct, grid.variant.real, launch.params)
        is_large = not call.is_exported and grid.cost * math.prod(call.batch) >= _LARGE_LAUNCH
        variant = _Specialised(
            **vars(grid.variant),
            shared=shared,
            overlaps=overlaps,
            is_last=launch is plan.launches[-1],
            resident_threads=grid.resident_threads,
            params=params if is_large and _gains_from_sizes(launch) else b"",
        )
        grid = dataclasses.replace(grid, variant=variant)
    return dataclasses.replace(launch, grid=grid)


class Cuda(GpuBackend):
    name = "cuda"
    platform = "cuda"
    ffi_platform = "CUDA"
    language = Language.CUDA
    # XLA's dynamic slice fusion would pass slices at any offset, and wide loads need alignment.
    needs_whole_buffers = True

    def register(self) -> None:
        super().register()
        extension.set_nvrtc_candidates(nvrtc_candidates())

    def tailored(self) -> Self:
        if not (devices := self.jax_devices()):
            return self
        multiprocessors = min(device.core_count for device in devices)
        memory = min(device.shared_memory_per_block_optin for device in devices)
        return dataclasses.replace(self, device=nvidia_gpu(multiprocessors, memory))

    def problem(self, arrays: ArrayTypes = ()) -> str | None:
        return nvrtc_problem()

    def emit(self, plan: Plan, operands: Sequence[jax.Array], call: CallContext) -> list[jax.Array]:
        plan = Plan(plan.buffers, tuple(_adapted(launch, plan, call) for launch in plan.launches))
        if not call.is_exported and not any(launch.user_kernel for launch in plan.launches):
            for architecture in set(map(_architecture, self.jax_devices())):
                _COMPILING.submit(extension.precompile_cuda, encode(plan), architecture)
        return super().emit(plan, operands, call)


CUDA = Cuda(ANY_NVIDIA_GPU)
