"""The MSL that is generated around users' kernels must pass the check."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from _user_kernels.kernels import CASES, Case
from _user_kernels.test_kernels import program_text

from apple.msl_check import VERSIONS, check_msl
from apple.tools import installed
from jaxmps._user_kernels import source

CHECKED = {name: case for name, case in CASES.items() if not case.beyond_check}


def problems_of(case, version=VERSIONS[0]):
    return check_msl(program_text(case, "metal"), f"custom_kernel_{case.name}", version)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("case", CHECKED.values(), ids=CHECKED)
def test_generated_source_is_valid(case, version):
    assert problems_of(case, version) == []


def bfloat_kernel(body, name):
    arrays = {"x": np.ones(8, jnp.bfloat16)}, {"out": np.ones(8, jnp.bfloat16)}
    return Case(f"int n = 1; bfloat b = x[0];\n{body}", *arrays, (8,), (8,), name=name)


def test_every_bfloat_overload_of_mlx_exists():
    """Each is called with bfloat and must give bfloat, or the assignment fails."""
    text = installed("macos/mlx/include/mlx/backend/metal/kernels/bf16_math.h").read_text()
    calls = []
    for name, parameters in re.findall(r"METAL_FUNC otype (\w+)\((.*?)\)", text, re.S):
        arguments = ", ".join("b" if "itype" in p else "n" for p in parameters.split(","))
        spaces = [""] if name.startswith("simd_") else ["", "metal::", "fast::", "precise::"]
        calls += [f"out[0] = {space}{name}({arguments});" for space in spaces]
    assert len(calls) > 200
    assert problems_of(bfloat_kernel("\n".join(calls), "as_in_mlx")) == []


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("bfloat b0 = x[1]; b = exp(b0);", "float does not convert to bfloat"),
        ("b = simd_max(b);", "ambiguous"),
        ("n = simd_shuffle_down(ulong(n), 1);", "ambiguous"),
    ],
)
def test_a_kernel_needs_our_overloads(monkeypatch, body, complaint):
    assert problems_of(bfloat_kernel(body, "with_overloads")) == []
    monkeypatch.setattr(source, "_METAL_HELPERS", {})
    assert complaint in "\n".join(problems_of(bfloat_kernel(body, "without_overloads")))
