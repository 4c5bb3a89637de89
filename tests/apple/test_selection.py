"""What a Mac does when no backend is named."""

import functools
import re
import runpy
import sys

import jax
import numpy as np
import pytest
from harness import custom_calls_in, run
from subjects import SUBJECTS

import jaxmps
from jaxmps._selftest import cases

LARGE = np.arange(256, dtype=np.float32)
SMALL = LARGE[:-1]


@pytest.fixture(autouse=True)
def _threshold(monkeypatch):
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", str(LARGE.nbytes))


def backend_for(x, function=jaxmps.add):
    compiled = jax.jit(lambda x: function(x, x)).lower(x).compile()
    np.testing.assert_array_equal(compiled(x), 2 * x if function is jaxmps.add else x * x)
    (target,) = custom_calls_in(compiled.as_text())
    return target.removeprefix("jaxmps_")


def test_small_arrays_never_open_the_gpu(mac):
    assert backend_for(SMALL) == "cpu"
    assert not mac.messages


def test_large_arrays_go_to_metal_after_one_check(mac):
    assert backend_for(LARGE) == "metal"
    assert {"norm_backward", "loss_rows"} <= mac.kernels_run
    before = mac.messages["commit"]
    assert backend_for(LARGE, jaxmps.multiply) == "metal"
    assert mac.messages["commit"] == before + 1


def test_the_check_can_start_under_any_transformation(mac, x64):
    mesh = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu")[:4])
    split = jax.P("i")
    gradient = jax.grad(lambda x: jaxmps.multiply(x, x).sum())
    x = np.tile(LARGE, 4)
    with jax.set_mesh(mesh):
        sharded = jax.shard_map(gradient, in_specs=split, out_specs=split)
        np.testing.assert_array_equal(sharded(jax.device_put(x, split)), 2 * x)
    assert "elementwise" in mac.kernels_run


def test_float64_stays_on_the_cpu(trusted, x64):
    assert backend_for(np.float64(LARGE)) == "cpu"


def test_an_array_beyond_the_buffer_limit_stays_on_the_cpu(trusted):
    trusted.max_buffer_length = 4096
    assert backend_for(np.ones(1025, np.float32)) == "cpu"


def test_an_export_of_unknown_size_uses_the_cpu(trusted):
    shape = jax.export.symbolic_shape("n, 256")
    off = [jax.export.DisabledSafetyCheck.custom_call("jaxmps_cpu")]
    export = jax.export.export(jax.jit(lambda x: jaxmps.add(x, x)), disabled_checks=off)
    assert "jaxmps_metal" not in export(jax.ShapeDtypeStruct(shape, np.float32)).mlir_module()


def test_a_named_backend_ignores_the_size(mac, monkeypatch):
    monkeypatch.setenv("JAXMPS_BACKEND", "metal")
    assert backend_for(SMALL) == "metal"


def test_linux_never_chooses_metal(mock_metal, monkeypatch):
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", "0")
    assert backend_for(LARGE) == "cpu"


@pytest.mark.parametrize("text", ["16MB", "-1", "1e6"])
def test_a_bad_threshold(mac, monkeypatch, text):
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", text)
    with pytest.raises(ValueError, match=f"JAXMPS_METAL_MIN_BYTES must be .* got '{text}'"):
        backend_for(LARGE)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (dict(lists_device=False, has_default_device=False), "Metal finds no GPU"),
        (dict(compile_error=lambda text: "bad token"), r"cannot compile \w+: bad token"),
        (dict(gpu_error="Page fault"), "the GPU failed .*: Page fault"),
        (dict(skips_work=True, wraps=False), "a wrong answer for batch_norm"),
    ],
    ids=["no device", "compile error", "GPU error", "wrong answer"],
)
def test_a_fault_warns_once_and_the_cpu_takes_over(mac, fault, reason):
    vars(mac).update(fault)
    with pytest.warns(RuntimeWarning, match=f"using the cpu backend .*{reason}") as warned:
        assert backend_for(LARGE) == "cpu"
        assert backend_for(LARGE, jaxmps.multiply) == "cpu"
    assert len(warned) == 1


def refuse(*kernels):
    pattern = rf"#define KERNEL_({'|'.join(kernels)})"
    return lambda text: re.search(pattern, text) and "reference to 'is_class' is ambiguous"


