"""What every backend provides."""

import abc
import concurrent.futures
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Protocol, Self, TypeVar

import jax

from .._msl.translate import Language
from .._plan.device import Device
from .._plan.plan import Buffer, Plan


@dataclasses.dataclass(frozen=True)
class Reference:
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


def apart_from_tracing(task: Callable[..., _Result], *args: object) -> _Result:
    """For work inside a lowering rule. A new thread has none of its trace or settings."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(task, *args).result()


class CallSite(Protocol):
    """The place in a program at which a plan is being lowered."""

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axes, over which the plan is repeated."""

    @property
    def is_exported(self) -> bool: ...

    def custom_call(
        self,
        target: str,
        operands: Sequence[jax.Array],
        results: Sequence[Buffer],
        aliases: Mapping[int, int],
        whole_buffers: bool,
        **attributes: str,
    ) -> list[jax.Array]:
        """One call for all items. `aliases` maps operands' numbers to results'.

        With `whole_buffers`, XLA may not pass a pointer into a larger array in place of a slice.
        """


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Runs the plans that were shaped for its device."""

    name: ClassVar[str]  # as `backend=` takes it
    platform: ClassVar[str]  # JAX's, which its arrays are on
    language: ClassVar[Language]
    is_for_debugging: ClassVar[bool] = False
    # Whether a plugin runs the program in XLA's place. JAX learns of its platform only late.
    is_plugin: ClassVar[bool] = False

    device: Device

    def jax_devices(self) -> list[jax.Device]:
        return devices_on(self.platform)

    def tailored(self) -> Self:
        """The same with this machine's own `Device`, for a program that will run nowhere else."""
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
        """For the report of a machine that can run it."""
        return "available"

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Called as a plan is traced. After a CompileError another backend can still take over."""

    @abc.abstractmethod
    def register(self) -> None:
        """Called at import, so that a program loaded from an export finds all it needs."""

    @abc.abstractmethod
    def load(self, source_id: str, text: str, purpose: str) -> None:
        """Makes known a text in its language. `purpose` starts the error if it needs a compiler."""

    @abc.abstractmethod
    def emit(self, plan: Plan, operands: Sequence[jax.Array], site: CallSite) -> list[jax.Array]:
        """The plan's results. Operands have the site's batch axes; shared ones have fewer items."""
