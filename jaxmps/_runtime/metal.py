"""Whether an Apple GPU can run a call, and whether it should."""

import concurrent.futures
import math
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from .native import extension

# An estimate, not a measurement: docs/backends.md gives the reasoning.
DEFAULT_MIN_BYTES = 16 << 20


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


def min_bytes() -> int:
    text = os.environ.get("JAXMPS_METAL_MIN_BYTES") or str(DEFAULT_MIN_BYTES)
    if not text.isdecimal():
        raise ValueError(
            f"jaxmps: JAXMPS_METAL_MIN_BYTES must be a whole number of bytes, such as "
            f"{DEFAULT_MIN_BYTES}; got {text!r}"
        )
    return int(text)


def _first_use_problem() -> str | None:
    # Imported here because the check calls the operations, which import this module.
    from .._selftest.known_answers import known_answer_problem

    # We are inside a lowering rule. A new thread has none of its trace, mesh or settings.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return device_problem() or pool.submit(known_answer_problem, "metal").result()


class AutomaticUse:
    """Metal is chosen unasked only after it has passed a check, and never after it has failed."""

    def __init__(self, is_mac: bool) -> None:
        self._allowed = is_mac
        self._max_bytes = 0  # in one buffer; known once the check has passed
        self._lock = threading.RLock()

    def suits(self, arrays: Sequence[Any]) -> bool:
        if not self._allowed or not arrays or type_problem(arrays):
            return False
        sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays]
        # A symbolic size may turn out small.
        if not all(isinstance(size, int) for size in sizes) or max(sizes) < min_bytes():
            return False
        return self.is_trusted() and max(sizes) <= self._max_bytes

    def is_trusted(self) -> bool:
        with self._lock:
            if self._allowed and not self._max_bytes:
                if problem := _first_use_problem():
                    self.give_up(problem)
                else:
                    self._max_bytes = extension.open_metal_gpu()[1]
            return self._allowed

    def give_up(self, reason: str) -> None:
        with self._lock:
            was_allowed, self._allowed = self._allowed, False
        if was_allowed:
            warnings.warn(
                f"jaxmps: using the cpu backend from now on, because 'metal' cannot run: {reason}. "
                f"`python -m jaxmps` prints a report.",
                RuntimeWarning,
                stacklevel=2,
            )


automatic = AutomaticUse(sys.platform == "darwin")
