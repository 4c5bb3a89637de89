import dataclasses
import sys

import harness
import jax
import numpy as np
import pytest

from _user_kernels.kernels import CASES
from jaxmps._runtime.native import extension

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def program_text(case, backend):
    """What the GPU's compiler gets for the case's kernel."""
    traced = jax.jit(lambda: case.launch(list(case.inputs.values()), "cuda")).trace()
    plan = harness.plans_in(harness.lowered_for_cuda(traced))[0]
    return extension.program_texts(backend, plan)[-1]


@each_case
def test_matches_numpy(case, kernel_backend):
    if kernel_backend == "metal" and np.prod(case.threadgroup) > 384:
        pytest.skip("the limit on a threadgroup's size differs between Apple GPUs")
    if kernel_backend == "metal" and case.beyond_check and sys.platform != "darwin":
        pytest.skip(f"the mock of Metal cannot read it: {case.beyond_check}")
    inputs = list(case.inputs.values())
    if kernel_backend == "mps" and (lacking := case.lacking_in_plugin):
        with pytest.raises(ValueError, match=f"jax-mps's call .* {lacking}"):
            case.launch(inputs, kernel_backend)
        return
    compiled = jax.jit(lambda inputs: case.launch(inputs, kernel_backend)).lower(inputs).compile()
    assert harness.custom_calls_in(compiled.as_text()) == [f"jaxmps_{kernel_backend}"]
    for (name, expected), actual in zip(case.expected.items(), compiled(inputs), strict=True):
        actual = np.asarray(actual)
        assert actual.dtype == expected.dtype
        if expected.dtype in (np.float32, np.complex64):
            harness.assert_close(actual.view(np.float32), expected.view(np.float32), name, scale=0)
        else:
            np.testing.assert_array_equal(actual, expected, name)


@harness.needs_nvrtc
def test_nvrtc_names_the_line():
    case = dataclasses.replace(CASES["simd_scan"], source="if (x[0])\n out[0] = simd_sum(nothing);")
    with pytest.raises(RuntimeError, match=r"source\(2\): error: .*nothing"):
        extension.compile_cubin(program_text(case, "cuda"), 90)


@each_case
@harness.needs_nvrtc
@pytest.mark.slow
def test_compiles_with_nvrtc(case):
    cubin = extension.compile_cubin(program_text(case, "cuda"), 90)
    assert f"custom_kernel_{case.name}".encode() in cubin
