import jax
import pytest

from apple.mock_metal import MockMetal, install
from jaxmps._backends import metal_choice
from jaxmps._selftest import known_answers
from jaxmps._selftest.metal_trials import allow_metal


@pytest.fixture
def mock_metal():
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
    monkeypatch.setattr(metal_choice, "automatic", None)
    allow_metal()
    monkeypatch.setattr(metal_choice, "MEASURED_SIZES", (4096, 8192, 16384))
    monkeypatch.setenv("JAXMPS_CACHE_DIR", str(tmp_path))
    return mock_metal


@pytest.fixture
def trusted(mac, monkeypatch):
    """A `mac` that skips the first-use check."""
    monkeypatch.setattr(known_answers, "check_known_answers", lambda backend: None)
    return mac
