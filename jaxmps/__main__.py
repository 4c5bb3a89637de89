"""Checks every operation on every backend of this machine, and prints a report."""

import argparse
import sys
from collections.abc import Sequence

from ._runtime.backends import why_unusable
from ._runtime.native import PLATFORMS
from ._selftest import report


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number; got {text!r}")
    return int(text)


def _main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxmps", description=__doc__)
    parser.add_argument(
        "--backend",
        action="append",
        choices=list(PLATFORMS),
        help="check only this one, and fail if it is unavailable; may be repeated",
    )
    parser.add_argument(
        "--batch", type=_positive, default=16, help="images in each array (default: %(default)s)"
    )
    options = parser.parse_args(arguments)

    report.print_machine()
    if problem := why_unusable("cpu"):
        print(f"\nThe expected results are computed on the CPU, but {problem}.")
        return 1
    problems = {name: why_unusable(name) for name in options.backend or PLATFORMS}
    usable = [name for name, problem in problems.items() if not problem]
    failures = [f"{name}: {problems[name]}" for name in options.backend or [] if problems[name]]
    if fast := [name for name in usable if name != "simulator"]:
        failures += report.check_operations(fast, options.batch)
    if "simulator" in usable:
        failures += report.check_operations(["simulator"], batch=1)
    if {"metal", "cpu"} <= set(usable):
        failures += report.print_crossover()
    print("\nFailures:" if failures else f"\nEvery check passed on {', '.join(usable)}.")
    for failure in failures:
        print(f"- {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
