"""Instance and group norm of small or unaligned images, as the layer norm that they are.

The image kernels keep several numbers for each channel of each image, which is much to keep for
small ones. They also load each plane by itself, which is slow if it is unaligned.
"""

import math

import jax
import jax.numpy as jnp

from ... import _policy
from ..._backends.choice import Request
from ..._jax.arrays import is_static, required
from ..._jax.derivatives import apply
from ..._jax.sharding import spec_of
from .channel_spec import NormInputs, NormSpec
from .row_operation import RowNorm
from .row_spec import RowInputs, RowNormSpec


def applies(spec: NormSpec, backend: Request, inputs: NormInputs) -> bool:
    shape, axis = inputs.x.shape, spec.channel_axis
    if inputs.mask is not None or inputs.residual is not None or inputs.per_example:
        return False
    if not is_static(shape) or any(spec_of(inputs.x)[1:]):
        return False
    before, after = math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])
    is_contiguous = before == 1 or spec.group_size == shape[axis]
    has_rows = before * after * spec.group_size > 1 and inputs.x.size > 0
    return has_rows and _policy.runs_as_rows(backend, shape[0], before * after, is_contiguous)


def normalize(spec: NormSpec, backend: Request, inputs: NormInputs) -> jax.Array:
    x, axis = inputs.x, spec.channel_axis
    before, groups = math.prod(x.shape[1:axis]), x.shape[axis] // spec.group_size

    def by_group(images: jax.Array) -> jax.Array:
        parts = images.reshape(len(images), before, groups, -1)
        return parts.swapaxes(1, 2).reshape(len(images), groups, -1)

    def per_element(parameter: jax.Array | None) -> jax.Array:
        along = jnp.expand_dims(required(parameter), [i for i in range(x.ndim) if i != axis])
        return by_group(jnp.broadcast_to(along, (1, *x.shape[1:])))

    rows = RowInputs(by_group(x), gamma=per_element(inputs.gamma), beta=per_element(inputs.beta))
    of_rows = RowNormSpec(
        True, spec.real, spec.dtype, spec.epsilon, spec.activation, spec.negative_slope, False
    )
    y = apply(RowNorm(of_rows), rows, backend).y
    return y.reshape(len(x), groups, before, -1).swapaxes(1, 2).reshape(x.shape)
