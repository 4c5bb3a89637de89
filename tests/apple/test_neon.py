"""The kernels that a Mac's cpu backend runs, against the oracle."""

from cases import SOFTMAX, check_loss, check_norm

from apple.neon import emulated_cpu_backend
from apple.representative import CASES, kernels_missed


def test_every_kernel_agrees_with_the_oracle():
    with emulated_cpu_backend() as server:
        for check in CASES:
            check("cpu")
        check_norm("cpu", "batch", (3, 5, 4, 24), "float64", activation="silu")
        check_loss("cpu", SOFTMAX, (9, 72), "float64", indices=True)
    assert not kernels_missed(server.kernels_run)
