"""What `python -m jaxmps` prints: Markdown, to be pasted into a bug report."""

import dataclasses
import functools
import importlib.metadata
import os
import platform
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jaxlib
import numpy as np

from .._backends import choice
from .._backends.backend import REFERENCE, Backend, devices_on
from .._backends.mps import MPS
from .._backends.registry import BACKENDS
from .._policy import metal_min_bytes_setting
from .._version import __version__
from . import crossover
from .cases import CHANNELS, SIDE, Case, all_cases
from .trial import Trial, run_times

_SETTINGS = ("JAX", "XLA_FLAGS", "MTL_")
_SECONDS_OF_TIMING = 0.1


def print_machine() -> None:
    print(
        f"- jaxmps {__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"numpy {np.__version__}, Python {platform.python_version()}"
    )
    print(f"- {platform.platform()}, {os.cpu_count()} processors")
    print("- default devices:", ", ".join(f"{d.platform} ({d.device_kind})" for d in jax.devices()))
    for name in sorted(name for name in os.environ if name.startswith(_SETTINGS)):
        print(f"- {name}={os.environ[name]}")
    for backend in BACKENDS.values():
        problem = backend.why_unusable()
        status = f"unavailable: {problem}" if problem else backend.status()
        print(f"- backend {backend.name}: {status}")
    print(f"- backend {REFERENCE.name}: available")


class Table:
    """Prints each row as it comes, so that a crash shows how far the run got."""

    def __init__(self, caption: str, **widths: int) -> None:
        self._widths = list(widths.values())
        print(f"\n{caption}\n")
        self.row(*(title.replace("_", " ") for title in widths))
        self.row(*("-" * width for width in self._widths))

    def row(self, *cells: str) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3f}"


class Outcome(NamedTuple):
    result: str
    reason: str
    cells: tuple[str, str] = ("", "")  # the error and the time


def measure(trial: Trial, backend: str | None, device: jax.Device) -> Outcome:
    try:
        run = trial.compile(backend, device)
        error = trial.error(run())
        seconds = statistics.median(run_times(run, _SECONDS_OF_TIMING))
    except (RuntimeError, ValueError) as failure:
        return Outcome("FAILED", str(failure))
    result = "ok" if trial.accepts(error) else "MISMATCH"
    return Outcome(result, f"error {error:.1e}", (f"{error:.1e}", _milliseconds(seconds)))


def check_operations(backends: Sequence[Backend], batch: int) -> list[str]:
    """Prints a row for each case on each backend, and returns what went wrong."""
    table = Table(
        f"Forward and backward, on {batch}x{SIDE}x{SIDE}x{CHANNELS} arrays except in the first "
        f"two cases. Errors are relative, against float64.",
        case=35,
        backend=9,
        error=7,
        ms=9,
        XLA_error=9,
        XLA_ms=8,
        result=8,
    )
    failures = []
    for case in all_cases(batch):
        trial = Trial(case)
        plain: dict[jax.Device, Sequence[str]] = {}
        for backend in backends:
            device = backend.jax_devices()[0]
            if device not in plain:
                plain[device] = measure(trial, REFERENCE.name, device).cells
            result, reason, cells = measure(trial, backend.name, device)
            table.row(case.name, backend.name, *cells, *plain[device], result)
            if result != "ok":
                failures.append(f"{case.name} on {backend.name}: {reason}")
    return failures


def print_crossover() -> list[str]:
    """Prints the measurement behind the automatic choice, and returns what went wrong."""
    try:
        measured, setting = crossover.saved_or_measured(), metal_min_bytes_setting()
    except (RuntimeError, ValueError) as failure:
        return [f"timing metal against cpu: {failure}"]
    table = Table(
        f"Metal against the CPU, measured once. To measure again, delete {crossover.saved_path()}",
        case=10,
        bytes=10,
        metal_ms=9,
        cpu_ms=9,
    )
    for probe, array_bytes, *seconds in measured.timings:
        table.row(probe, str(array_bytes), *map(_milliseconds, seconds))
    min_bytes = measured.min_bytes if setting is None else setting
    when = "never" if min_bytes is None else f"for arrays of {min_bytes} bytes or more"
    print(f"\nMetal is chosen unasked: {when}{'' if setting is None else ', as set'}.")
    return []


# By JAX's name for the platform.
_OTHER_PLUGINS = {"mtl": "jax-graft", "metal": "metaljax", "METAL": "jax-metal"}


@dataclasses.dataclass(frozen=True)
class Plugin:
    package: str
    device: jax.Device

    @property
    def title(self) -> str:
        versions = [d.version for d in importlib.metadata.distributions(name=self.package)]
        return " ".join([self.package, *versions[:1]])

    def routes(self) -> Iterator[str]:
        """What a call that names no backend gets there, and why."""
        if self.device not in MPS.jax_devices():
            yield "Calls run as plain JAX, because this plugin has no way to run a kernel."
        elif reason := choice.why_no_plugin_kernels():
            yield f"Calls run as plain JAX, because {reason}."
            reason = choice.why_no_plugin_norms()
            yield f"Layer and RMS norm {'do not ' * bool(reason)}use the plugin's fused calls" + (
                f", because {reason}." if reason else "."
            )
        else:
            yield "Calls run jaxmps's kernels: the plugin has the call, and it passed the check."


def find_plugins() -> list[Plugin]:
    packages = {MPS.platform: "jax-mps"} | _OTHER_PLUGINS
    return [Plugin(p, device) for name, p in packages.items() for device in devices_on(name)[:1]]


def _as_usual(case: Case, *arrays: jax.Array, backend: str | None) -> jax.Array:
    assert case.usual
    return case.usual(*arrays)


def check_plugin(plugin: Plugin, batch: int) -> list[str]:
    """Prints a row for each case, and returns what went wrong."""
    print(f"\nOn the device of {plugin.title}:", *plugin.routes())
    table = Table(
        f"Forward and backward there, on {batch}x{SIDE}x{SIDE}x{CHANNELS} arrays: as jaxmps "
        "chooses, with the reference backend, and by the formulas of flax and optax.",
        case=35,
        error=7,
        ms=9,
        plain_error=11,
        plain_ms=9,
        flax_error=10,
        flax_ms=9,
        result=8,
    )
    failures = []
    for case in all_cases(batch):
        trial = Trial(case)
        ours = {name: measure(trial, name, plugin.device) for name in (None, REFERENCE.name)}
        cells = [cell for outcome in ours.values() for cell in outcome.cells]
        if case.usual:
            usual = trial.of(functools.partial(_as_usual, case))
            cells += measure(usual, None, plugin.device).cells
        wrong = {name: outcome for name, outcome in ours.items() if outcome.result != "ok"}
        result = next((outcome.result for outcome in wrong.values()), "ok")
        table.row(case.name, *cells, *[""] * (6 - len(cells)), result)
        failures += [
            f"{case.name} on {plugin.package}, with backend={name!r}: {outcome.reason}"
            for name, outcome in wrong.items()
        ]
    return failures
