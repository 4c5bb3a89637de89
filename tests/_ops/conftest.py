"""The operations also run on the simulator with Apple's geometry, beside its usual NVIDIA's."""

import harness
import pytest


@pytest.fixture(params=harness.OPERATION_BACKENDS)
def backend(request):
    with harness.on(request.param) as name:
        yield name


@pytest.fixture(params=[name for name in harness.OPERATION_BACKENDS if name != "reference"])
def kernel_backend(request):
    with harness.on(request.param) as name:
        yield name
