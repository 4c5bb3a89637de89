"""The benchmarks must compare like with like. Nothing here is timed."""

import functools

import jax
import numpy as np
import pytest

from benchmarks.report import print_table
from benchmarks.steps import Model
from benchmarks.transformers import Transformer, language_objective
from benchmarks.workloads import OTHER_LOSSES, ROW_NORMS, Workload, forward_and_backward

OPERATIONS = ["batch norm", "instance norm", "group norm", "cross entropy", "divide", *OTHER_LOSSES]
OPERATIONS += ROW_NORMS


@pytest.mark.parametrize("operation", OPERATIONS)
def test_jaxmps_and_xla_compute_the_same(native_backend, operation):
    workload = Workload(operation, (2, 4, 5, 64), secondary_shape=(1, 1, 1, 64))
    ours, theirs = (
        jax.tree.leaves(forward_and_backward(function)(*workload.arrays()))
        for function in (workload.with_jaxmps, workload.with_xla)
    )
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-4 * np.abs(other).max())


@pytest.mark.parametrize("is_llama", [False, True])
def test_the_transformers_compute_the_same(native_backend, is_llama):
    transformer = Transformer(is_llama, 1, 64, 21, (2, 8), "float32")
    with jax.default_matmul_precision("highest"):
        steps = Model("", functools.partial(language_objective, transformer)).steps()
    *ours, theirs = (jax.tree.leaves(step(*args)) for step, args in steps.values())
    for results in ours:
        for mine, other in zip(results, theirs, strict=True):
            np.testing.assert_allclose(mine, other, atol=1e-5)


def test_the_table_has_ratios_and_their_geometric_mean(capsys):
    print_table({"workload": "a", "floor": 1.0, "jaxmps": 2.0, "XLA": xla} for xla in (2.0, 8.0))
    assert capsys.readouterr().out.splitlines()[-1] == "| geometric mean |  |  |  | 2.00 | 2.00 |"
