"""Runs Python in new processes, which can import the tests' own modules."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def start_python(code, *arguments, **environment):
    path = [*map(str, Path(__file__).parents[:2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def outputs_of(*processes):
    """What each process printed. All must succeed."""
    try:
        outputs = []
        for process in processes:
            output, errors = process.communicate(timeout=600)
            assert process.returncode == 0, errors
            outputs.append(output)
        return outputs
    finally:
        for process in processes:
            process.kill()


def run_python(code, *arguments, **environment):
    return outputs_of(start_python(code, *arguments, **environment))[0]
