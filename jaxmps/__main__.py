"""Checks every operation on every backend of this machine, and prints a report."""

import argparse
import sys
from collections.abc import Sequence

from ._backends.choice import BACKENDS
from ._backends.ffi import CPU
from ._backends.metal import METAL
from ._selftest import report

# A plugin gets larger arrays, so that the cost of launches does not dominate the compared times.
_PLUGIN_BATCHES = 8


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
    options = parser.parse_args(arguments)

    report.print_machine()
    if problem := CPU.why_unusable():
        print(f"\nThe expected results are computed on the CPU, but {problem}.")
        print("If JAX_PLATFORMS is set, add cpu to it.")
        return 1
    problems = {name: BACKENDS[name].why_unusable() for name in options.backend or BACKENDS}
    usable = [BACKENDS[name] for name, problem in problems.items() if not problem]
    failures = [f"{name}: {problems[name]}" for name in options.backend or [] if problems[name]]
    for is_slow, batch in [(False, options.batch), (True, 1)]:
        if devices := {b.name: b.jax_devices()[0] for b in usable if b.is_for_debugging == is_slow}:
            failures += report.check_cases(devices, batch)
    if METAL in usable and CPU in usable:
        failures += report.print_crossover()
    plugins = {} if options.backend else report.find_plugins()
    for package, device in plugins.items():
        failures += report.check_plugin(package, device, _PLUGIN_BATCHES * options.batch)
    names = ", ".join([*(backend.name for backend in usable), *plugins])
    print("\nFailures:" if failures else f"\nEvery check passed on {names}.")
    for failure in failures:
        print(f"- {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
