import jax
import pytest

from apple.mock_metal import MockMetal, install
from jaxmps import _policy
from jaxmps._backends import choice, first_use
from jaxmps._selftest import apple_checks
from jaxmps._selftest.apple_checks import install_metal_checks


@pytest.fixture
def mock_metal(all_kernels):
    """A fresh mock of Metal. The test fails if it breaks a rule of Metal's or leaks an object."""
    jax.clear_caches()
    mac = install(MockMetal())
    yield mac
    leaks = mac.leaks()
    install(None)
    jax.clear_caches()
    assert mac.violations == []
    assert leaks == {} and mac.live_objects() == {}


@pytest.fixture
def mac(mock_metal, monkeypatch, tmp_path):
    """The mock, with Metal eligible for automatic selection and timed on small arrays."""
    for check in "METAL_ANSWERS", "METAL_CROSSOVER":
        monkeypatch.setattr(first_use, check, first_use.FirstUseCheck())
    monkeypatch.setattr(choice, "_warned", set())
    install_metal_checks()
    monkeypatch.setattr(_policy, "METAL_SIZES", (4096, 8192, 16384))
    monkeypatch.setenv("JAXMPS_CACHE_DIR", str(tmp_path))
    return mock_metal


@pytest.fixture
def trusted(mac, monkeypatch):
    """A `mac` that skips the first-use check."""
    monkeypatch.setattr(apple_checks, "check_known_answers", lambda backend, cases: None)
    return mac
