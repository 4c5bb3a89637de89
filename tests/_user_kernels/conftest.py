import harness
import pytest


@pytest.fixture
def cpu():
    with harness.on("cpu") as name:
        yield name
