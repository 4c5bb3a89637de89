"""A small subset of the operations' tests that still launches every kernel."""

from functools import partial

import jax
from cases import (
    SOFTMAX,
    check_arithmetic,
    check_depthwise,
    check_head,
    check_loss,
    check_norm,
    check_resizing,
    check_row_norm,
)
from plans import launches_of, with_gradient

from jaxmps._backends.choice import BACKENDS
from jaxmps._msl.installed import SOURCE_OF_KERNEL
from jaxmps._selftest.cases import Trial, all_cases, cpu_device

# Kernels that no operation launches, except on an NVIDIA GPU.
_NOT_LAUNCHED = {"fill", "norm_tiles", "norm_tiles_backward"}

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
    partial(check_row_norm, norm="layer", shape=(5, 7, 48), branch_dtype="float32"),
    partial(check_row_norm, norm="rms", shape=(2, 8300), x_dtype="bfloat16", mask_shape=(8300,),
            activation="gelu_exact"),
    partial(check_head, shape=(3, 8), classes=1001, z_loss=0.1, soft_cap=3.0),
    partial(check_depthwise, shape=(2, 9, 12, 6), window=(3, 3), dtype="bfloat16", strides=2),
    partial(check_depthwise, shape=(2, 8, 15, 5), window=(7, 7)),
    partial(check_resizing, name="max_pool", shape=(2, 9, 8, 8), window_shape=3, strides=2),
    partial(check_resizing, name="avg_pool", shape=(2, 9, 8, 3), window_shape=2, padding="SAME"),
    partial(check_resizing, name="upsample", shape=(2, 5, 4, 6), factors=2, method="bilinear"),
    partial(check_resizing, name="pad", shape=(2, 5, 4, 8), dtype="bfloat16", padding=2),
    partial(check_depthwise, shape=(1, 9, 12, 8), window=(9, 7), dtype="float16", dilation=(2, 1)),
    partial(check_arithmetic, name="divide", shapes=((6, 1, 300), (7, 1)), maximum=2.0),
]  # fmt: skip


def check_remaining_kernels(backend, kernels_run):
    """Tests each kernel that `CASES` did not launch, with a case from `python -m jaxmps`.

    `kernels_run` is the set to which the backend adds each kernel that it runs.
    """

    def missed():
        return SOURCE_OF_KERNEL.keys() - kernels_run - _NOT_LAUNCHED

    for case in all_cases(batch=1):
        if not missed():
            break
        function = with_gradient(partial(case.function, backend=None))
        types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
        if missed() & {x.kernel for x in launches_of(BACKENDS[backend].device, function, *types)}:
            trial = Trial(case)
            run = trial.compile(case.on(backend), cpu_device())
            assert trial.accepts(trial.error(run())), case.name
    assert not missed()
