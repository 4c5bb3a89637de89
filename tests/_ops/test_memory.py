"""What large operations need beyond their inputs and results. Nothing here is run."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plans import plans_of

import jaxmps
from benchmarks.suites import layers, shapes
from benchmarks.workloads import forward_and_backward
from jaxmps._plan.device import APPLE_GPU, CPU, NVIDIA_GPU
from jaxmps._plan.plan import Role

WORKLOADS = [
    pytest.param(device, workload, id=f"{device.name} {workload.label}")
    for device, suites in [
        (CPU, (layers, shapes)),
        (NVIDIA_GPU, (layers, shapes)),
        (APPLE_GPU, [layers]),
    ]
    for suite in suites
    for workload in suite(not device.is_cpu)
]


def nbytes(array):
    return math.prod(array.shape) * array.dtype.itemsize


@pytest.mark.parametrize(("device", "workload"), WORKLOADS)
@pytest.mark.slow
def test_scratch_is_under_five_percent_or_16_bytes_per_statistic(device, workload):
    arrays = jax.eval_shape(workload.arrays)
    planned = plans_of(device, forward_and_backward(workload.with_jaxmps), *arrays)
    assert len(planned) == 2
    for plan, items in planned:
        scratch = [buffer for buffer in plan.buffers if buffer.role is Role.SCRATCH]
        # Launches hand on their results through scratch, so this cannot pass by finding none.
        assert bool(scratch) == (len(plan.launches) > 1)
        # Tiny images exceed the share: each channel of each needs its four partial results.
        least = 16 * workload.shape[workload.channel_axis] * items if items > 1 else 0
        assert items * sum(b.nbytes for b in scratch) <= max(least, 0.05 * nbytes(arrays[0][0]))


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


@pytest.mark.parametrize(("dense", "numbers"), [(False, 2), (True, 3)])
def test_cross_entropy_keeps_a_few_numbers_per_row(rng, dense, numbers):
    logits, labels = jnp.asarray(rng.random((2, 500, 40)), "float32")
    loss = functools.partial(jaxmps.loss, kind="softmax_cross_entropy", label_smoothing=0.1)
    kept = kept_bytes(loss, logits, labels if dense else labels.argmax(1))
    assert 0 <= kept - numbers * 4 * len(logits) < 64
