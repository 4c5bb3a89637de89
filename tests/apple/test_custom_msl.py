"""The MSL that is generated around users' kernels must pass the check."""

import pytest
from custom.kernels import CASES
from custom.test_kernels import program_text

from apple.msl_check import check_msl

CHECKED = {name: case for name, case in CASES.items() if not case.beyond_check}


@pytest.mark.parametrize("case", CHECKED.values(), ids=CHECKED)
def test_generated_source_is_valid(case):
    assert check_msl(program_text(case, "metal"), f"custom_kernel_{case.name}") == []
