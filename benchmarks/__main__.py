"""The command line."""

import argparse
import os
import sys
from pathlib import Path

# Without these, a CPU spends most of its time in page faults on freshly mapped results.
_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def main() -> None:
    # The allocator reads its settings when the process starts.
    if not _ENVIRONMENT.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, _ENVIRONMENT | os.environ)

    import jax

    from .measure import SUITE_NAMES, rows_of
    from .report import draw_chart, print_table
    from .timing import copy_rate

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=sys.modules["benchmarks"].__doc__
    )
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITE_NAMES)}; by default all"
    )
    parser.add_argument("--only", default="", help="only workloads whose label contains this")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    parser.add_argument("--chart", type=Path, help="draw the layers suite in this image file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITE_NAMES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")

    device = jax.devices()[0].device_kind
    device = f"CPU, {os.cpu_count()} cores" if device == "cpu" else device
    print(f"{device}, jax {jax.__version__}, copy rate {copy_rate() / 1e9:.0f} GB/s.")
    print("Milliseconds, forward plus backward; 'vs' is how many times faster jaxmps is.")
    for suite in args.suites or SUITE_NAMES:
        print(f"\n{suite}\n")
        rows = print_table(rows_of(suite, not args.no_torch, args.only))
        if suite == "layers" and args.chart:
            draw_chart(rows, device, args.chart)


if __name__ == "__main__":
    main()
