"""`python -m jaxmps`, and what a machine without Metal says about it."""

import functools
import itertools
import runpy
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from accelerated import outcomes
from harness import on
from plans import launches_of

import jaxmps
from jaxmps._msl.installed import SOURCE_OF_KERNEL
from jaxmps._plan.device import APPLE_GPU, NVIDIA_GPU
from jaxmps._selftest import cases, steps

without_metal = pytest.mark.skipif("metal" in jaxmps.backends(), reason="this machine has Metal")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxmps", *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("jaxmps", run_name="__main__")
        captured = capsys.readouterr()
        return stopped.value.code, captured.out + captured.err

    return run


def test_a_healthy_machine(command, monkeypatch):
    monkeypatch.setattr(cases, "all_cases", lambda batch: cases.first_use_cases()[:1])
    status, text = command()
    assert status == 0
    assert f"jaxmps {jaxmps.__version__}" in text
    rows = [line.split("|") for line in text.splitlines() if line.startswith("| batch_norm")]
    assert {row[2].strip() for row in rows} == set(jaxmps.backends()) - {"reference"}
    assert all(0 < float(row[3]) < 1e-5 and float(row[4]) > 0 for row in rows)


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_mismatch_gives_a_failing_status(command, monkeypatch, factor):
    def scale(x, backend):
        return jaxmps.multiply(x, 1.0 if backend == "reference" else factor, backend=backend)

    monkeypatch.setattr(cases, "all_cases", lambda batch: [cases.Case("wrong", scale, [(8,)])])
    status, text = command("--backend=cpu")
    assert status == 1
    assert "MISMATCH" in text and "- wrong on cpu: error" in text


def test_the_cases_reach_every_kernel_of_the_operations():
    reached = set()
    for case, device in itertools.product(cases.all_cases(16), [NVIDIA_GPU, APPLE_GPU]):

        def total(*arrays, function=case.function):
            return function(*arrays, backend=None).sum()

        types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
        both = jax.value_and_grad(total, range(len(types)))
        reached.update(launch.kernel for launch in launches_of(device, both, *types))
    assert reached == SOURCE_OF_KERNEL.keys()


@pytest.mark.slow
def test_the_training_steps(command):
    status, text = command("--steps", "--batch=1")
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.endswith("| ok       |")]
    routes = set(jaxmps.backends()) - {"reference", "simulator"}
    assert status == 0 and len(rows) == 3 * len(routes)
    assert {row[1].strip() for row in rows} == routes
    assert all(float(row[3]) > 0 and float(row[4]) > 0 for row in rows)


@pytest.mark.parametrize("name", steps.MODELS)
def test_accelerate_has_work_in_each_training_step(name):
    model = steps.MODELS[name]
    data = model.data(16)
    variables = jax.eval_shape(model.module.init, jax.random.key(0), data[0])
    with jaxmps.assume_device("cpu"):
        found = outcomes(model.loss, variables["params"], variables, *data)
    assert sum(not outcome.startswith("not replaced") for outcome in found) >= 3


def test_a_step_that_accelerate_changes_gives_a_failing_status(command, monkeypatch):
    model = steps.Model(nn.Dense(3), (4,), classes=3)
    monkeypatch.setattr(steps, "MODELS", {"dense": model})
    monkeypatch.setattr(
        steps,
        "accelerate",
        lambda loss: lambda *arrays: loss(*arrays[:2], 2 * arrays[2], arrays[3]),
    )
    status, text = command("--steps", "--backend=cpu")
    assert status == 1 and "MISMATCH" in text and "- dense on cpu: difference" in text


def test_the_steps_need_flax(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    status, text = command("--steps")
    assert status == 2 and "--steps needs flax" in text


def test_a_bad_batch(command):
    status, text = command("--batch=0")
    assert status == 2 and "must be a positive whole number" in text


@without_metal
def test_naming_a_missing_backend_fails(command):
    status, text = command("--backend=metal")
    assert status == 1 and "\n- metal: Metal " in text


@pytest.mark.skipif(sys.platform == "darwin", reason="this is macOS")
@without_metal
def test_metal_is_refused_elsewhere_with_the_reason():
    with on("cpu"), pytest.raises(ValueError, match="Metal exists only on macOS"):
        jaxmps.add(1.0, 2.0, backend="metal")


@pytest.mark.parametrize("case", [c for c in cases.all_cases(1) if c.usual], ids=lambda c: c.name)
def test_the_formulas_that_are_timed_beside_ours_compute_the_same(case, rng):
    arrays = [rng.uniform(0.05, 0.95, shape).astype(case.dtype) for shape in case.shapes]
    with on("cpu"):
        theirs, ours = (
            np.float32(jax.jit(function)(*arrays))
            for function in (case.usual, functools.partial(case.function, backend="cpu"))
        )
    np.testing.assert_allclose(theirs, ours, atol=1e-4 if case.dtype == "float32" else 3e-2)
