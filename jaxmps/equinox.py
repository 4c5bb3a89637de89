"""Drop-in replacements for equinox.nn's norms that run jaxmps's kernels.

Each layer is a subclass of equinox's, with the same arguments, leaves, state and result type. It
takes one example with channels first, or one token, and is mapped over a batch with `jax.vmap`. It
adds `activation` and `backend` to the constructor and, except in layer and RMS norm, `residual` to
the call, as in `jaxmps.batch_norm`.
"""

from collections.abc import Hashable, Sequence
from typing import ClassVar, Literal, TypeVar, cast, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from . import _layers
from ._checks import Checker
from ._ops.activation import Activation, plain_activation
from ._ops.norm.channel_api import batch_norm, batch_norm_inference, group_norm
from ._ops.norm.moments import Moments
from ._ops.norm.row_norms import layer_norm, rms_norm
from ._ops.norm.spec import NormKeywords
from ._policy import layer_backend

with _layers.requires("equinox", __name__):
    import equinox as eqx

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"]

_State = TypeVar("_State")

_NO_STATE = object()


class _FusedModule(eqx.Module):
    """Adds `activation` and `backend` to the fields of the equinox layer that follows it."""

    _check: ClassVar[Checker]
    activation: Activation = eqx.field(static=True)
    backend: str | None = eqx.field(static=True)


def _batch_of_one(
    check: Checker, x: ArrayLike, residual: ArrayLike | None, channels: int | None
) -> _layers.Elements:
    given = _layers.elements(check, x, residual, None)
    shape = given.x.shape
    if not shape or channels not in (None, shape[0]):
        raise check.value_error(
            f"x must be one example, of shape ({channels or 'channels'}, ...); got shape {shape}. "
            "Map the layer over a batch with jax.vmap."
        )
    return given.map(lambda array: array[None])


def _keywords(
    layer: "BatchNorm | GroupNorm", given: _layers.Elements, *promoted: jax.Array | None
) -> NormKeywords:
    dtype = _layers.result_type(given.x, given.residual, *promoted)
    backend = layer_backend(layer._check.backend_name(layer.backend), given.x.ndim - 1)
    return NormKeywords(layer.eps, 1, layer.activation, given.residual, None, dtype, backend)


