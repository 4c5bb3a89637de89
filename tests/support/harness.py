"""Runs a function on a backend, proves that its kernels ran, and compares with an oracle."""

import contextlib
import functools
import os
import re
import sys
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmps
from jaxmps._backends import choice
from jaxmps._backends.ffi import Simulator
from jaxmps._plan.device import APPLE_GPU, CPU, Device

BACKENDS = os.environ.get("JAXMPS_TEST_BACKENDS", ",".join(jaxmps.backends())).split(",")
# Names under which the simulator takes other devices' plans. Its own are those for NVIDIA's.
SIMULATED = {
    "simulator-apple": APPLE_GPU,
    "simulator-cpu": CPU,
    "simulator-small": Device("Small GPU", 64, 4 << 10, resident_threadgroups=6, has_float64=True),
}
# The operations also run on the simulator with Apple's geometry.
OPERATION_BACKENDS = list(dict.fromkeys(BACKENDS + ["simulator-apple"] * ("simulator" in BACKENDS)))
DTYPES = ["float32", "float16", "bfloat16", "float64"]
NO_FLOAT64 = "Apple GPUs have no float64"

needs_nvrtc = pytest.mark.skipif(
    sys.platform != "linux" or "JAXMPS_TEST_MAC_LIKE" in os.environ, reason="NVRTC is for Linux"
)


@contextlib.contextmanager
def on(backend):
    """Places arrays for the backend, and gives the name that `backend=` takes."""
    changes = {"simulator": Simulator(SIMULATED[backend])} if backend in SIMULATED else {}
    device = jax.devices(getattr(choice.BACKENDS.get(backend), "platform", "cpu"))[0]
    with jax.default_device(device), mock.patch.dict(choice.BACKENDS, changes):
        yield "simulator" if changes else backend


def precision_for(*dtypes):
    return jax.enable_x64("float64" in map(str, dtypes))


def lowered_for_cuda(traced):
    """The text of a traced function's program for an NVIDIA GPU, even where there is no NVRTC."""
    with mock.patch("jaxmps._backends.cuda.nvrtc_problem", lambda: None):
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def plans_in(text):
    return re.findall(r'plan = "([^"]*)"', text)


def kernels_in(text):
    """The names of the kernels that a lowered or compiled program launches."""
    return re.findall(r" launch \S+ (\w+) ", text)


def custom_calls_in(compiled_text):
    """The mock of jax-mps makes calls of its own, which have the plugin's in their metadata."""
    calls = re.findall(r'custom_call_target="([\w.]+)"(.*)', compiled_text)
    names = (
        "jaxmps_mps" if "mps.metal_kernel_jit" in name + rest else name for name, rest in calls
    )
    return [name for name in names if name.startswith("jaxmps")]


def compile_for(backend, function, *args, quickly=False):
    """`reference` and `cuda` get the machine code that users get. See conftest.py."""
    options = {}
    if backend == "cuda" or (backend == "reference" and not quickly):
        options = dict(xla_backend_optimization_level=3, xla_llvm_disable_expensive_passes=False)
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(function).lower(*args).compile(options)


def run(function, *args, backend, calls=1, quickly=False, repeats=True):
    """The results under jit, after checking that the backend's custom calls are in the program.

    `repeats` says whether the rest of the program gives the same bits each time, as ours must.
    """
    try:
        compiled = compile_for(backend, function, *args, quickly=quickly)
    except ValueError as error:
        # conftest.py would skip the whole test, and with it the other examples.
        if NO_FLOAT64 in str(error) and hypothesis.currently_in_test_context():
            hypothesis.reject()
        raise
    targets = custom_calls_in(compiled.as_text())
    if backend == "reference":
        assert not targets
    else:
        assert set(targets) <= {f"jaxmps_{backend}"} and len(targets) >= calls, targets
    results = jax.tree.map(np.asarray, compiled(*args))
    again = jax.tree.map(np.asarray, compiled(*args)) if repeats else results
    for first, second in zip(jax.tree.leaves(results), jax.tree.leaves(again), strict=True):
        assert first.tobytes() == second.tobytes(), "a repeat gave other bits"
    return results


def value_and_vjp(function):
    def both(arrays, cotangents):
        value, pullback = jax.vjp(lambda arrays: function(**arrays), arrays)
        return value, pullback(cotangents)[0]

    return both


@functools.cache
def _both(function, **options):
    """One function for each set of options, so that tests of one shape share a compilation."""

    def both(arrays, fixed, cotangent):
        return value_and_vjp(functools.partial(function, **fixed, **options))(arrays, cotangent)

    return both


def differentiate(function, arrays, cotangent, fixed=None, **options):
    both = _both(function, **options)
    return run(both, arrays, fixed or {}, cotangent, backend=options["backend"], calls=2)


def wide(tree):
    return jax.tree.map(lambda a: np.asarray(a, np.float64), tree)


def normal(rng, shape, dtype="float32", mean=0.0, spread=1.0):
    return np.asarray(rng.normal(mean, spread, shape)).astype(jnp.dtype(dtype))


def assert_close(actual, expected, name="", real=None, scale=1.0):
    """One rounding to the stored type, plus arithmetic that keeps five digits, or 12 in float64.

    The digits are those of the largest expected value, or of `scale` if that is larger: a sum can
    be far smaller than its terms.
    """
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    digits = 1e-12 if (real or actual.dtype) == "float64" else 1e-5
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=scale)
    rounding = float(jnp.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=rounding, atol=digits * largest, err_msg=name
    )


def assert_gradients(actual, expected, arrays, real, scale=1.0):
    assert actual.keys() == arrays.keys()
    for name, array in arrays.items():
        assert actual[name].dtype == array.dtype, name
        assert_close(actual[name], expected[name], f"d{name}", real, scale)
