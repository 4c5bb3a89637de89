"""Checks every operation on every backend here, and prints Markdown for a bug report."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jaxlib
import numpy as np

from ._backends import choice
from ._backends.backend import REFERENCE, Backend, devices_on
from ._backends.choice import BACKENDS
from ._backends.ffi import CPU, METAL
from ._backends.mps import MPS
from ._policy import metal_min_bytes_setting
from ._selftest.apple_checks import crossover_path, metal_crossover
from ._selftest.cases import CHANNELS, SIDE, Trial, all_cases, run_times
from ._selftest.table import Table, milliseconds
from ._version import __version__

_SETTINGS = ("JAX", "XLA_FLAGS", "MTL_")
_SECONDS_OF_TIMING = 0.1
# The package that provides each of these JAX platforms.
_OTHER_PLUGINS = {"mtl": "jax-graft", "metal": "metaljax", "METAL": "jax-metal"}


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


class Outcome(NamedTuple):
    result: str
    reason: str
    cells: tuple[str, str] = ("", "")  # the error and the time


def _measure(trial: Trial, function: Callable[..., jax.Array], device: jax.Device) -> Outcome:
    try:
        run = trial.compile(function, device)
        error = trial.error(run())
        seconds = statistics.median(run_times(run, _SECONDS_OF_TIMING))
    except (RuntimeError, ValueError) as failure:
        return Outcome("FAILED", str(failure))
    result = "ok" if trial.accepts(error) else "MISMATCH"
    return Outcome(result, f"error {error:.1e}", (f"{error:.1e}", milliseconds(seconds)))


def check_cases(
    devices: Mapping[str, jax.Device], batch: int, is_plugin: bool = False
) -> list[str]:
    """Prints a row for each case on each named device, and returns what went wrong.

    The names are those of backends, or else of a plugin. On a plugin's device the backend is chosen
    automatically, plain JAX must be right too, and flax's and optax's formulas are timed as well.
    """
    widths = dict(case=35, backend=9, error=7, ms=9, plain_error=11, plain_ms=9)
    widths |= dict(flax_error=10, flax_ms=9) if is_plugin else {}
    table = Table(
        f"Forward and backward, on {batch}x{SIDE}x{SIDE}x{CHANNELS} arrays except in the first "
        f"two cases. Errors are relative, against float64.",
        **widths,
        result=8,
    )
    failures = []
    for case in all_cases(batch):
        trial = Trial(case)
        plain = {d: _measure(trial, case.on(REFERENCE.name), d) for d in set(devices.values())}
        for name, device in devices.items():
            ours = _measure(trial, case.on(None if is_plugin else name), device)
            checked, cells = {name: ours}, [*ours.cells, *plain[device].cells]
            if is_plugin:
                checked[f"{name}, as plain JAX"] = plain[device]
                cells += _measure(trial, case.usual, device).cells if case.usual else ("", "")
            wrong = {where: outcome for where, outcome in checked.items() if outcome.result != "ok"}
            table.row(case.name, name, *cells, next(iter(wrong.values()), ours).result)
            failures += [f"{case.name} on {where}: {wrong[where].reason}" for where in wrong]
    return failures


def print_crossover() -> list[str]:
    """Prints the measurement behind the automatic choice, and returns what went wrong."""
    try:
        measured, setting = metal_crossover(), metal_min_bytes_setting()
    except (RuntimeError, ValueError) as failure:
        return [f"timing metal against cpu: {failure}"]
    table = Table(
        f"Metal against the CPU, measured once. To measure again, delete {crossover_path()}",
        case=10,
        bytes=10,
        metal_ms=9,
        cpu_ms=9,
    )
    for probe, array_bytes, *seconds in measured.timings:
        table.row(probe, str(array_bytes), *map(milliseconds, seconds))
    usual, depthwise = (
        "never" if min_bytes is None else f"for arrays of {min_bytes} bytes or more"
        for min_bytes in (measured.min_bytes if setting is None else (setting, setting))
    )
    print(f"\nMetal is chosen automatically: {usual}{'' if setting is None else ', as set'}.")
    print(f"For a depthwise convolution, it is chosen: {depthwise}.")
    return []


def find_plugins() -> dict[str, jax.Device]:
    """One device of each plugin that gives JAX an Apple GPU, by the name of its package."""
    rivals = importlib.metadata.entry_points(group="jax_plugins", name=MPS.platform)
    rival = next((entry.dist.name for entry in rivals if entry.dist), "an unknown plugin")
    packages = {MPS.platform: "jax-mps" if MPS.jax_devices() else rival} | _OTHER_PLUGINS
    return {name: device for key, name in packages.items() for device in devices_on(key)[:1]}


def _what_runs_on(device: jax.Device) -> str:
    """What a call that names no backend gets on a plugin's device, and why."""
    if device not in MPS.jax_devices():
        return "Calls run as plain JAX, because this plugin has no way to run a kernel."
    if not (reason := choice.why_no_plugin_kernels()):
        return "Calls run jaxmps's kernels: the plugin has the call, and it passed the check."
    norms = "use the plugin's fused calls"
    if why_not := choice.why_no_plugin_norms():
        norms = f"do not {norms}, because {why_not}"
    return f"Calls run as plain JAX, because {reason}. Layer and RMS norm {norms}."


