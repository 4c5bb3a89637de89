"""The command line."""

import argparse
import os
import sys
from pathlib import Path

_ENVIRONMENT = {
    # Without these, a CPU spends most of its time in page faults on freshly mapped results.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    # PyTorch and our worker processes must share the GPU's memory and the cores.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # With a compilation cache, later runs skip XLA's slow autotuning.
    "JAX_COMPILATION_CACHE_DIR": "build/benchmarks",
}


def main() -> None:
    # The allocator reads its settings when the process starts.
    if not _ENVIRONMENT.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, _ENVIRONMENT | os.environ)

    from .charts import draw_operations
    from .measure import SUITE_NAMES, Request, rows_of
    from .report import suite_table
    from .results import Results
    from .timing import copy_rate

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=sys.modules["benchmarks"].__doc__
    )
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITE_NAMES)}; by default all"
    )
    parser.add_argument("--only", default="", help="only workloads whose label contains this")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    parser.add_argument("--seed", type=int, default=47, help="the sweep's seed; tune with another")
    parser.add_argument("--save", type=Path, help="put the suites' raw results in this JSON file")
    parser.add_argument("--chart", type=Path, help="draw the layers suite in this image file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITE_NAMES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")

    results = Results.of_this_machine()
    if args.save and args.save.exists():
        results.continue_from(args.save)
    print(f"{results.machine}, {results.software}, copy rate {copy_rate() / 1e9:.0f} GB/s.")
    print("Times are milliseconds, forward plus backward. 'vs' is how many times faster jaxmps is.")
    for suite in args.suites or SUITE_NAMES:
        print(f"\n{suite}\n", flush=True)
        if not (rows := rows_of(suite, Request(not args.no_torch, args.only, args.seed))):
            continue
        print(suite_table(rows))
        results.suites[suite] = rows
        if args.save:
            results.write(args.save)
        if suite == "layers" and args.chart:
            draw_operations(rows, results.machine, args.chart)


if __name__ == "__main__":
    main()
