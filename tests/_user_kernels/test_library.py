"""What a kernel's text finds defined around it."""

import harness
import numpy as np
import pytest

from _user_kernels.kernels import Case, f32
from _user_kernels.test_kernels import program_text
from jaxmps._runtime.native import extension
from jaxmps._user_kernels.source import library_text

X = np.random.default_rng(3).normal(size=(2, 2)).astype(np.float32)

# Its own definitions of Metal's names come first, and leave the others usable.
STAND_INS = Case(
    header="""
        #if __FAST_MATH__ != 1
        #error this kernel asked for fast maths
        #endif
        struct float2x2 { float a, b, c, d; };
        float2x2 transpose(float2x2 m) { return {m.a, m.c, m.b, m.d}; }
        constant float matrix[2] = {2, 3};
        constant float3x2 kColumns = {{1, 2}, {3, 4}, {5, 6}};
        namespace metal { struct simdgroup_float8x8 { float first; }; }
        void simdgroup_load(thread simdgroup_float8x8& m, const constant float* p) { m.first = *p; }
    """,
    source="""
        const float2x2 m = transpose(float2x2{x[0], x[1], x[2], x[3]});
        simdgroup_float8x8 own;
        simdgroup_load(own, x);
        float2 v = float2(m.a, m.b);
        v *= metal::float2x2(matrix[1]) / 2;
        out[0] = own.first;
        out[1] = (-transpose(kColumns) * v).z;
    """,
    inputs={"x": X},
    expected={"out": f32([X[0, 0], -1.5 * X[:, 0].astype(np.float64) @ [5, 6]])},
    grid=(1,),
    threadgroup=(1,),
    name="stand_ins",
    math_mode="fast",
)


def test_own_names_and_the_fast_math_macro(kernel_backend):
    if kernel_backend == "metal":
        pytest.skip("Apple's compiler finds the names ambiguous")
    (out,) = STAND_INS.launch([X], kernel_backend)
    harness.assert_close(out, STAND_INS.expected["out"])


@harness.needs_nvrtc
def test_own_names_and_the_fast_math_macro_with_nvrtc():
    assert extension.compile_cubin(program_text(STAND_INS, "cuda"), 90)


@pytest.mark.parametrize(
    ("word", "files"),
    [
        ("dct8x8", set()),
        ("simdgroup_barrier", set()),
        ("half3x4", {"matrices.h"}),
        ("4x4", {"matrices.h"}),
        ("simdgroup_bfloat8x8", {"simdgroup_matrices.h"}),
        ("simdgroup_", {"simdgroup_matrices.h"}),
    ],
)
def test_matrices_are_compiled_only_where_they_are_named(word, files):
    text = library_text({word}, without="cuda.h")
    assert {file for file in ["matrices.h", "simdgroup_matrices.h"] if f'"{file}"' in text} == files
