"""Whether an Apple GPU can run a call, and whether it should."""

import concurrent.futures
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .native import extension

# The array sizes at which Metal is timed against the CPU. Below the first, the CPU finishes in
# about the time of one wait for the GPU.
MEASURED_SIZES = (4 << 20, 16 << 20, 64 << 20)

_Result = TypeVar("_Result")


class CompileError(RuntimeError):
    """Metal cannot compile or launch a plan's kernels."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"jaxmps: {reason}")
        self.reason = reason


def device_problem() -> str | None:
    try:
        extension.open_metal_gpu()
    except RuntimeError as error:
        return str(error)
    return None


def type_problem(arrays: Sequence[Any]) -> str | None:
    if any(array.dtype == "float64" for array in arrays):
        return "Apple GPUs have no float64; use float32 or backend='cpu'"
    return None


def compile_plan(plan: str) -> None:
    try:
        extension.prepare_metal(plan)
    except RuntimeError as error:
        raise CompileError(str(error)) from None


def min_bytes_setting() -> int | None:
    text = os.environ.get("JAXMPS_METAL_MIN_BYTES")
    if text and not text.isdecimal():
        raise ValueError(
            "jaxmps: JAXMPS_METAL_MIN_BYTES must be a whole number of bytes, such as 16777216; "
            f"got {text!r}"
        )
    return int(text) if text else None


# These two import late because they call the operations, which import this module.
def _measured_min_bytes() -> int | None:
    from .._selftest.crossover import saved_or_measured

    return saved_or_measured().min_bytes


def _checked_max_bytes() -> int:
    from .._selftest.known_answers import check_known_answers

    check_known_answers("metal")
    return extension.open_metal_gpu()[1]


def _warn(message: str) -> None:
    warnings.warn(
        f"jaxmps: {message}. `python -m jaxmps` prints a report.", RuntimeWarning, stacklevel=2
    )


class AutomaticUse:
    """Metal is chosen unasked only where it is faster, and only while it gives right answers."""

    def __init__(self, is_mac: bool) -> None:
        self._allowed = is_mac
        self._results: dict[Callable[[], object], Any] = {}
        self._refused: set[str] = set()
        self._lock = threading.Lock()

    def suits(self, arrays: Sequence[Any]) -> bool:
        if not self._allowed or not arrays or type_problem(arrays):
            return False
        sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays]
        # A symbolic size may turn out small.
        if not all(isinstance(size, int) for size in sizes):
            return False
        min_bytes = min_bytes_setting()
        if min_bytes is None and max(sizes) >= MEASURED_SIZES[0]:
            min_bytes = self._once(_measured_min_bytes)
        return min_bytes is not None and min_bytes <= max(sizes) <= self._max_bytes()

    def is_trusted(self) -> bool:
        return self._max_bytes() > 0

    def _max_bytes(self) -> int:
        """In one buffer; negative if Metal fails its check."""
        return self._once(_checked_max_bytes) or -1

    def _once(self, task: Callable[[], _Result]) -> _Result | None:
        """The result of a task on the GPU. If it fails, Metal is not chosen again."""
        with self._lock:
            if self._allowed and task not in self._results:
                try:
                    # We are inside a lowering rule. A new thread has none of its trace or settings.
                    with concurrent.futures.ThreadPoolExecutor(1) as pool:
                        self._results[task] = pool.submit(task).result()
                except (RuntimeError, ValueError) as failure:
                    self._allowed = False
                    reason = str(failure).rpartition("jaxmps: ")[2]
                    _warn(
                        f"using the cpu backend from now on, because 'metal' cannot run: {reason}"
                    )
            return self._results[task] if self._allowed else None

    def note_refusal(self, operation: str, refusal: CompileError) -> None:
        with self._lock:
            is_new = operation not in self._refused
            self._refused.add(operation)
        if is_new:
            _warn(f"using the cpu backend for {operation}, because {refusal.reason}")


automatic = AutomaticUse(sys.platform == "darwin")
