"""How NVRTC is found."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import needs_nvrtc
from processes import run_python

from jaxmps._backends.cuda import nvrtc_candidates

WHEEL_12, WHEEL_13 = "cuda_nvrtc/lib/libnvrtc.so.12", "cu13/lib/libnvrtc.so.13"


@pytest.mark.parametrize(
    ("plugin", "wheels", "first"),
    [
        ("jax_cuda12_plugin", [WHEEL_12, WHEEL_13], WHEEL_12),
        ("jax_cuda13_plugin", [WHEEL_12, WHEEL_13], WHEEL_13),
        ("jax_cuda12_plugin", [WHEEL_13], "libnvrtc.so.12"),
        ("no_plugin", [WHEEL_12], WHEEL_12),
    ],
)
def test_the_version_of_jaxs_plugin_comes_first(tmp_path, monkeypatch, plugin, wheels, first):
    for wheel in wheels:
        (tmp_path / wheel).parent.mkdir(parents=True)
        (tmp_path / wheel).touch()
    installed = {"nvidia": SimpleNamespace(submodule_search_locations=[tmp_path]), plugin: True}
    monkeypatch.setattr(importlib.util, "find_spec", installed.get)
    candidates = list(map(Path, nvrtc_candidates()))
    assert candidates[0] == (tmp_path / first if first in wheels else Path(first))
    assert {tmp_path / wheel for wheel in wheels} <= set(candidates)


@needs_nvrtc
def test_a_wheels_builtins_are_loaded_before_nvrtc_looks_for_them():
    loaded = run_python(
        """
        from jaxmps._runtime.native import extension
        extension.nvrtc_architectures()
        print(open("/proc/self/maps").read())
        """
    )
    assert "libnvrtc-builtins.so." in loaded
