"""Programs to export, which between them launch every kernel on every backend."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmps

SOFTMAX = functools.partial(jaxmps.loss, kind="softmax_cross_entropy")


class Program(NamedTuple):
    function: Callable  # of `backend` and arrays; gradients are of its result's first leaf
    shapes: list
    dtype: str = "float32"
    any_batch: bool = False
    backends: tuple = ("cpu", "cuda", "metal")


def _block(x, residual, gamma, beta, backend):
    return jaxmps.batch_norm(x, gamma, beta, activation="relu", residual=residual, backend=backend)


def _classify(logits, backend):
    return SOFTMAX(logits, jnp.arange(len(logits)) % 21, label_smoothing=0.1, backend=backend)


def _running_squares(x, backend):
    """A user's kernel, with threadgroup memory, an initial value and a derivative of its own."""
    if backend == "reference":
        return jnp.append(jnp.cumsum(x * x), 7)
    source = """
        threadgroup T squares[32];
        const uint i = thread_position_in_grid.x;
        squares[i] = x[i] * x[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        y[i] = simd_prefix_inclusive_sum(squares[min(i, uint(x_shape[0]))]);
    """
    kernel = functools.partial(
        jaxmps.metal_kernel("running_squares", ["x"], ["y"], source),
        template=[("T", x.dtype)],
        output_shapes=[(x.size + 1,)],
        output_dtypes=[x.dtype],
        grid=(x.size, 1, 1),
        threadgroup=(32, 1, 1),
        init_value=7,
        backend=backend,
    )
    function = jax.custom_vjp(lambda x: kernel(inputs=[x])[0])
    function.defvjp(
        lambda x: (function(x), x), lambda x, dy: (2 * x * jnp.cumsum(dy[-2::-1])[::-1],)
    )
    return function(x)


def _head(hidden, kernel, bias, backend):
    labels = jnp.arange(len(hidden)) * 7 % kernel.shape[1]
    options = dict(z_loss=0.01, soft_cap=30.0, ignore_index=0, backend=backend)
    with jax.default_matmul_precision("highest"):
        return jaxmps.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)


def _shifted(x, shift, backend):
    """Only `accelerate` launches the kernels that fold a shift into a norm."""
    norm = functools.partial(jaxmps.group_norm, num_groups=2, backend=backend)
    return jaxmps.accelerate(lambda x, shift: jax.nn.silu(norm(x + shift[None, None])))(x, shift)


PROGRAMS = {
    "batch_norm": Program(_block, [(3, 5, 16), (3, 5, 16), (16,), (16,)]),
    "batch_norm_of_any_batch": Program(
        _block, [(3, 5, 16), (3, 5, 16), (16,), (16,)], any_batch=True
    ),
    "inference": Program(jaxmps.batch_norm_inference, [(4, 3, 8), *[(8,)] * 4], "bfloat16"),
    "instance_norm": Program(
        functools.partial(jaxmps.instance_norm, channel_axis=1, activation="gelu"),
        [(2, 3, 37), (3,), (3,)],
    ),
    "group_norm": Program(
        functools.partial(jaxmps.group_norm, num_groups=2), [(2, 9, 6), (6,), (6,)], any_batch=True
    ),
    "long_rows": Program(_classify, [(3, 600)]),
    "short_rows": Program(SOFTMAX, [(9, 21), (9, 21)], "float16"),
    "huber": Program(functools.partial(jaxmps.loss, kind="huber"), [(6, 8), (6, 8)]),
    "divide": Program(
        jaxmps.divide, [(6, 8), (8,)], backends=("cpu", "cuda", "metal", "simulator")
    ),
    "multiply": Program(jaxmps.multiply, [(6, 8), (8,)], "float64", backends=("cpu", "cuda")),
    "user_kernel": Program(_running_squares, [(20,)]),
    "add_layer_norm": Program(jaxmps.add_layer_norm, [(5, 24), (5, 24), (24,), (24,)]),
    "rms_norm": Program(jaxmps.rms_norm, [(3, 2, 40), (40,)], "bfloat16", any_batch=True),
    "tiled_rows": Program(jaxmps.layer_norm, [(1, 16400)]),
    "head": Program(_head, [(6, 4), (4, 300), (300,)]),
    "shifted": Program(_shifted, [(2, 80, 6), (6,)]),
    "tiles": Program(functools.partial(jaxmps.group_norm, num_groups=4), [(2, 256, 32)]),
}


def results(function, arguments, cotangent):
    """Every leaf of the value, and then the gradients."""

    def first_and_all(*arguments):
        leaves = jax.tree.leaves(function(*arguments))
        return leaves[0], leaves

    first, pullback, leaves = jax.vjp(first_and_all, *arguments, has_aux=True)
    return [*leaves, *pullback(jnp.asarray(cotangent, first.dtype))]


def draw(program, name):
    """The arguments and a cotangent, in float64 but exact in the program's type."""
    rng = np.random.default_rng(list(name.encode()))
    arguments = [rng.integers(16, 256, shape) / 128 for shape in program.shapes]
    value = jax.eval_shape(functools.partial(program.function, backend="reference"), *arguments)
    return arguments, rng.integers(-64, 128, jax.tree.leaves(value)[0].shape) / 64