class BatchNorm(_FusedModule, eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, computing `activation(norm(x) + residual)`.

    Prefer `mode="batch"`: the default, "ema", trains on the running statistics.
    """

    _check = Checker("equinox.BatchNorm")

    def __init__(
        self,
        input_size: int,
        axis_name: Hashable | Sequence[Hashable],
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: DTypeLike | None = None,
        mode: Literal["ema", "batch", "legacy"] = "legacy",
        *,
        activation: Activation = None,
        backend: str | None = None,
    ) -> None:
        eqx.nn.BatchNorm.__init__(
            self, input_size, axis_name, eps, channelwise_affine, momentum, inference, dtype, mode
        )
        self.activation, self.backend = plain_activation(self._check, activation), backend

    def __call__(
        self,
        x: ArrayLike,
        state: eqx.nn.State,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        residual: ArrayLike | None = None,
    ) -> tuple[jax.Array, eqx.nn.State]:
        """Returns the result and the state. Training updates the state's running statistics."""
        given = _batch_of_one(self._check, x, residual, self.input_size)
        affine = (self.weight, self.bias)
        if self.inference if inference is None else inference:
            statistics = self._running_statistics(state)
        else:
            advice = f"Call it under jax.vmap(..., axis_name={self.axis_name!r}), or in inference."
            self._check.named_axes(self.axis_name, advice)
            keywords = _keywords(self, given, *affine)._asdict()
            y, moments = batch_norm(given.x, *affine, axis_name=self.axis_name, **keywords)
            state = self._updated(state, moments)
            if self.mode == "batch":
                return y[0], state
            statistics = self._running_statistics(state)

        keywords = _keywords(self, given, *affine, *statistics)._asdict()
        return batch_norm_inference(given.x, *affine, *statistics, **keywords)[0], state

    def _indices(self) -> tuple[eqx.nn.StateIndex, eqx.nn.StateIndex]:
        """The state's keys for the running statistics, and for the first-step flag or counter."""
        ema = self.ema_state_index, self.ema_first_time_index
        indices = ema if self.mode == "ema" else (self.batch_state_index, self.batch_counter)
        return cast(tuple[eqx.nn.StateIndex, eqx.nn.StateIndex], indices)

    def _running_statistics(self, state: eqx.nn.State) -> tuple[jax.Array, jax.Array]:
        (mean, variance), steps = map(state.get, self._indices())
        if self.mode == "ema":
            return mean, variance
        weight = jnp.where(steps == 0, 1, 1 - self.momentum**steps)
        return mean / weight, variance / weight

    def _updated(self, state: eqx.nn.State, moments: Moments) -> eqx.nn.State:
        running_index, progress_index = self._indices()
        progress = state.get(progress_index)
        # Without a mask, all channels have the same count. An empty batch is not a training step.
        has_elements = (moments.count > 0).any()

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            blended = _layers.blended(self.momentum, old, new, moments.count)
            if self.mode == "ema":
                blended = jnp.where(progress & has_elements, new, blended)
            return blended.astype(old.dtype)

        state = state.set(running_index, tuple(map(blend, state.get(running_index), moments[:2])))
        after = jnp.array(False) if self.mode == "ema" else progress + 1
        return state.set(progress_index, jnp.where(has_elements, after, progress))


class GroupNorm(_FusedModule, eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, computing `activation(norm(x) + residual)`.

    `groups=channels` is instance norm.
    """

    _check = Checker("equinox.GroupNorm")

    def __init__(
        self,
        groups: int,
        channels: int | None = None,
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        dtype: DTypeLike | None = None,
        *,
        activation: Activation = None,
        backend: str | None = None,
    ) -> None:
        eqx.nn.GroupNorm.__init__(self, groups, channels, eps, channelwise_affine, dtype)
        self.activation, self.backend = plain_activation(self._check, activation), backend

    @overload
    def __call__(
        self, x: ArrayLike, *, key: jax.Array | None = None, residual: ArrayLike | None = None
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        x: ArrayLike,
        state: _State,
        *,
        key: jax.Array | None = None,
        residual: ArrayLike | None = None,
    ) -> tuple[jax.Array, _State]: ...

    def __call__(
        self,
        x: ArrayLike,
        state: object = _NO_STATE,
        *,
        key: jax.Array | None = None,
        residual: ArrayLike | None = None,
    ) -> jax.Array | tuple[jax.Array, object]:
        """Returns the result, or `(result, state)` if a state is passed."""
        channels = None if self.weight is None else self.channels
        given = _batch_of_one(self._check, x, residual, channels)
        keywords = _keywords(self, given)._asdict()
        y = group_norm(given.x, self.weight, self.bias, num_groups=self.groups, **keywords)[0]
        return y if state is _NO_STATE else (y, state)


class _TokenNorm(_FusedModule):
    """The call that layer norm and RMS norm share."""

    @overload
    def __call__(self, x: ArrayLike, *, key: jax.Array | None = None) -> jax.Array: ...

    @overload
    def __call__(
        self, x: ArrayLike, state: _State, *, key: jax.Array | None = None
    ) -> tuple[jax.Array, _State]: ...

    def __call__(
        self, x: ArrayLike, state: object = _NO_STATE, *, key: jax.Array | None = None
    ) -> jax.Array | tuple[jax.Array, object]:
        """Returns the result, or `(result, state)` if a state is passed."""
        assert isinstance(self, LayerNorm | RMSNorm)
        x = self._check.floating("x", x)
        if x.shape != self.shape:
            raise self._check.value_error(
                f"x must be one token, of shape {self.shape}; got shape {x.shape}. Map the layer "
                "over further axes with jax.vmap."
            )
        norm = layer_norm if isinstance(self, LayerNorm) else rms_norm
        row = jax.tree.map(jnp.ravel, (x, self.weight, self.bias))
        y = norm(*row, epsilon=self.eps, activation=self.activation, backend=self.backend)
        return y.reshape(x.shape) if state is _NO_STATE else (y.reshape(x.shape), state)


class LayerNorm(_TokenNorm, eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, computing `activation(norm(x))`."""

    _check = Checker("equinox.LayerNorm")

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        *,
        elementwise_affine: bool | None = None,
        activation: Activation = None,
        backend: str | None = None,
    ) -> None:
        eqx.nn.LayerNorm.__init__(
            self, shape, eps, use_weight, use_bias, dtype, elementwise_affine=elementwise_affine
        )
        self.activation, self.backend = plain_activation(self._check, activation), backend


class RMSNorm(_TokenNorm, eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, computing `activation(norm(x))`."""

    _check = Checker("equinox.RMSNorm")

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        *,
        activation: Activation = None,
        backend: str | None = None,
    ) -> None:
        eqx.nn.RMSNorm.__init__(self, shape, eps, use_weight, use_bias, dtype)
        self.activation, self.backend = plain_activation(self._check, activation), backend
