"""A call that does not match its plan is an error, not a crash. The tests corrupt real plans."""

import re

import jax
import numpy as np
import pytest
from harness import plans_in

import jaxmps

X = np.arange(24, dtype=np.float32).reshape(1, 24)


@pytest.fixture
def call(kernel_backend):
    """Multiplies by a direct call, with the given changes to the plan and the buffers."""
    text = jax.jit(lambda x: jaxmps.multiply(x, x, backend=kernel_backend)).lower(X).as_text()
    (plan,) = plans_in(text)

    def call(pattern="^", replacement="", operands=(X, X), results=(X,)):
        corrupted, found = re.subn(pattern, replacement, plan, count=1)
        assert found, plan
        types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        function = jax.ffi.ffi_call(f"jaxmps_{kernel_backend}", types)
        return np.asarray(jax.jit(lambda *xs: function(*xs, plan=corrupted))(*operands)[0])

    yield call
    np.testing.assert_array_equal(call(), X * X, "the runtime must still work after an error")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"^plan \d+", "plan 999", "unknown plan version 999"),
        (r"^plan", "list", "does not hold a plan"),
        (r"(launch \S+) \S+", r"\1 missing", "unknown kernel .*missing"),
        (r"launch \S+", "launch 0123456789abcdef", "another version of jaxmps"),
        (r"(launch \S+ \S+).*", r"\1", "malformed plan: it ends early"),
        (r" p 0 ", " p 77 ", "malformed plan: unexpected '77'"),
        (" launch", " shared launch", "malformed plan: unexpected 'shared'"),
        (" launch", " aliases 2 launch", "malformed plan: unexpected 'aliases'"),
        (" launch", " aliases 9 launch", "malformed plan: unexpected 'aliases'"),
    ],
)
def test_corrupted_plans(call, pattern, replacement, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(pattern, replacement)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(operands=[X]), "expected 3 buffers, got 2"),
        (dict(operands=[X, X[:, :23]]), "expected 24 float32 elements per item, got 23"),
        (dict(operands=[X, X.astype("float16")]), "expected 24 float32 .* got float16"),
        (dict(operands=[np.tile(X, (2, 1))] * 2), "got 24 for 2 items"),
        (dict(operands=[X], results=[X, X]), "a result for an operand"),
    ],
)
def test_buffers_that_do_not_match(call, changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(**changes)
