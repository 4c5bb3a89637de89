import contextlib
import gc
import importlib
import os
import sys

# Before JAX starts: several processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAXMPS_BACKEND", None)
os.environ["KERAS_BACKEND"] = "jax"

import hypothesis
import jax
import numpy as np
import pytest

# Most tests make tiny programs and run them once, so good machine code would only cost time. XLA
# rewrites formulas alike either way. harness.py asks for its best where digits are the subject.
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{QUICK} {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

# JAX's caches keep millions of objects alive, and every full collection would visit them all.
gc.set_threshold(100_000, 50, 100)

# This comes before importing the mock, because under apple/mac_like it installs the mock itself.
jaxmps = importlib.import_module("jaxmps")
from apple import mock_plugin  # noqa: E402
from apple.mock_metal import MockMetal, install, installed  # noqa: E402

# tests/apple/check.sh runs these, after installing their tools.
collect_ignore = ["apple"]

# "wrapped" or "copied": gives Linux a metal backend, for the tests that take any backend.
if path := os.environ.get("JAXMPS_TEST_MOCK_METAL"):
    install(MockMetal(wraps={"wrapped": True, "copied": False}[path]))

# Makes the CPU stand in for jax-mps's device, and so gives Linux an mps backend.
whole_run = contextlib.ExitStack()
if os.environ.get("JAXMPS_TEST_MOCK_PLUGIN"):
    whole_run.enter_context(mock_plugin.installed())

import harness  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("JAXMPS_TEST_EXAMPLES", "15")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_sessionfinish():
    """One last collection, in place of the many with which pytest and Python end."""
    whole_run.close()
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    except ValueError as error:
        if harness.NO_FLOAT64 in str(error):
            pytest.skip(harness.NO_FLOAT64)
        raise
    if mock_metal := installed():
        assert not mock_metal.violations
    return result


if os.environ.get("JAXMPS_TEST_NEON"):

    @pytest.fixture(scope="session", autouse=True)
    def neon_under_qemu():
        from apple.neon import emulated_cpu_backend

        with emulated_cpu_backend():
            yield


@pytest.fixture(params=harness.BACKENDS)
def backend(request):
    """Each backend in turn, with arrays placed on its platform."""
    with harness.on(request.param) as name:
        yield name


@pytest.fixture(params=[name for name in harness.BACKENDS if name != "reference"])
def kernel_backend(request):
    with harness.on(request.param) as name:
        yield name


@pytest.fixture
def native_backend(request, monkeypatch):
    """The backend that is chosen automatically: a GPU's if it supports the dtypes, or else cpu."""
    gpus = ["cuda"] if "x64" in request.fixturenames else ["cuda", "metal"]
    name = next((gpu for gpu in gpus if gpu in harness.BACKENDS), "cpu")
    monkeypatch.setenv("JAXMPS_METAL_MIN_BYTES", "0" if name == "metal" else str(sys.maxsize))
    with harness.on(name):
        yield name


@pytest.fixture
def all_kernels(monkeypatch):
    """Leaves no operation to XLA for being cheap, so that every call runs its kernel."""
    for name in "CPU_RULES", "CUDA_RULES", "PLUGIN_RULES":
        rules = getattr(jaxmps._policy, name)._replace(left_to_xla=frozenset(), fewest_channels=())
        monkeypatch.setattr(jaxmps._policy, name, rules)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
