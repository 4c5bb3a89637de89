"""What large operations need beyond their inputs and results. Nothing here is run."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmps
from benchmarks.suites import layers, shapes
from benchmarks.workloads import forward_and_backward

WORKLOADS = [
    pytest.param(platform, workload, id=f"{platform} {workload.label}")
    for platform in ("cpu", "cuda")
    for suite in (layers, shapes)
    for workload in suite(platform == "cuda")
]


def nbytes(array):
    return math.prod(array.shape) * array.dtype.itemsize


@pytest.mark.parametrize(("platform", "workload"), WORKLOADS)
def test_scratch_is_under_five_percent_or_16_bytes_per_statistic(platform, workload):
    arrays = jax.eval_shape(workload.arrays)
    traced = forward_and_backward(workload.with_jaxmps).trace(*arrays)
    plans = re.findall(r'plan = "([^"]*)"', traced.lower(lowering_platforms=(platform,)).as_text())
    # A plan describes one item: an image of a per-image norm, or else the whole batch.
    items = workload.shape[0] if workload.operation in ("instance norm", "group norm") else 1
    # Tiny images exceed the share: each channel of each needs its four partial results.
    least = 16 * workload.shape[workload.channel_axis] * items if items > 1 else 0
    assert len(plans) >= 2
    for plan in plans:
        buffers = re.findall(r"scratch \w+ (\w+) (\d+)", plan)
        scratch = sum(np.dtype(dtype).itemsize * int(size) for dtype, size in buffers)
        assert items * scratch <= max(least, 0.05 * nbytes(arrays[0][0]))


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
