"""Apple's kernels on an explicit mesh give what they give on one device."""

import jax
import numpy as np
import pytest
from harness import custom_calls_in, normal, on
from jax.sharding import AxisType
from meshes import collectives_in, make_mesh, put
from subjects import assert_trees_close

from jaxmps import mps

pytestmark = pytest.mark.usefixtures("all_kernels")

SHAPE = (4, 8, 8, 16)
MESH = make_mesh(AxisType.Explicit, a=2, b=2)
SPECS = [("a",), ("a", "b"), (None, None, "a", "b")]


def check(function, source, spec, *others):
    """The others stay on the host. The first result is sharded like the source."""
    sharded = put(source, MESH, *spec)
    with on("cpu"):
        compiled = jax.jit(function).lower(sharded, *others).compile()
        actual = compiled(sharded, *others)
        assert_trees_close(actual, jax.jit(function)(source, *others))
    assert custom_calls_in(compiled.as_text())
    assert not [c for c in collectives_in(compiled.as_text()) if c.size >= source.size // 4]
    assert actual[0].sharding.is_equivalent_to(sharded.sharding, 4)


@pytest.mark.parametrize(
    ("kind", "reduction", "across", "spec"),
    [
        ("softmax_cross_entropy", "mean", False, SPECS[0]),
        ("softmax_cross_entropy", "none", False, SPECS[0]),
        ("softmax_cross_entropy", "none", False, SPECS[2]),
        ("softmax_cross_entropy", "sum_by_nonzero_weights", True, SPECS[1]),
        ("mean_squared_error", "mean", True, SPECS[0]),
        ("cosine_distance", "sum", False, SPECS[1]),
    ],
)
def test_losses(rng, kind, reduction, across, spec):
    options = dict(weight=0.5, reduce_across_batch=across)

    def function(source, labels, weights):
        size = (8, 8, 16) if reduction == "none" else (1, 1, 1)
        batch = mps.LossLabelsBatch(labels, weights, size)
        gradient, batch = mps.Loss(kind, reduction, **options)(source, batch)
        loss, state = mps.ForwardLoss(kind, reduction, **options)(source, labels)
        by_state = mps.LossGradient(kind, reduction, **options)(loss, source, labels, state=state)
        return gradient, batch.loss_image, loss, by_state

    labels, weights = np.float32(rng.random((2, *SHAPE)))
    check(function, normal(rng, SHAPE), spec, labels, weights * (weights > 0.3))


@pytest.mark.parametrize("spec", SPECS[1:], ids=str)
def test_norms_and_arithmetic(rng, spec):
    gamma, beta = normal(rng, (2, 16))

    def function(source, gradient):
        data = mps.BatchNormalizationDataSource(gamma, beta)
        batch = mps.BatchNormalization(data)
        state = batch.statistics(source, batch.result_state())
        state = batch.statistics_gradient(gradient, source, state)
        group = mps.GroupNormalization(mps.GroupNormalizationDataSource(gamma, beta, 4))
        y, states = group(source)
        dx, states = group.gradient(gradient, source, states)
        return (
            batch.gradient(gradient, source, state),
            batch(source, state),
            (y, dx, states.gradient_for_gamma),
            mps.Multiply().gradient(gradient, source, y),
        )

    check(function, normal(rng, SHAPE), spec, normal(rng, SHAPE))
