"""Group norm of x + shift, where the shift is a bias, or an embedding for each image and channel.

The sum is never stored, and the shift's gradient needs no pass over x's. Only `accelerate` asks.
"""

import dataclasses
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import required
from ..._jax.operation import Gradients, Target, require_static
from ..._jax.partition import Split
from . import channel_reference as reference
from .channel_launches import NormCall
from .channel_operations import Norm, NormalizeImage
from .channel_spec import NormInputs, NormSpec, ReluMask
from .moments import Moments, pooled, standard_deviation

# Each channel's mean is its group's less its shift. The last array is the gap to its own mean.
_Saved = tuple[Moments, ReluMask, jax.Array]


class NormalizeShiftedImage(Norm[jax.Array, _Saved]):
    """`NormalizeImage` with a shift and no mask. See native/kernels/norm/shift.h."""

    name = NormalizeImage.name

    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        return elements, (channels, elements, channels)

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _Saved]:
        spec, x, shift = self.spec, inputs.x, required(inputs.shift)
        total = x.astype(spec.real) + reference.along_channels(spec, shift, x)
        y, (moments, relu_mask) = NormalizeImage(spec).reference(
            inputs._replace(x=total, shift=None)
        )
        own = reference.measure(dataclasses.replace(spec, group_size=1), inputs)
        mean = moments.mean - lax.stop_gradient(shift)
        return y, (moments._replace(mean=mean), relu_mask, own.mean - mean)

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[jax.Array, _Saved]:
        require_static(inputs)
        call = NormCall(target, self.spec, inputs)
        call.add_result(save)
        call.measure_and_apply(per_image=True)
        moments = Moments._make(map(call.result, Moments._fields))
        return call.run(
            (call.result("y"), (moments, call.result("relu_mask"), call.result("mean_differences")))
        )

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _Saved,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        spec, (moments, relu_mask, mean_differences) = self.spec, saved
        found = NormalizeImage(spec).backward(
            target, inputs._replace(shift=None), (moments, relu_mask), cotangents, wanted
        )
        # The sum of x's gradient over a channel, by the formula in propagate.h.
        rstd = 1 / standard_deviation(moments.variance, spec.variance_options)
        plain, standard = (found[n] * required(inputs.gamma) * rstd for n in ("beta", "gamma"))
        fed = pooled(plain, spec.group_size) + pooled(standard, spec.group_size) * (
            mean_differences * rstd
        )
        return {**found, "shift": plain - fed / spec.group_size}


def added(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """The same for a norm that takes no shift. It is (C,) or (N, C), and x has the batch."""
    x, shift = inputs.x, jnp.atleast_2d(required(inputs.shift))
    shift = jnp.expand_dims(shift, [i for i in range(1, x.ndim) if i != spec.channel_axis])
    return inputs._replace(x=(x + shift).astype(x.dtype), shift=None)
