"""Group norm of x + shift, where the shift is a bias, or an embedding for each image and channel.

The sum is never stored, and the shift's gradient is found without reading x's gradient again.
Only `accelerate` uses this.
"""

import dataclasses
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import required
from ..._jax.operation import Gradients, Target, require_static
from . import channel_reference as reference
from .channel_launches import NormCall
from .channel_operations import Norm, NormalizeImage
from .moments import Moments, pooled, standard_deviation
from .spec import NormInputs, NormSpec, ReluMask

# A channel's saved mean is its group's mean minus its shift. The last array, `mean_differences`,
# is the channel's own mean minus that.
_Saved = tuple[Moments, ReluMask, jax.Array]


class NormalizeShiftedImage(Norm[jax.Array, _Saved]):
    """`NormalizeImage` with a shift and no mask. See native/kernels/norm/shift.h."""

    name = NormalizeImage.name
    LAYOUT = "x", ("channels", "x", "channels")

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _Saved]:
        spec, x, shift = self.spec, inputs.x, required(inputs.shift)
        total = x.astype(spec.real) + reference.along_channels(spec, shift, x)
        summed = inputs._replace(x=total, shift=None)
        y, (moments, relu_mask) = NormalizeImage(spec).reference(summed)
        own = reference.measure(dataclasses.replace(spec, group_size=1), inputs)
        mean = moments.mean - lax.stop_gradient(shift)
        return y, (moments._replace(mean=mean), relu_mask, own.mean - mean)

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[jax.Array, _Saved]:
        require_static(inputs)
        call = NormCall(target, self.spec, inputs)
        y, moments, relu_mask, differences = call.measure_and_normalize(save, per_image=True)
        return y, (moments, relu_mask, required(differences))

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
        # The shift's gradient is the sum of dx over a channel. See propagate.h for dx.
        rstd = 1 / standard_deviation(moments.variance, spec.variance_options)
        dbeta, dgamma = (found[n] * required(inputs.gamma) * rstd for n in ("beta", "gamma"))
        size, mean_x_hat = spec.group_size, mean_differences * rstd
        through_statistics = pooled(dbeta, size) + pooled(dgamma, size) * mean_x_hat
        return {**found, "shift": dbeta - through_statistics / size}


def added(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """Adds the shift, of shape (C,) or (N, C), to a batch x, for a norm that cannot fuse it."""
    x, shift = inputs.x, jnp.atleast_2d(required(inputs.shift))
    shift = jnp.expand_dims(shift, [i for i in range(1, x.ndim) if i != spec.channel_axis])
    return inputs._replace(x=(x + shift).astype(x.dtype), shift=None)
