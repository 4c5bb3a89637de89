import jax
import pytest

from apple.double import Double, install
from jaxmps._runtime import metal
from jaxmps._selftest import known_answers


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
    monkeypatch.setattr(metal, "automatic", metal.AutomaticUse(is_mac=True))
    monkeypatch.setattr(metal, "MEASURED_SIZES", (4096, 8192, 16384))
    monkeypatch.setenv("JAXMPS_CACHE_DIR", str(tmp_path))
    return double


@pytest.fixture
def trusted(mac, monkeypatch):
    """A `mac` that skips the first-use check."""
    monkeypatch.setattr(known_answers, "check_known_answers", lambda backend: None)
    return mac
