"""What every backend provides."""

import abc
import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, Self, TypeVar

import jax

from .._msl.translate import Language
from .._plan.device import Device
from .._plan.plan import Plan


@dataclasses.dataclass(frozen=True)
class Reference:
    """Stands for `backend="reference"`, which runs plain JAX and no kernels."""

    name: str = "reference"


REFERENCE = Reference()


ArrayTypes = Sequence[jax.core.ShapedArray]
_Result = TypeVar("_Result")


class CompileError(RuntimeError):
    """A backend cannot compile or launch a plan's kernels."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"jaxmps: {reason}")
        self.reason = reason


def devices_on(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def outside_trace(task: Callable[[], _Result]) -> _Result:
    """Runs JAX code from inside a lowering rule, on a thread that has no trace or settings."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(task).result()


@dataclasses.dataclass(frozen=True)
class CallContext(abc.ABC):
    """What a backend knows about the call that it is lowering. _jax/call.py implements it."""

    batch: tuple[int, ...]  # the leading axes, over which the plan is repeated
    is_exported: bool

    @abc.abstractmethod
    def custom_call(
        self, target: str, plan: Plan, text: str, operands: Sequence[jax.Array], whole_buffers: bool
    ) -> list[jax.Array]:
        """Emits one call for the whole batch. `text` is the plan as the runtime reads it.

        With `whole_buffers`, XLA may not pass a pointer into a larger array in place of a slice.
        """


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Runs the plans that were made for its device."""

    name: ClassVar[str]  # as `backend=` takes it
    platform: ClassVar[str]  # the JAX platform that its arrays are on
    language: ClassVar[Language]
    is_for_debugging: ClassVar[bool] = False
    # Whether a plugin runs the program in XLA's place. JAX learns of its platform only late.
    is_plugin: ClassVar[bool] = False

    device: Device

    def jax_devices(self) -> list[jax.Device]:
        return devices_on(self.platform)

    def tailored(self) -> Self:
        """This backend with this machine's exact `Device`, for a program that is not exported."""
        return self

    def problem(self, arrays: ArrayTypes = ()) -> str | None:
        """Why it cannot run a call with these operands and results, even on its own platform."""
        return self.dtype_problem(arrays)

    def dtype_problem(self, arrays: ArrayTypes) -> str | None:
        if not self.device.has_float64 and any(array.dtype == "float64" for array in arrays):
            return f"{self.device.name}s have no float64; use float32 or backend='cpu'"
        return None

    def why_unusable(self) -> str | None:
        """None if this machine can run it."""
        return self.problem() if self.jax_devices() else f"JAX has no {self.platform} device"

    def status(self) -> str:
        """What `python -m jaxmps` says of it, if it is usable."""
        return "available"

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Called as a plan is traced. After a CompileError another backend can still take over."""

    @abc.abstractmethod
    def register(self) -> None:
        """Called at import, so that a program loaded from an export finds all it needs."""

    @abc.abstractmethod
    def load(self, source_id: str, text: str, purpose: str) -> None:
        """Registers kernel source. `purpose` starts the error message if a compiler is missing."""

    @abc.abstractmethod
    def emit(self, plan: Plan, operands: Sequence[jax.Array], call: CallContext) -> list[jax.Array]:
        """Returns the plan's results. Operands have `call.batch` axes, shorter if shared."""
