"""Operands and results that are slices of larger arrays, starting at any element."""

import re

import jax
import numpy as np
from harness import assert_close, lowered_for_cuda, normal, run, wide
from jax import lax

import jaxmps

# XLA passes a slice in place only if its size is a multiple of 256 bytes.
ROWS, WIDTH = 4, 64


def in_and_out_of(flat, norm):
    x, gamma = flat[1 : 1 + ROWS * WIDTH].reshape(ROWS, WIDTH), flat[3 : 3 + WIDTH]
    return lax.dynamic_update_slice(2 * flat, norm(x, gamma).ravel(), (5,))


def test_slices_at_odd_offsets(kernel_backend, rng):
    def ours(x, gamma):
        return jaxmps.rms_norm(x, gamma, epsilon=1e-5, backend=kernel_backend)

    flat = normal(rng, (2 * ROWS * WIDTH,))
    exact = wide(flat)
    x, gamma = exact[1 : 1 + ROWS * WIDTH].reshape(ROWS, WIDTH), exact[None, 3 : 3 + WIDTH]
    expected = 2 * exact
    expected[5 : 5 + x.size] = (x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gamma).ravel()
    assert_close(
        run(lambda flat: in_and_out_of(flat, ours), flat, backend=kernel_backend), expected
    )


def test_a_gpus_call_stands_between_barriers():
    function = jax.jit(lambda flat: in_and_out_of(flat, jaxmps.rms_norm))
    text = lowered_for_cuda(function.trace(jax.ShapeDtypeStruct((512,), "float32")))
    ((result, operands),) = re.findall(r"(%\d+)\S* = \S+ @jaxmps_cuda\((.*?)\)", text)
    for operand in operands.split(", "):
        assert re.search(rf"{operand} = stablehlo.optimization_barrier %\w+ :", text)
    assert re.search(rf"optimization_barrier {result}\b", text)
