"""The Makefile's choice of Python, and what it builds. Its pip only writes down what it is told."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOO_OLD = f"""#!/bin/sh
shift $(($# - 1))
exec {sys.executable} -c "import sys; sys.version_info = (3, 9, 6); $(echo "$1" | tr -d '\\n')"
"""
LOGGER = "import sys; print(*sys.argv[1:], file=open('log', 'a'))"


@pytest.fixture
def clone(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "Makefile", tmp_path)
    for folder in "bin", "native", "tests", "examples":
        (tmp_path / folder).mkdir()
    for file in "pyproject.toml", "CMakeLists.txt", "examples/train_digits.py", "pytest.py", "log":
        (tmp_path / file).touch()
    (tmp_path / "pip.py").write_text(LOGGER)
    for tool in "find", "touch", "tr":
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    (tmp_path / "bin" / "python3").write_text(TOO_OLD)
    (tmp_path / "bin" / "python3").chmod(0o755)
    return tmp_path


def make(clone, *arguments):
    command = [shutil.which("make"), "PYTHONS=python3 python3.12", *arguments]
    environment = {"PATH": str(clone / "bin")}
    return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)


def test_it_says_what_python_it_needs(clone):
    result = make(clone, "example")
    assert result.returncode != 0 and "needs Python 3.11 or later" in result.stderr
    assert not (clone / ".venv-dev").exists()


@pytest.mark.slow
def test_it_replaces_an_old_python_and_builds_once(clone):
    (clone / "bin" / "python3.12").symlink_to(os.path.realpath(sys.executable))
    (clone / ".venv-dev" / "bin").mkdir(parents=True)
    shutil.copy(clone / "bin" / "python3", clone / ".venv-dev" / "bin" / "python")
    for stamp in "has-python", "has-jaxmps", "has-example":
        (clone / ".venv-dev" / stamp).touch()
    for target in "example", "test", "example", "test":
        result = make(clone, target)
        assert result.returncode == 0, result.stderr
    installed = (clone / "log").read_text().replace("install --quiet ", "").splitlines()
    assert installed == ["--editable .", "optax scikit-learn tqdm", "jaxmps[test]"]
