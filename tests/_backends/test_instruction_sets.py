"""The cpu backend's kernels, as built for each instruction set that this processor has."""

import numpy as np
import pytest
from cases import SOFTMAX, check_arithmetic, check_loss, check_norm
from harness import on, run

import jaxmps
from jaxmps._backends.ffi import CPU
from jaxmps._runtime import native

CASES = {
    "batch norm": lambda: check_norm(
        "cpu", "batch", (3, 50, 24), "float16", activation="relu", residual_dtype="float16"
    ),
    "instance norm": lambda: check_norm(
        "cpu", "instance", (2, 3, 301), "bfloat16", channel_axis=1, activation="gelu"
    ),
    "group norm": lambda: check_norm(
        "cpu", "group", (2, 35, 21), "float64", activation="silu", mask_shape=(2, 35, 1)
    ),
    "short rows": lambda: check_loss("cpu", SOFTMAX, (301, 21), indices=True),
    "long rows": lambda: check_loss("cpu", SOFTMAX, (3, 1001), "bfloat16", label_smoothing=0.1),
    # From two million elements on, results are written past the cache, in whole and part lines.
    "streamed planes": lambda: check_norm("cpu", "batch", (9, 4759, 7, 7), channel_axis=1),
    "streamed rows": lambda: check_loss("cpu", SOFTMAX, (100001, 21), "bfloat16", indices=True),
    "elementwise": lambda: check_loss("cpu", "sigmoid_cross_entropy", (37, 41), "float16"),
    "broadcast": lambda: check_arithmetic("cpu", "divide", ((37, 41), (41,)), maximum=1.0),
}


@pytest.fixture(params=native.extension.instruction_sets())
def instruction_set(request):
    CPU.use_instruction_set(request.param)
    with on("cpu"):
        yield
    CPU.use_instruction_set(native.instruction_set())


@pytest.mark.parametrize("name", CASES)
def test_against_the_oracle(instruction_set, name):
    CASES[name]()


def test_every_float16_is_read_and_rounded_as_numpy_does(instruction_set):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    floats = np.r_[ties, np.nextafter(ties, np.inf), np.float32([65519, 65520, -1e9, np.nan])]
    for given, dtype in [(halves, np.float32), (floats, np.float16)]:

        def convert(x, dtype=dtype):
            options = dict(epsilon=0, dtype=dtype, backend="cpu")
            return jaxmps.batch_norm_inference(x[:, None], None, None, 0, 1, **options)[:, 0]

        with np.errstate(over="ignore", invalid="ignore"):
            np.testing.assert_array_equal(run(convert, given, backend="cpu"), given.astype(dtype))


def test_an_instruction_set_that_the_processor_lacks():
    with pytest.raises(ValueError, match="'mmx', but this processor runs only"):
        CPU.use_instruction_set("mmx")
