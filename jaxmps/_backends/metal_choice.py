"""Whether an Apple GPU should run a call that names no backend."""

import math
import os
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

from .backend import ArrayTypes, CompileError, apart_from_tracing
from .metal import METAL

# The array sizes at which Metal is timed against the CPU. Below the first, the CPU finishes in
# about the time of one wait for the GPU.
MEASURED_SIZES = (4 << 20, 16 << 20, 64 << 20)


def min_bytes_setting() -> int | None:
    text = os.environ.get("JAXMPS_METAL_MIN_BYTES")
    if text and not text.isdecimal():
        raise ValueError(
            "jaxmps: JAXMPS_METAL_MIN_BYTES must be a whole number of bytes, such as 16777216; "
            f"got {text!r}"
        )
    return int(text) if text else None


class Trials(NamedTuple):
    """What Metal must pass. They run the operations, so a higher layer supplies them."""

    measure_min_bytes: Callable[[], int | None]  # None if Metal is never faster
    check_answers: Callable[[], None]  # raises a RuntimeError


def _warn(message: str) -> None:
    warnings.warn(
        f"jaxmps: {message}. `python -m jaxmps` prints a report.", RuntimeWarning, stacklevel=2
    )


def _measured_min_bytes(trials: Trials) -> int | None:
    return trials.measure_min_bytes()


def _checked_max_bytes(trials: Trials) -> int:
    trials.check_answers()
    return METAL.gpu()[1]


class AutomaticUse:
    """Metal is chosen unasked only where it is faster, and only while it gives right answers."""

    def __init__(self, trials: Trials | None) -> None:
        """Without trials it is never chosen."""
        self._trials = trials
        self._results: dict[Callable[[Trials], int | None], int | None] = {}
        self._refused: set[str] = set()
        self._lock = threading.Lock()

    def suits(self, arrays: ArrayTypes) -> bool:
        if not self._trials or not arrays or METAL.dtype_problem(arrays):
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

    def _once(self, task: Callable[[Trials], int | None]) -> int | None:
        """The result of a task on the GPU. If it fails, Metal is not chosen again."""
        with self._lock:
            if self._trials and task not in self._results:
                try:
                    self._results[task] = apart_from_tracing(task, self._trials)
                except (RuntimeError, ValueError) as failure:
                    self._trials = None
                    reason = str(failure).rpartition("jaxmps: ")[2]
                    _warn(
                        f"using the cpu backend from now on, because 'metal' cannot run: {reason}"
                    )
            return self._results[task] if self._trials else None

    def note_refusal(self, operation: str, refusal: CompileError) -> None:
        with self._lock:
            is_new = operation not in self._refused
            self._refused.add(operation)
        if is_new:
            _warn(f"using the cpu backend for {operation}, because {refusal.reason}")


automatic = AutomaticUse(None)
