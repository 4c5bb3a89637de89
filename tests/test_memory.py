"""What large operations need beyond their inputs and results. Nothing here is run."""

import math
import re
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import lowered_for_cuda, plans_in

import jaxmps
from benchmarks.suites import layers, shapes
from benchmarks.workloads import forward_and_backward
from jaxmps._runtime import metal

WORKLOADS = [
    pytest.param(platform, workload, id=f"{platform} {workload.label}")
    for platform in ("cpu", "cuda")
    for suite in (layers, shapes)
    for workload in suite(platform == "cuda")
]


def cross_entropy(x, **options):
    return jaxmps.loss(x, x, kind="softmax_cross_entropy", **options)


def nbytes(array):
    return math.prod(array.shape) * array.dtype.itemsize


@pytest.mark.parametrize(("platform", "workload"), WORKLOADS)
def test_scratch_is_under_five_percent_or_16_bytes_per_statistic(platform, workload, monkeypatch):
    monkeypatch.setenv("JAXMPS_BACKEND", platform)
    arrays = jax.eval_shape(workload.arrays)
    traced = forward_and_backward(workload.with_jaxmps).trace(*arrays)
    if platform == "cuda":
        plans = plans_in(lowered_for_cuda(traced))
    else:
        plans = plans_in(traced.lower(lowering_platforms=("cpu",)).as_text())
    # A plan describes one item: an image of a per-image norm, or else the whole batch.
    items = workload.shape[0] if workload.operation in ("instance norm", "group norm") else 1
    # Tiny images exceed the share: each channel of each needs its four partial results.
    least = 16 * workload.shape[workload.channel_axis] * items if items > 1 else 0
    assert len(plans) >= 2
    for plan in plans:
        buffers = re.findall(r"scratch \w+ (\w+) (\d+)", plan)
        scratch = sum(np.dtype(dtype).itemsize * int(size) for dtype, size in buffers)
        assert items * scratch <= max(least, 0.05 * nbytes(arrays[0][0]))


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.sampled_from([jaxmps.batch_norm, jaxmps.instance_norm, cross_entropy]),
    st.tuples(*[st.sampled_from([1, 3, 8, 21, 31, 64, 100, 1024])] * 3),
    st.sampled_from(["float32", "bfloat16"]),
    st.sampled_from([1, 2]),
)
@hypothesis.example(jaxmps.batch_norm, (64, 1024, 64), "bfloat16", 2)
@hypothesis.example(cross_entropy, (64, 1024, 31), "float32", 2)
def test_metal_gets_at_most_16_kib_of_threadgroup_memory(function, shape, dtype, channel_axis):
    def total(x):
        return jax.tree.leaves(function(x, channel_axis=channel_axis, backend="metal"))[0].sum()

    traced = jax.jit(jax.value_and_grad(total)).trace(jax.ShapeDtypeStruct(shape, dtype))
    with mock.patch.multiple(metal, device_problem=lambda: None, compile_plan=lambda plan: None):
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert max(map(int, re.findall(r" launch (?:\S+ ){6}(\d+) ", text))) <= 16 << 10


def kept_bytes(function, *arrays):
    """What the backward pass keeps, other than the inputs themselves."""
    _, pullback = jax.vjp(function, *arrays)
    kept = jax.tree.leaves(pullback)
    return sum(nbytes(a) for a in kept if not any(np.array_equal(a, b) for b in arrays))


@pytest.mark.parametrize("norm", [jaxmps.batch_norm, jaxmps.instance_norm])
@pytest.mark.parametrize(("activation", "bits"), [("relu", 1), ("silu", 0)])
def test_a_norm_keeps_statistics_and_at_most_a_bit_per_element(rng, norm, activation, bits):
    x, residual = jnp.asarray(rng.normal(size=(2, 2, 64, 64, 8)), "float32")
    kept = kept_bytes(lambda x, r: norm(x, activation=activation, residual=r), x, residual)
    assert 0 < kept - bits * x.size // 8 < 1024


def test_cross_entropy_keeps_two_numbers_per_row(rng):
    logits, labels = jnp.asarray(rng.random((2, 500, 40)), "float32")
    kept = kept_bytes(lambda y, t: jaxmps.loss(y, t, kind="softmax_cross_entropy"), logits, labels)
    assert 0 <= kept - 2 * 4 * len(logits) < 64
