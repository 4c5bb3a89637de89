"""Tests the timing that decides automatically between Metal and the CPU.

Its clock is replaced by one that only the mock and the test advance, so nothing is really timed.
"""

import functools
import json
import types

import jax
import numpy as np
import pytest
from harness import custom_calls_in

import jaxmps
from jaxmps._backends.backend import CompileError
from jaxmps._policy import METAL_SIZES
from jaxmps._selftest import apple_checks, cases
from jaxmps._selftest.apple_checks import install_metal_checks

SLOW, FAST = 0.05, 0.001  # seconds for a wait, where any call on the CPU takes 0.02


@pytest.fixture
def timed(trusted, monkeypatch):
    """Makes a run take as long as its waits for the mock, or 20 ms if it has none."""
    clock = types.SimpleNamespace(now=0.0)

    def perf_counter():
        clock.now += trusted.seconds_waited or 0.02
        trusted.seconds_waited = 0
        return clock.now

    for module in (cases, apple_checks):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(apple_checks, "_SECONDS_PER_TIMING", FAST / 2)
    monkeypatch.delenv("JAXMPS_METAL_MIN_BYTES", raising=False)
    trusted.seconds_per_wait = FAST
    return trusted


def chosen(array_bytes=16384):
    """Returns what a new process would choose."""
    install_metal_checks()
    jax.clear_caches()
    x = np.arange(array_bytes // 4, dtype=np.float32)
    compiled = jax.jit(jaxmps.add).lower(x, x).compile()
    np.testing.assert_array_equal(compiled(x, x), 2 * x)
    return custom_calls_in(compiled.as_text())[0].removeprefix("jaxmps_")


@pytest.mark.parametrize(
    ("first", "later", "backend"), [(SLOW, FAST, "cpu"), (FAST, SLOW, "metal")]
)
def test_the_faster_backend_is_chosen_and_later_runs_choose_alike(timed, first, later, backend):
    timed.seconds_per_wait = first
    assert chosen() == backend
    timed.seconds_per_wait, before = later, timed.messages["commit"]
    assert chosen() == backend
    assert timed.messages["commit"] - before == (backend == "metal")


def test_smaller_arrays_than_were_measured_never_open_the_gpu(timed):
    assert chosen(4092) == "cpu" and not timed.messages


@pytest.mark.parametrize(("setting", "backend"), [("16384", "metal"), ("16385", "cpu")])
def test_the_setting_replaces_the_measurement(timed, monkeypatch, setting, backend):
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", setting)
    assert chosen() == backend and not apple_checks.crossover_path().exists()


@pytest.mark.parametrize("content", ["", "[]", '{"min_bytes": [1, 1], "timings": []}', "\udcff"])
def test_a_damaged_file_is_measured_again(timed, content):
    timed.seconds_per_wait = SLOW
    apple_checks.crossover_path().write_text(content, errors="surrogateescape")
    assert chosen() == "cpu"
    assert json.loads(apple_checks.crossover_path().read_text())["timings"]


def test_every_probe_is_timed_on_metal(timed):
    assert chosen() == "metal"
    probes = {timing.probe for timing in apple_checks.metal_crossover().timings}
    assert probes == {"add", "batch_norm", "depthwise"}


def test_a_run_under_the_validators_does_not_decide_for_others(timed, monkeypatch):
    usual = apple_checks.crossover_path()
    monkeypatch.setenv("MTL_SHADER_VALIDATION", "1")
    assert apple_checks.crossover_path() != usual


def test_a_gpu_that_fails_while_measured_is_not_chosen_and_nothing_is_saved(timed):
    timed.gpu_error = "Page fault"
    with pytest.warns(RuntimeWarning, match="using the cpu backend from now on.*Page fault"):
        assert chosen() == "cpu"
    assert not apple_checks.crossover_path().exists()


SMALL, MEDIUM, LARGE = METAL_SIZES


@pytest.mark.parametrize(
    ("ratios", "min_bytes"),
    [
        ({}, SMALL),
        ({("add", SMALL): 3}, MEDIUM),
        ({("batch_norm", MEDIUM): 0.9}, LARGE),  # a narrow win is not enough
        ({("add", LARGE): 1.1}, None),  # nor a win that is lost on larger arrays
        ({("add", SMALL): 50}, None),
        ({("add", SMALL): None}, SMALL),  # refused
    ],
)
def test_the_size_from_which_metal_always_wins(ratios, min_bytes):
    def timer(probe, size):
        if (ratio := ratios.get((probe, size), 0.5)) is None:
            raise CompileError("bad token")
        return apple_checks.Timing(probe, size, ratio, 1.0)

    assert apple_checks.measure(timer).min_bytes == (min_bytes, SMALL)


@pytest.mark.parametrize(("is_refused", "backend"), [(False, "metal"), (True, "cpu")])
def test_a_convolution_has_a_size_of_its_own(timed, monkeypatch, is_refused, backend):
    def timer(probe, size):
        if probe == "depthwise" and is_refused:
            raise CompileError("bad token")
        return apple_checks.Timing(probe, size, 0.5 if probe == "depthwise" else 2, 1.0)

    monkeypatch.setattr(apple_checks, "measure", functools.partial(apple_checks.measure, timer))
    assert chosen() == "cpu"
    arrays = np.ones((1, 8, 8, 64), np.float32), np.ones((3, 3, 1, 64), np.float32)
    compiled = jax.jit(jaxmps.depthwise_conv).lower(*arrays).compile()
    assert custom_calls_in(compiled.as_text()) == [f"jaxmps_{backend}"]


def test_a_slow_machine_measures_fewer_sizes(monkeypatch):
    sizes = []

    def timer(probe, size):
        sizes.append(size)
        return apple_checks.Timing(probe, size, 0.5, 1.0)

    monkeypatch.setattr(
        apple_checks, "time", types.SimpleNamespace(perf_counter=lambda: len(sizes))
    )
    assert apple_checks.measure(timer).min_bytes == (LARGE, LARGE)
    assert sizes == [SMALL, LARGE, LARGE, SMALL, LARGE]
