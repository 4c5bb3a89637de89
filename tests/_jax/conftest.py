import pytest


@pytest.fixture(autouse=True)
def _these_tests_are_about_the_kernels(all_kernels):
    pass