def test_a_refused_kernel_sends_only_its_own_operation_to_the_cpu(mac, rng):
    mac.compile_error = refuse("loss_rows", "loss_positions")
    with pytest.warns(RuntimeWarning, match="cpu backend for .*loss.*'is_class'") as warned:
        for name, backend in [("class_indices", "cpu"), ("batch_norm", "metal")] * 2:
            subject = SUBJECTS[name]
            arrays = subject.arrays(rng)
            cotangent = subject.cotangent(rng, arrays)
            jax.clear_caches()
            results = run(subject.value_and_gradients, arrays, cotangent, backend=backend, calls=2)
            subject.check(results, arrays, cotangent)
    assert len(warned) == 1


def test_one_pass_can_run_on_metal_and_the_other_on_the_cpu(mac, rng):
    mac.compile_error = refuse("norm_backward")
    subject = SUBJECTS["batch_norm"]
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    with pytest.warns(RuntimeWarning, match="cpu backend for batch norm"):
        compiled = jax.jit(subject.value_and_gradients).lower(arrays, cotangent).compile()
    assert custom_calls_in(compiled.as_text()) == ["jaxmps_metal", "jaxmps_cpu"]
    subject.check(compiled(arrays, cotangent), arrays, cotangent)


def test_a_refused_kernel_of_a_users_goes_to_the_cpu_unless_metal_was_named(trusted):
    trusted.compile_error = lambda text: "custom_kernel_twice" in text and "bad token"
    source = "uint i = thread_position_in_grid.x; y[i] = 2 * x[i];"
    twice = functools.partial(
        jaxmps.metal_kernel("twice", ["x"], ["y"], source),
        output_shapes=[LARGE.shape],
        output_dtypes=[LARGE.dtype],
        grid=(LARGE.size, 1, 1),
        threadgroup=(32, 1, 1),
    )
    with pytest.warns(RuntimeWarning, match="cpu backend for kernel 'twice', because .*bad token"):
        (y,) = run(lambda x: twice(inputs=[x]), LARGE, backend="cpu")
    np.testing.assert_array_equal(y, 2 * LARGE)
    assert backend_for(LARGE) == "metal"
    with pytest.raises(ValueError, match="bad token"):
        twice(inputs=[LARGE], backend="metal")


def run_report(monkeypatch, capsys, *backends, count=1):
    monkeypatch.setattr(cases, "all_cases", lambda batch: cases.first_use_cases()[::-1][:count])
    monkeypatch.setattr(sys, "argv", ["jaxmps", "--batch=1", *(f"--backend={b}" for b in backends)])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module("jaxmps", run_name="__main__")
    return stopped.value.code, capsys.readouterr().out


def test_the_report_on_a_mac(mac, monkeypatch, capsys):
    status, text = run_report(monkeypatch, capsys, "metal", "cpu")
    assert status == 0
    assert "- backend metal: Mock GPU" in text and "| metal ms" in text


def test_the_report_goes_on_after_a_refused_kernel(mac, monkeypatch, capsys):
    mac.compile_error = refuse("loss_rows")
    status, text = run_report(monkeypatch, capsys, "metal", "cpu", count=2)
    results = re.findall(r"\| (loss|batch_norm),.*\| metal +\|.*\| (\w+) +\|$", text, re.MULTILINE)
    assert status == 1 and results == [("loss", "FAILED"), ("batch_norm", "ok")]
    assert "'is_class' is ambiguous" in text and "| metal ms" in text


@pytest.mark.parametrize(
    ("fault", "result"),
    [(dict(gpu_error="Page fault"), "FAILED"), (dict(skips_work=True, wraps=False), "MISMATCH")],
)
def test_the_report_on_a_faulty_mac(mac, monkeypatch, capsys, fault, result):
    vars(mac).update(fault)
    status, text = run_report(monkeypatch, capsys, "metal")
    assert status == 1
    assert result in text and "- loss, class indices on metal: " in text


def test_on_a_plugins_device(trusted):
    def lowered(backend):
        traced = jax.jit(lambda x: jaxmps.add(x, x, backend=backend)).trace(LARGE)
        return traced.lower(lowering_platforms=("mps",)).as_text()

    assert "custom_call" not in lowered(None)
    with pytest.raises(ValueError, match="Put the arrays on a cpu device"):
        lowered("metal")
