"""The benchmarks must compare like with like. Nothing here is timed."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import publish, tile_model
from benchmarks.blocks import ACTIVATIONS, BIASED, DROPPED, GATED, Activated, BranchNorm
from benchmarks.diffusion_transformer import DiT, dit_objective
from benchmarks.measure import SUITE_NAMES
from benchmarks.mobile_models import ConvNeXtT, EfficientNetB0, MobileNetV2
from benchmarks.processes import in_turns
from benchmarks.report import suite_table
from benchmarks.resizing import PADDING, Resizing
from benchmarks.results import Results
from benchmarks.steps import Model, Objective, Step, update_runner, what_runs
from benchmarks.sweep import sweep
from benchmarks.transformers import Transformer, language_objective
from benchmarks.workloads import OTHER_LOSSES, ROW_NORMS, Workload, forward_and_backward
from jaxmps._plan.geometry.tiles import WEIGHTS

OPERATIONS = ["batch norm", "instance norm", "group norm", "cross entropy", "divide", *OTHER_LOSSES]
OPERATIONS += [*ROW_NORMS, "soft cross entropy"]


def assert_same(workload):
    ours, theirs = (
        jax.tree.leaves(forward_and_backward(function)(*workload.arrays()))
        for function in (workload.with_jaxmps, workload.with_xla)
    )
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-4 * np.abs(other).max())


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.slow
def test_jaxmps_and_xla_compute_the_same(native_backend, operation):
    assert_same(Workload(operation, (2, 4, 5, 64), secondary_shape=(1, 1, 1, 64)))


def test_an_update_trains_on_from_its_own_copy_of_the_parameters():
    seen, weights = [], jax.numpy.full(3, 1e-4)

    def loss(weights):
        jax.debug.callback(lambda now: seen.append(float(now[0])), weights)
        return weights.sum()

    lowered = Objective(loss, (weights,)).lowered_update()
    update_runner(Step(lowered, lowered.compile(), (weights,)))(3)
    jax.effects_barrier()
    assert seen[0] > seen[1] > seen[2]
    assert weights[0] == seen[0]


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "qwen3", "dit"])
@pytest.mark.slow
def test_the_transformers_compute_the_same(native_backend, family):
    transformer = Transformer(family, 1, 128, 21, (2, 16), "float32")
    objective = functools.partial(language_objective, transformer)
    if family == "dit":
        objective = functools.partial(dit_objective, DiT(1, 128, "float32"), (2, 4, 4, 3))
    with jax.default_matmul_precision("highest"):
        steps = Model("", objective).steps()
    *ours, theirs = (jax.tree.leaves(step.compiled(*step.args)) for step in steps.values())
    for results in ours:
        for mine, other in zip(results, theirs, strict=True):
            np.testing.assert_allclose(mine, other, atol=1e-5)


@pytest.mark.parametrize(
    "workload",
    [
        Workload("frozen batch norm", (2, 6, 4, 5), channel_axis=1),
        Workload("group norm", (2, 6, 4, 5), channel_axis=1, groups=3),
        Workload("depthwise", (2, 9, 8, 6), window=5, stride=2),
        Workload("depthwise", (2, 9, 6), window=4),
        Resizing("max pool", (2, 9, 8, 16), window=3, stride=2),
        Resizing("average pool", (2, 9, 16), window=3),
        Resizing("nearest", (2, 3, 4, 16), window=2),
        Resizing("bilinear", (2, 3, 4, 5), window=4),
        Resizing(PADDING, (2, 5, 4, 16), window=2),
        *(Activated(operation, (2, 5, 24)) for operation in ACTIVATIONS),
        *(BranchNorm(operation, (2, 5, 24)) for operation in (BIASED, DROPPED, GATED)),
        Workload("cross entropy", (7, 5), is_mapped=True),
        Workload("multiply", (7, 5), secondary_shape=(1, 5), is_mapped=True),
    ],
    ids=lambda workload: workload.label,
)
def test_the_other_forms_compute_the_same(native_backend, workload):
    with jax.default_matmul_precision("highest"):
        assert_same(workload)


@pytest.mark.parametrize(
    ("network", "count"), [(MobileNetV2, 3504872), (EfficientNetB0, 5288548), (ConvNeXtT, 28589128)]
)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.slow
def test_the_networks_have_their_published_numbers_of_parameters(network, count, fused):
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), "float32")
    variables = jax.eval_shape(network(fused, "float32").init, jax.random.key(0), images)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


@pytest.mark.parametrize("gpu", [False, True])
def test_the_sweep_is_seeded_and_large(gpu):
    workloads = sweep(gpu, seed=1)
    assert workloads == sweep(gpu, seed=1) != sweep(gpu, seed=0)
    assert len(workloads) >= 100
    assert min(math.prod(w.shape) * jnp.dtype(w.dtype).itemsize for w in workloads) >= 16e6


def test_rows_from_several_processes_come_back_in_order(monkeypatch):
    monkeypatch.syspath_prepend(publish.ROOT)
    rows = [{"workload": name} for name in "abcde"]
    assert in_turns(functools.partial(functools.partial, dict), rows) == rows


def test_a_row_says_whether_a_kernel_ran(native_backend):
    def ran(backend):
        workload = Workload("batch norm", (2, 4, 5, 8), backend=backend)
        return what_runs(forward_and_backward(workload.with_jaxmps).lower(*workload.arrays()))

    assert (ran(native_backend), ran("reference")) == ("kernels", "plain JAX")


ROWS = [
    {"workload": "a", "ran": "kernels", "jaxmps": 2.0, "XLA": 2.0, "copy": 1.0},
    {"workload": "b", "ran": "plain JAX", "jaxmps": 2.0, "XLA": 8.0, "copy": 1.0},
]


def test_a_table_says_what_ran_and_has_ratios_with_their_geometric_means():
    assert suite_table(ROWS).splitlines()[2:] == [
        "| a | kernels | 2.00 | 2.00 | 1.00 | 1.00 | 0.50 |",
        "| b | plain JAX | 2.00 | 8.00 | 1.00 | 4.00 | 0.50 |",
        "",
        "Geometric means: 2.00 vs XLA, 0.50 vs copy.",
    ]


def test_saved_results_are_added_to_only_on_their_own_machine(tmp_path):
    path = tmp_path / "results.json"
    Results("one", "jax", {"first": ROWS}).write(path)
    later = Results("one", "jax", {"second": ROWS[:1]})
    later.continue_from(path)
    assert later.suites == {"first": ROWS, "second": ROWS[:1]}
    with pytest.raises(SystemExit, match="has results of one"):
        Results("another", "jax", {}).continue_from(path)


def test_the_manuals_figures_are_made_from_the_raw_results():
    for page, text in publish.pages(publish.published()).items():
        assert page.read_text("utf-8") == text, "run python -m benchmarks.publish"


def test_the_manual_follows_a_new_run_without_pytorch():
    def rerun(own):
        def row(old):
            new = {name: value for name, value in old.items() if "torch" not in name.lower()}
            return new | {"ran": "kernels", "jaxmps": 1.0, "XLA": 7.77} if "XLA" in old else old

        return dataclasses.replace(own, suites={n: [*map(row, r)] for n, r in own.suites.items()})

    results = {name: rerun(own) for name, own in publish.published().items()}
    assert all("| 7.77 |" in text for text in publish.pages(results).values())


def test_every_suite_is_published():
    assert set(publish.SECTIONS) == set(SUITE_NAMES)


def test_the_tile_weights_are_the_fit_to_the_saved_times():
    passes = tile_model.read_times()
    assert len(passes) == 2 * len(tile_model.NORMS)
    assert tile_model.fit(passes) == pytest.approx(WEIGHTS, rel=0.01)
