"""Drop-in replacements for flax.nnx's norms that run jaxmps's kernels.

Each layer is a subclass of flax's, with the same name, arguments, state and result type, so
`train()`, `eval()` and `nnx.view` work. It adds `activation` and `backend` to the constructor
and, except in layer and RMS norm, `residual` to the call, as in `jaxmps.batch_norm`. `dtype` is the
type of the result: unlike flax, the layers do not first round x, the parameters and the running
statistics to it.
"""

from typing import ClassVar, TypeAlias, cast

import jax
from jax import lax
from jax.typing import ArrayLike

from . import _layers
from ._checks import Checker
from ._ops.activation import Activation, plain_activation

with _layers.requires("flax", __name__):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype as _default_promotion

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]

_Layer: TypeAlias = "BatchNorm | InstanceNorm | GroupNorm | LayerNorm | RMSNorm"


class _FusedNorm(nnx.Module):
    """Adds `activation` and `backend` to the constructor of the flax layer that follows it."""

    _check: ClassVar[Checker]

    def __init__(
        self,
        num_features: int,
        *,
        activation: Activation = None,
        backend: str | None = None,
        **flax_arguments: object,
    ) -> None:
        super().__init__(num_features, **flax_arguments)  # type: ignore[call-arg]
        self.activation = plain_activation(self._check, activation)
        self.backend = backend


def _call(
    layer: _Layer, given: _layers.Elements, *statistics: nnx.Variable[jax.Array]
) -> tuple[_layers.LayerCall, list[jax.Array]]:
    """Reads the layer's variables. Returns the call, and the values of the statistics."""
    parameters = (layer.scale,) if isinstance(layer, RMSNorm) else (layer.scale, layer.bias)
    arrays = (given.x, *(None if v is None else v[...] for v in (*statistics, *parameters)))
    is_custom = layer.promote_dtype is not _default_promotion
    if is_custom:
        arrays = layer.promote_dtype(arrays, dtype=layer.dtype)
    if isinstance(layer, RMSNorm):
        arrays = (*arrays, None)  # it has no bias
    x, *values, scale, bias = cast(tuple[jax.Array, ...], arrays)
    dtype = layer.dtype
    if dtype is None:
        dtype = _layers.result_type(x, given.residual, scale, bias, *(() if is_custom else values))
    given, check = given._replace(x=x), layer._check
    return _layers.LayerCall(check, layer, given, scale, bias, dtype, layer.axis_name), values


class BatchNorm(_FusedNorm, nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, computing `activation(norm(x) + residual)`."""

    _check = Checker("nnx.BatchNorm")

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalises x, and updates the running statistics unless it uses them."""
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:
            raise self._check.value_error(
                "use_running_average is None. Pass it to the constructor or the call, or set it "
                "with train(), eval() or nnx.view."
            )
        given = _layers.elements(self._check, x, residual, mask)
        features = _layers.batch_features(self._check, self.axis, given.x)
        if features.sizes != (self.num_features,):
            raise self._check.value_error(
                f"x must have num_features={self.num_features} along axis={self.axis}; got shape "
                f"{given.x.shape}"
            )
        norm, statistics = _call(self, given, self.mean, self.var)
        if frozen:
            return norm.frozen_norm(features, *statistics)

        y, moments = norm.batch_norm(features)
        for running, new in zip((self.mean, self.var), moments[:2], strict=True):
            updated = _layers.blended(self.momentum, running[...], new, moments.count)
            running[...] = lax.stop_gradient(updated)
        return y


class InstanceNorm(_FusedNorm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, computing `activation(norm(x) + residual)`."""

    _check = Checker("nnx.InstanceNorm")

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        """Normalises each feature of each example by its own statistics."""
        given = _layers.elements(self._check, x, residual, mask)
        features = _layers.instance_features(self._check, self.feature_axes, given.x)
        return _call(self, given)[0].instance_norm(features)


class GroupNorm(_FusedNorm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, computing `activation(norm(x) + residual)`."""

    _check = Checker("nnx.GroupNorm")

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        activation: Activation = None,
        backend: str | None = None,
        **flax_arguments: object,
    ) -> None:
        flax_arguments.update(num_groups=num_groups, group_size=group_size)
        super().__init__(num_features, activation=activation, backend=backend, **flax_arguments)

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        """Normalises each group of features of each example by its own statistics."""
        given = _layers.elements(self._check, x, residual, mask)
        channels = self.num_groups * self.group_size
        if given.x.shape[-1:] != (channels,):
            raise self._check.value_error(
                f"x must have num_features={channels} along its last axis; got shape "
                f"{given.x.shape}"
            )
        return _call(self, given)[0].group_norm(self.num_groups, self.reduction_axes)


class LayerNorm(_FusedNorm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, computing `activation(norm(x))`."""

    _check = Checker("nnx.LayerNorm")

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Normalises x by its mean and variance over the reduction axes."""
        norm, _ = _call(self, _layers.elements(self._check, x, None, mask))
        return norm.row_norm(self.reduction_axes, self.feature_axes, centred=True)


class RMSNorm(_FusedNorm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, computing `activation(norm(x))`."""

    _check = Checker("nnx.RMSNorm")

    def __call__(self, x: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """Divides x by its root mean square over the reduction axes."""
        norm, _ = _call(self, _layers.elements(self._check, x, None, mask))
        return norm.row_norm(self.reduction_axes, self.feature_axes, centred=False)
