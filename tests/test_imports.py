"""The frameworks are extras: jaxmps works without them, and says when one is needed."""

import importlib
import subprocess
import sys

import pytest

EXTRAS = {"flax", "equinox", "optax", "torch", "sklearn", "matplotlib", "huggingface_hub"}


def test_importing_jaxmps_imports_no_extra(tmp_path):
    command = [sys.executable, "-c", "import sys, jaxmps; print(*sys.modules)"]
    modules = set(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert "jaxmps._native" in modules and not modules & EXTRAS


@pytest.mark.parametrize(
    "module, extra", [("linen", "flax"), ("nnx", "flax"), ("equinox", "equinox")]
)
def test_a_missing_framework_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"jaxmps.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"jaxmps.{module} needs .*pip install {extra}"):
        importlib.import_module(f"jaxmps.{module}")