def check_plugin(package: str, device: jax.Device, batch: int) -> list[str]:
    versions = [d.version for d in importlib.metadata.distributions(name=package)]
    print(f"\nOn the device of {' '.join([package, *versions[:1]])}: {_what_runs_on(device)}")
    return check_cases({package: device}, batch, is_plugin=True)


# A plugin gets larger arrays, so that the cost of launches does not dominate the compared times.
_PLUGIN_BATCHES = 8


def check_operations(
    backends: Sequence[Backend], plugins: Mapping[str, jax.Device], batch: int
) -> list[str]:
    failures = []
    for is_slow, size in [(False, batch), (True, 1)]:
        if devices := {
            b.name: b.jax_devices()[0] for b in backends if b.is_for_debugging == is_slow
        }:
            failures += check_cases(devices, size)
    if METAL in backends and CPU in backends:
        failures += print_crossover()
    for package, device in plugins.items():
        failures += check_plugin(package, device, _PLUGIN_BATCHES * batch)
    return failures


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number; got {text!r}")
    return int(text)


def _main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxmps", description=__doc__)
    parser.add_argument(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="check only this one, and fail if it is unavailable; may be repeated",
    )
    parser.add_argument(
        "--batch", type=_positive, default=16, help="images in each array (default: %(default)s)"
    )
    parser.add_argument(
        "--steps",
        action="store_true",
        help="instead time three small training steps, with and without accelerate; needs flax",
    )
    options = parser.parse_args(arguments)
    if options.steps and not importlib.util.find_spec("flax"):
        parser.error("--steps needs flax: pip install flax")

    print_machine()
    if problem := CPU.why_unusable():
        print(f"\nThe expected results are computed on the CPU, but {problem}.")
        print("If JAX_PLATFORMS is set, add cpu to it.")
        return 1
    problems = {name: BACKENDS[name].why_unusable() for name in options.backend or BACKENDS}
    usable = [BACKENDS[name] for name, problem in problems.items() if not problem]
    failures = [f"{name}: {problems[name]}" for name in options.backend or [] if problems[name]]
    plugins = {} if options.backend else find_plugins()
    if options.steps:
        from ._selftest.steps import check_steps

        # The simulator is slow, and a plugin's own rows already take its best route.
        usable = [b for b in usable if options.backend or not (b.is_for_debugging or b.is_plugin)]
        failures += check_steps(usable, plugins, options.batch)
    else:
        failures += check_operations(usable, plugins, options.batch)
    names = ", ".join([*(backend.name for backend in usable), *plugins])
    print("\nFailures:" if failures else f"\nEvery check passed on {names}.")
    for failure in failures:
        print(f"- {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
