"""Figures that others recorded from Apple's framework. We have not confirmed them on a Mac.

The batch-norm figures are from the Charon project (github.com/kern0x1b/charon), in
facts/MetalPerformanceShaders/Cnn.md and tests/backports/host/mpscnn/cnn-cases.m. The loss figures
are assertions of on-device tests in Frank Krueger's MetalTensors
(github.com/praeclarum/MetalTensors, e1d93bc), in Tests.iOS/LossLayerTests.cs. Its hinge
case is left out: it allows 0.05, and the two readings of Apple's formula give 1.18 and 1.16.
"""

import jax
import numpy as np
import pytest

from jaxmps import mps

pytestmark = pytest.mark.usefixtures("native_backend")

# Charon's notes list gamma in reverse; only this order fits their outputs.
GAMMA = [1.5, 0.75, 2]


def test_charon_cnn_batch_normalization_in_inference():
    bn = mps.BatchNormalization(mps.BatchNormalizationDataSource([2], [0.5], [4], [1.5]))
    y = bn.replace(epsilon=0.25)(np.arange(1.0, 10).reshape(1, 3, 3, 1))
    assert y[0, 0, 0, 0] == pytest.approx(-4.0356, abs=5e-5)


@jax.jit
def matrix_kernels(bn, x, dy):
    """MPSMatrixBatchNormalization and its gradient, which are given the batch's statistics."""
    state = bn.statistics(x, bn.result_state()).replace(mean=bn.mean, variance=bn.variance)
    return bn(x, state), bn.gradient(dy, x, bn.statistics_gradient(dy, x, state))


def test_charon_matrix_batch_normalization():
    x = np.float32([[1, 2, 3], [4, 5, 7], [2, 8, 1], [9, 1, 5]])
    source = mps.BatchNormalizationDataSource(
        GAMMA, [0.5, -0.5, 1], [4, 5, 4], [8, 6, 6], epsilon=0.001
    )
    y, dx = matrix_kernels(mps.BatchNormalization(source), x, x)
    recorded_y = [
        [-1.090891, -1.418482, 0.183571],
        [0.5, -0.5, 3.449286],
        [-0.560594, 0.418482, -1.449286],
        [3.151485, -1.724643, 1.816429],
    ]
    recorded_dx = [0.298056, -0.0766294, -0.136185, 0, 0.306161, 0.408554, 0.198704, 0.688951]
    np.testing.assert_allclose(y, recorded_y, rtol=0, atol=1e-6)
    np.testing.assert_allclose(dx.ravel()[:8], recorded_dx, rtol=0, atol=1e-6)


def test_charon_matrix_batch_normalization_gradient():
    x = np.float32([[1, 2, 5], [8, 3, 9], [1, 6, 7], [4, 11, 2]])
    dy = np.float32([[4, 1, 6], [2, 2, 7], [3, 8, 9], [3, 5, 1]])
    source = mps.BatchNormalizationDataSource(GAMMA, None, [2, 5, 4], [7, 3, 9], epsilon=0.125)
    _, dx = matrix_kernels(mps.BatchNormalization(source), x, dy)
    assert dx[0, 0] == pytest.approx(0.778845072, abs=1e-6)


@pytest.mark.parametrize(
    "kind, reduction, weight, elements, y, t, asserted, allowed",
    [
        ("mean_absolute_error", "sum", 1, 3, 800, 1000, 600, 0),
        ("mean_absolute_error", "mean", 1, 3, 800, 1000, 200, 2e-5),
        ("mean_squared_error", "mean", 1, 1, 800, 1000, 40000, 0),
        ("mean_absolute_error", "mean", 1, 1, 800, 1000, 200, 0),
        ("mean_absolute_error", "mean", 0.5, 1, 800, 1000, 100, 0),
    ],
)
def test_metal_tensors_forward_loss_node(
    kind, reduction, weight, elements, y, t, asserted, allowed
):
    node = mps.ForwardLossNode(mps.ImageNode(), mps.ImageNode(), kind, reduction, weight=weight)
    value = mps.Graph(node)(*(np.full((1, 1, 1, elements), v, np.float32) for v in (y, t)))
    assert value.item() == pytest.approx(asserted, abs=allowed, rel=0)
