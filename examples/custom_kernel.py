"""Implements RMS norm with two custom kernels, one for each of the forward and backward passes.

The same source runs on an Apple GPU, an NVIDIA GPU or the CPU. Set JAXMPS_BACKEND=simulator to have
it checked for data races and out-of-bounds writes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import jaxmps

EPSILON = 1e-5
THREADS = 64  # for each row

HEADER = """
// Every thread in the threadgroup must call this. Each gets the sum of all their values.
inline float group_sum(float value, threadgroup float* partial, uint index, uint simd_groups) {
  value = simd_sum(value);
  if (index % 32 == 0) partial[index / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return simd_sum(index % 32 < simd_groups ? partial[index % 32] : 0.0f);
}
"""

ROW = """
threadgroup float partial[32];
const uint width = x_shape[1], row = threadgroup_position_in_grid.y;
const uint first = thread_index_in_threadgroup, step = threads_per_threadgroup.x;
const ulong start = ulong(row) * width;
"""

FORWARD = """
float squares = 0;
for (uint i = first; i < width; i += step) squares += x[start + i] * x[start + i];
squares = group_sum(squares, partial, first, simdgroups_per_threadgroup);
const float r = precise::rsqrt(squares / width + epsilon);
if (first == 0) scale[row] = r;
for (uint i = first; i < width; i += step) y[start + i] = x[start + i] * r * weight[i];
"""

# With n = x r and g = dy weight: dx = r (g - n mean(g n)), and dweight sums dy n over the rows.
BACKWARD = """
const float r = scale[row];
float mean_gn = 0;
for (uint i = first; i < width; i += step) mean_gn += dy[start + i] * weight[i] * x[start + i] * r;
mean_gn = group_sum(mean_gn, partial, first, simdgroups_per_threadgroup) / width;
for (uint i = first; i < width; i += step) {
  const float n = x[start + i] * r;
  dx[start + i] = r * (dy[start + i] * weight[i] - n * mean_gn);
  dweight_by_row[start + i] = dy[start + i] * n;
}
"""

forward_kernel = jaxmps.metal_kernel(
    "rms_norm", ["x", "weight", "epsilon"], ["y", "scale"], ROW + FORWARD, HEADER
)
backward_kernel = jaxmps.metal_kernel(
    "rms_norm_vjp", ["x", "weight", "scale", "dy"], ["dx", "dweight_by_row"], ROW + BACKWARD, HEADER
)


def launch_by_row(kernel, inputs: list, output_shapes: list) -> list[jax.Array]:
    return kernel(
        inputs=inputs,
        output_shapes=output_shapes,
        output_dtypes=[jnp.float32] * len(output_shapes),
        grid=(THREADS, len(inputs[0]), 1),
        threadgroup=(THREADS, 1, 1),
    )


def forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple]:
    y, scale = launch_by_row(forward_kernel, [x, weight, EPSILON], [x.shape, x.shape[:1]])
    return y, (x, weight, scale)


def backward(saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    dx, dweight_by_row = launch_by_row(backward_kernel, [*saved, dy], [dy.shape, dy.shape])
    return dx, dweight_by_row.sum(0)


@jax.custom_vjp
def rms_norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Normalises each row of a float32 matrix."""
    return forward(x, weight)[0]


rms_norm.defvjp(forward, backward)


def main() -> None:
    if jax.default_backend() == "mps":
        # Released versions of jax-mps cannot run custom kernels. On JAX's CPU arrays, the metal
        # backend can.
        jax.config.update("jax_default_device", jax.devices("cpu")[0])
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(12, 100)), rng.normal(size=100)
    expected = x / np.sqrt((x**2).mean(1, keepdims=True) + EPSILON) * weight
    arguments = jnp.asarray(x, jnp.float32), jnp.asarray(weight, jnp.float32)
    np.testing.assert_allclose(rms_norm(*arguments), expected, rtol=1e-5)
    print("values match NumPy")
    check_grads(jax.jit(rms_norm), arguments, order=1, modes=["rev"], eps=1e-2)
    print("gradients match finite differences")


if __name__ == "__main__":
    main()
