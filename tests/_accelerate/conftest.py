import pytest
from accelerated import at_any_size
from harness import on


@pytest.fixture
def exact_backend(x64, native_backend, all_kernels):
    """Float64, in which the original is an oracle, and every site is replaced that can be."""
    with at_any_size():
        yield native_backend


@pytest.fixture
def on_cpus(x64, all_kernels):
    """The same for meshes, which only the CPU has enough devices for."""
    with on("cpu"), at_any_size():
        yield
