import jax
import pytest

from apple.double import Double, install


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
