"""Launches every kernel in every layout on an NVIDIA GPU, with none of XLA's, for a sanitizer.

Each plan is a program of its own, so each of its buffers is an allocation with exact bounds.
"""

import dataclasses
import itertools
from functools import partial

import jax
import numpy as np
from plans import plans_of, regimes

import jaxmps
from jaxmps._backends.cuda import CUDA
from jaxmps._jax.call import run_plan
from jaxmps._jax.operation import Target
from jaxmps._plan.device import NVIDIA_GPU
from jaxmps._selftest.cases import Case, all_cases

WITHOUT_TILES = dataclasses.replace(NVIDIA_GPU, tile_bytes=0)

IMAGES = [((2, 40, 30, 16), -1), ((3, 5, 7, 21), -1), ((3, 16, 10, 3), -1), ((2, 90, 90, 36), -1)]
IMAGES += [((3, 6, 8, 16), 1), ((3, 6, 9, 11), 1), ((98, 6, 3, 3), 1), ((1, 3, 200, 200), 1)]
LOGITS = [((5, 2048), -1), ((8, 257), -1), ((3, 257), -1), ((2, 40001), -1), ((301, 21), -1)]
LOGITS += [((70, 32), -1), ((3, 5, 99), 1), ((2, 2, 1 << 17), 1)]
ROWS = [(40, 96), (9, 1001), (2, 20000), (2, 20001)]
# A shape, a window and strides.
WINDOWS = [((2, 9, 11, 6), 3, 1), ((64, 29, 27, 66), 3, 1), ((64, 28, 28, 96), 7, 1)]
WINDOWS += [((128, 29, 27, 131), 5, 2), ((32, 22, 21, 70), 9, 1), ((2, 15, 23, 5), 2, 5)]
RESIZED = [(2, 9, 11, 24), (2, 7, 10, 6), (3, 7, 5, 21), (64, 29, 27, 48)]
RESIZINGS = [
    (jaxmps.max_pool, dict(window_shape=3, strides=2, padding="SAME")),
    (jaxmps.max_pool, dict(window_shape=17, padding="SAME")),
    (jaxmps.upsample, dict(factors=3, method="bilinear", align_corners=True)),
    (jaxmps.pad, dict(padding=[(2, 1), (0, 12)])),
]


def _block(x, axis, backend):
    return jaxmps.batch_norm(x, channel_axis=axis, activation="relu", residual=x)[0]


def _instance(x, axis, backend):
    return jaxmps.instance_norm(x, channel_axis=axis)


def _group(x, axis, backend):
    return jaxmps.group_norm(x, num_groups=1, channel_axis=axis, activation="silu")


def _classify(x, axis, backend):
    return jaxmps.cross_entropy(x, x.argmax(axis), channel_axis=axis)


def _cosine(x, axis, backend):
    return jaxmps.loss(x, x, kind="cosine_distance", channel_axis=axis)


def _head(hidden, kernel, backend):
    return jaxmps.linear_cross_entropy(hidden, kernel, hidden.argmax(1))


def _gated_norm(x, branch, bias, gate, backend):
    parts = dict(branch_bias=bias, branch_scale=gate, branch_mask=branch > 0)
    return jaxmps.add_layer_norm(x, branch, bias, bias, **parts)


def _gated_unit(x, bias, multiplier="second_half", *, backend):
    return jaxmps.activate(x, "gelu_exact", bias=bias, multiplier=multiplier)


def cases():
    yield from all_cases(batch=1)
    families = [((_block, _instance, _group), IMAGES), ((_classify, _cosine), LOGITS)]
    for functions, shapes in families:
        for function, (shape, axis) in itertools.product(functions, shapes):
            yield Case("", partial(function, axis=axis), [shape], "bfloat16")
    for shape in ROWS:
        yield Case("", jaxmps.layer_norm, [shape, shape[1:], shape[1:]], "bfloat16")
        yield Case("", jaxmps.multiply, [shape, shape[1:]])
        yield Case("", _gated_norm, [shape, shape, shape[1:], shape[1:]], "bfloat16")
        yield Case("", _gated_unit, [shape, shape[1:], shape], "bfloat16")
        yield Case("", _gated_unit, [(shape[0], 2 * shape[1]), (2 * shape[1],)], "bfloat16")
    for shape, window, strides in WINDOWS:
        shapes = [shape, (window, window, 1, shape[-1]), shape[-1:]]
        yield Case("", partial(jaxmps.depthwise_conv, strides=strides), shapes, "bfloat16")
    for shape, (function, options) in itertools.product(RESIZED, RESIZINGS):
        yield Case("", partial(function, **options), [shape], "bfloat16")
    yield Case("", _head, [(8, 16), (16, 6)])


def _plans_of_case(case, device):
    def both(*arrays):
        y, pullback = jax.vjp(partial(case.function, backend=None), *arrays)
        return y, pullback(y)

    return plans_of(device, both, *(jax.ShapeDtypeStruct(s, case.dtype) for s in case.shapes))


def plans():
    """Those that launch a kernel in a way that none before them does."""
    seen = set()
    for case in cases():
        planned = _plans_of_case(case, NVIDIA_GPU)
        if any("tiling" in launch.params for plan, _ in planned for launch in plan.launches):
            planned += _plans_of_case(case, WITHOUT_TILES)
        for plan, items in planned:
            ways = {frozenset(regimes(launch)) for launch in plan.launches}
            if ways - seen:
                seen |= ways
                yield plan, items


def _lowered(plan, items, backend):
    """Class indices and counts are 1, and other inputs are random."""
    rng = np.random.default_rng(0)
    operands = [
        rng.uniform(1, 2, (items, *buffer.shape)).astype(buffer.dtype) for buffer in plan.inputs
    ]
    run = jax.vmap(lambda *operands: run_plan(Target(backend), plan.sharing(()), operands))
    return jax.jit(run).lower(*operands), operands


def launch_all(planned, backend):
    # Lowering starts NVRTC in other threads, so all of it comes first.
    for lowered, operands in [_lowered(plan, items, backend) for plan, items in planned]:
        jax.block_until_ready(lowered.compile()(*operands))


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        all_plans = [*plans()]
    launch_all(all_plans, CUDA)
    print(f"{sum(len(plan.launches) for plan, _ in all_plans)} launches")
