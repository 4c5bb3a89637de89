import os

# Before JAX starts: several processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAXMPS_BACKEND", None)

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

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
def native_backend():
    """The one that users get by default: cuda on a machine with a GPU, else cpu."""
    with harness.on("cuda" if "cuda" in harness.BACKENDS else "cpu") as name:
        yield name


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
