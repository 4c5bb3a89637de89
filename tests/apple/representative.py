"""A part of the operations' suite, small enough for every run, that still reaches every kernel."""

from functools import partial

from cases import SOFTMAX, check_arithmetic, check_loss, check_norm

from jaxmps._msl.installed import SOURCE_OF_KERNEL

# Kernels that no operation launches.
_FOR_USERS_KERNELS = {"fill"}

CASES = [
    partial(check_norm, norm="batch", shape=(3, 5, 7, 21), mask_shape=(3, 5, 1, 1)),
    partial(check_norm, norm="batch", shape=(2, 20, 30, 16), x_dtype="bfloat16",
            activation="relu", residual_dtype="bfloat16"),
    partial(check_norm, norm="inference", shape=(3, 6, 8, 16), channel_axis=1, activation="gelu"),
    partial(check_norm, norm="instance", shape=(3, 4, 8, 9), x_dtype="float16", channel_axis=1,
            activation="silu"),
    partial(check_norm, norm="group", shape=(3, 7, 10), per_image=True),
    partial(check_loss, kind=SOFTMAX, shape=(301, 21), indices=True, ignore_index=-100),
    partial(check_loss, kind=SOFTMAX, shape=(3, 2571), label_smoothing=0.1, weights_shape=(3,)),
    partial(check_loss, kind="cosine_distance", shape=(3, 3, 9, 11), channel_axis=1),
    partial(check_loss, kind="sigmoid_cross_entropy", shape=(6, 5, 8), weights_shape=(6, 1, 8)),
    partial(check_arithmetic, name="divide", shapes=((6, 1, 300), (7, 1)), maximum=2.0),
]  # fmt: skip


def kernels_missed(kernels_run):
    return SOURCE_OF_KERNEL.keys() - kernels_run - _FOR_USERS_KERNELS
