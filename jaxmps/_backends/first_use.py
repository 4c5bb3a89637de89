"""The checks that an Apple GPU must pass before it is chosen automatically.

They run the operations, which this layer cannot import, so _selftest/ installs them.
"""

import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from .backend import outside_trace

_Result = TypeVar("_Result")


class FirstUseCheck(Generic[_Result]):
    """A task that runs once, when its outcome is first needed. It fails by raising an error."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.install(None)

    def install(self, task: Callable[[], _Result] | None) -> None:
        """Also forgets any earlier outcome. Without a task, the check never passes."""
        self.task, self._has_run = task, False
        self.result: _Result | None = None
        self.failure: str | None = None

    def passes(self) -> bool:
        with self._lock:
            if self.task and not self._has_run:
                try:
                    self.result = outside_trace(self.task)
                except (RuntimeError, ValueError) as error:
                    self.failure = str(error).rpartition("jaxmps: ")[2]
                self._has_run = True
        return self._has_run and self.failure is None


class MetalSizes(NamedTuple):
    """The array sizes, in bytes, from which Metal beats the CPU. None means that it never does."""

    usual: int | None
    depthwise: int | None  # a convolution does more work for each byte, so it may win sooner


METAL_ANSWERS = FirstUseCheck[None]()
METAL_CROSSOVER = FirstUseCheck[MetalSizes]()
PLUGIN_KERNELS = FirstUseCheck[None]()
# This one checks the plugin's own fused layer and RMS norm.
PLUGIN_NORMS = FirstUseCheck[None]()
