import pytest
from accelerated import at_any_size


@pytest.fixture
def exact_backend(x64, native_backend):
    """Float64, in which the original is an oracle, and every site is replaced that can be."""
    with at_any_size():
        yield native_backend
