"""The operations also run on the simulator with Apple's geometry, beside its usual NVIDIA's."""

import harness
import pytest

_ALSO = ["simulator-apple"] if "simulator" in harness.BACKENDS else []
_BACKENDS = list(dict.fromkeys([*harness.BACKENDS, *_ALSO]))


@pytest.fixture(params=_BACKENDS)
def backend(request):
    with harness.on(request.param) as name:
        yield name


@pytest.fixture(params=[name for name in _BACKENDS if name != "reference"])
def kernel_backend(request):
    with harness.on(request.param) as name:
        yield name
