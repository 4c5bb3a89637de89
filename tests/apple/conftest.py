import jax
import pytest

from apple.double import Double, install
from jaxmps._backends import metal_choice
from jaxmps._selftest import known_answers
from jaxmps._selftest.metal_trials import allow_metal


@pytest.fixture
def double():
    """A fresh Mac. Whatever the test does to it, no rule may be broken and nothing may leak."""
    jax.clear_caches()
    mac = install(Double())
    yield mac
    leaks = mac.leaks()
    install(None)
    jax.clear_caches()
    assert mac.violations == []
    assert leaks == {} and mac.live_objects() == {}


@pytest.fixture
def mac(double, monkeypatch, tmp_path):
    """The double, where Metal may be chosen unasked, and is measured on arrays that it can run."""
    monkeypatch.setattr(metal_choice, "automatic", None)
    allow_metal()
    monkeypatch.setattr(metal_choice, "MEASURED_SIZES", (4096, 8192, 16384))
    monkeypatch.setenv("JAXMPS_CACHE_DIR", str(tmp_path))
    return double


@pytest.fixture
def trusted(mac, monkeypatch):
    """A `mac` that skips the first-use check."""
    monkeypatch.setattr(known_answers, "check_known_answers", lambda backend: None)
    return mac
