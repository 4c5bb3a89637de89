"""Drop-in replacements for flax.linen's norms that run jaxmps's kernels.

Each layer is a subclass of flax's, with the same name, arguments, variables and result type. It
adds `activation` and `backend` to the constructor and, except in layer and RMS norm, `residual` to
the call, as in `jaxmps.batch_norm`. Statistics are always computed stably and in at least float32,
whatever `use_fast_variance` and `force_float32_reductions` say.
"""

from collections.abc import Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _layers
from ._checks import Checker
from ._ops.activation import Activation
from ._ops.axes import sorted_axes
from ._ops.norm.spec import channel_divisor

with _layers.requires("flax", __name__):
    from flax import linen as nn

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]

_Layer: TypeAlias = "BatchNorm | InstanceNorm | GroupNorm | LayerNorm | RMSNorm"


class _AddedFields(nn.Module):
    activation: Activation = None
    backend: str | None = None


def _call(
    check: Checker,
    layer: _Layer,
    given: _layers.Elements,
    sizes: tuple[int, ...],
    axis_name: Hashable | None,
) -> _layers.LayerCall:
    """Declares the parameters in flax's order, so that each gets the same random key."""
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, sizes, layer.param_dtype)
    if not isinstance(layer, RMSNorm) and layer.use_bias:
        bias = layer.param("bias", layer.bias_init, sizes, layer.param_dtype)
    dtype = layer.dtype
    if dtype is None:
        dtype = _layers.result_type(given.x, given.residual, scale, bias)
    return _layers.LayerCall(check, layer, given, scale, bias, dtype, axis_name)


class BatchNorm(_AddedFields, nn.BatchNorm):
    """`flax.linen.BatchNorm`, computing `activation(norm(x) + residual)`."""

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalises x, and updates the running statistics unless it uses them."""
        check = Checker("linen.BatchNorm")
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        given = _layers.elements(check, x, residual, mask)
        features = _layers.batch_features(check, self.axis, given.x)
        stored_dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, features.sizes, stored_dtype)
        var = self.variable("batch_stats", "var", jnp.ones, features.sizes, stored_dtype)

        # `init` runs outside the vmap or shard_map that binds the axis.
        axis_name = None if self.is_initializing() else self.axis_name
        norm = _call(check, self, given, features.sizes, axis_name)
        if frozen:
            return norm.frozen_norm(features, mean.value, var.value)

        y, moments = norm.batch_norm(features)
        if not self.is_initializing():
            measured_dtype = _layers.result_type(given.x) if self.dtype is None else self.dtype
            for running, new in zip((mean, var), moments[:2], strict=True):
                updated = _layers.blended(self.momentum, running.value, new, moments.count)
                running.value = updated.astype(
                    jnp.result_type(running.value, measured_dtype, stored_dtype)
                )
        return y


class InstanceNorm(_AddedFields, nn.InstanceNorm):
    """`flax.linen.InstanceNorm`, computing `activation(norm(x) + residual)`."""

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        """Normalises each feature of each example by its own statistics."""
        check = Checker("linen.InstanceNorm")
        given = _layers.elements(check, x, residual, mask)
        features = _layers.instance_features(check, self.feature_axes, given.x)
        return _call(check, self, given, features.sizes, self.axis_name).instance_norm(features)


class GroupNorm(_AddedFields, nn.GroupNorm):
    """`flax.linen.GroupNorm`, computing `activation(norm(x) + residual)`."""

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        """Normalises each group of features of each example by its own statistics."""
        check = Checker("linen.GroupNorm")
        given = _layers.elements(check, x, residual, mask)
        channels = given.x.shape[check.axis("the feature axis", -1, given.x.shape)]
        num_groups = _count_groups(check, self.num_groups, self.group_size, channels)
        norm = _call(check, self, given, (channels,), self.axis_name)
        return norm.group_norm(num_groups, self.reduction_axes)


def _count_groups(
    check: Checker, num_groups: int | None, group_size: int | None, channels: int
) -> int:
    if (num_groups is None) == (group_size is None):
        raise check.value_error(
            f"exactly one of num_groups and group_size must be set; got {num_groups} and "
            f"{group_size}. With group_size, pass num_groups=None, since its default is 32."
        )
    name, value = ("num_groups", num_groups) if group_size is None else ("group_size", group_size)
    divisor = channel_divisor(check, name, value, channels)
    return divisor if group_size is None else channels // divisor


class LayerNorm(_AddedFields, nn.LayerNorm):
    """`flax.linen.LayerNorm`, computing `activation(norm(x))`."""

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Normalises x by its mean and variance over the reduction axes."""
        return _normalize_rows(Checker("linen.LayerNorm"), self, x, mask)


class RMSNorm(_AddedFields, nn.RMSNorm):
    """`flax.linen.RMSNorm`, computing `activation(norm(x))`."""

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Divides x by its root mean square over the reduction axes."""
        return _normalize_rows(Checker("linen.RMSNorm"), self, x, mask)


def _normalize_rows(
    check: Checker, layer: LayerNorm | RMSNorm, x: ArrayLike, mask: ArrayLike | None
) -> jax.Array:
    given = _layers.elements(check, x, None, mask)
    shape = given.x.shape
    sizes = tuple(shape[i] for i in sorted_axes(check, "feature_axes", layer.feature_axes, shape))
    norm = _call(check, layer, given, sizes, layer.axis_name)
    centred = isinstance(layer, LayerNorm)
    return norm.row_norm(layer.reduction_axes, layer.feature_axes, centred=centred)
