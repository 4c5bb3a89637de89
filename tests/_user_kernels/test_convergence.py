"""Where the lanes of a SIMD group are made to wait for one another, and in which order."""

import re

import pytest

from jaxmps._user_kernels.convergence import add_joins
from jaxmps._user_kernels.tokens import TokenizedSource


def joined(code):
    """With no white space, and each join as J, or X on leaving a scope, and its place in order."""
    text = TokenizedSource(code)
    add_joins(text)
    result = str(text)
    assert result.count("\n") == code.count("\n")
    result = re.sub(r"compat::join\((\d+)\)", r"J\1", result)
    result = re.sub(r"compat::JoinOnExit \w+\{(\d+)\}", r"X\1", result)
    order = sorted(map(int, re.findall(r"[JX](\d+)", result)))
    result = re.sub(r"(?<=[JX])\d+", lambda number: str(order.index(int(number[0]))), result)
    return re.sub(r"\s", "", result)


BODIES = {
    "if (a) x = 1; y = simd_sum(x);": "if (a) x = 1; y = simd_sum(x);",
    "if (a) simd_sum(x);": "if (a) { simd_sum(x); } J0;",
    "if (a) simd_sum(x); else b;": "if (a) { simd_sum(x); } else { J0; b; } J1;",
    "for (i; c; ++i) simd_sum(x);": "for (i; c; J0, ++i) { simd_sum(x); } J1;",
    "for (;;) simd_sum(x);": "for (;; J0) { simd_sum(x); } J1;",
    "while (c) simd_sum(x);": "for (; c; J0) { simd_sum(x); } J1;",
    "do simd_sum(x); while (c);": "do { simd_sum(x); } while (J0, c); J1;",
    "for (v : all) simd_sum(v);": "for (v : all) { X0; simd_sum(v); } J1;",
    "if (a) if (b) simd_sum(x);": "if (a) { if (b) { simd_sum(x); } J0; } J1;",
    "switch (a) { case 1: simd_sum(x); default: b; }":
        "switch (a) { { case 1: J0; simd_sum(x); default: J1; b; } } J2;",
    "if (a) simdgroup_load(m, p);": "if (a) { simdgroup_load(m, p); } J0;",
    "if (a) simdgroup_store(m, p);": "if (a) { simdgroup_store(m, p); } J0;",
    "if (a) simdgroup_multiply(m, m, m);": "if (a) { simdgroup_multiply(m, m, m); } J0;",
    "if (a) simdgroup_multiply_accumulate(m, m, m, m);":
        "if (a) { simdgroup_multiply_accumulate(m, m, m, m); } J0;",
    "if (a) m = simdgroup_half8x8(1);": "if (a) m = simdgroup_half8x8(1);",
    "y = a ? simd_sum(x) : 0;": "y = a ? (J0, simd_sum(x)) : 0;",
}  # fmt: skip


@pytest.mark.parametrize("body", BODIES)
def test_statements(body):
    expected = f"kernel void k() {{ {BODIES[body]} }}".replace(" ", "")
    assert joined(f"kernel void k() {{\n{body}\n}}") == expected


def test_a_text_with_no_simd_call_is_left_alone():
    assert "J" not in joined("kernel void k() { if (a) simd_like(x); // simd_sum\n}")


def test_a_callees_joins_come_before_its_callers():
    code = "kernel void k() { if (a) f(); }\nvoid f() { if (b) return; simd_sum(x); }"
    assert joined(code) == "kernelvoidk(){if(a){f();}J1;}voidf(){X0;if(b)return;simd_sum(x);}"


def test_a_macro_counts_as_a_call():
    code = "#define TOTAL(v) simd_sum(v)\nkernel void k() { if (a) TOTAL(x); }"
    assert joined(code).endswith("{if(a){TOTAL(x);}J0;}")


def test_unbalanced_brackets_become_a_compile_error():
    text = TokenizedSource("kernel void k() { { simd_sum(x); }")
    add_joins(text)
    assert "#error brackets must balance" in str(text)
