"""Drop-in replacements for equinox.nn's norms that run jaxmps's kernels.

Each layer is a subclass of equinox's, with the same arguments, leaves, state and result type. It
takes one example with channels first, or one token, and is mapped over a batch with `jax.vmap`. It
adds `activation` and `backend` to the constructor and, except in layer and RMS norm, `residual` to
the call, as in `jaxmps.batch_norm`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, TypeVar, cast, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from . import _layers
from ._checks import Checker
from ._ops.activation import Activation
from ._ops.norm.channel_api import batch_norm, batch_norm_inference, group_norm
from ._ops.norm.channel_spec import NormKeywords
from ._ops.norm.moments import Moments
from ._ops.norm.row_api import layer_norm, rms_norm

with _layers.requires("equinox", __name__):
    import equinox as eqx

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"]

_State = TypeVar("_State")

_NO_STATE = object()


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
    check: Checker,
    layer: "BatchNorm | GroupNorm",
    given: _layers.Elements,
    *promoted: jax.Array | None,
) -> NormKeywords:
    dtype = _layers.result_type(given.x, given.residual, *promoted)
    backend = _layers.backend_for(check, layer.backend, given.x.ndim - 1)
    return NormKeywords(layer.eps, 1, layer.activation, given.residual, None, dtype, backend)


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, computing `activation(norm(x) + residual)`.

    Prefer `mode="batch"`: the default, "ema", trains on the running statistics.
    """

    activation: Activation = eqx.field(static=True)
    backend: str | None = eqx.field(static=True)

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
        super().__init__(
            input_size, axis_name, eps, channelwise_affine, momentum, inference, dtype, mode
        )
        self.activation = _layers.checked_activation("equinox.BatchNorm", activation)
        self.backend = backend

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
        check = Checker("equinox.BatchNorm")
        given = _batch_of_one(check, x, residual, self.input_size)
        affine = (self.weight, self.bias)
        if self.inference if inference is None else inference:
            statistics = self._running_statistics(state)
        else:
            advice = f"Call it under jax.vmap(..., axis_name={self.axis_name!r}), or in inference."
            check.named_axes(self.axis_name, advice)
            keywords = _keywords(check, self, given, *affine)._asdict()
            y, moments = batch_norm(given.x, *affine, axis_name=self.axis_name, **keywords)
            state = self._updated(state, moments)
            if self.mode == "batch":
                return y[0], state
            statistics = self._running_statistics(state)

        keywords = _keywords(check, self, given, *affine, *statistics)._asdict()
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


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, computing `activation(norm(x) + residual)`.

    `groups=channels` is instance norm.
    """

    activation: Activation = eqx.field(static=True)
    backend: str | None = eqx.field(static=True)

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
        super().__init__(groups, channels, eps, channelwise_affine, dtype)
        self.activation = _layers.checked_activation("equinox.GroupNorm", activation)
        self.backend = backend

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
        check = Checker("equinox.GroupNorm")
        given = _batch_of_one(check, x, residual, None if self.weight is None else self.channels)
        keywords = _keywords(check, self, given)._asdict()
        y = group_norm(given.x, self.weight, self.bias, num_groups=self.groups, **keywords)[0]
        return y if state is _NO_STATE else (y, state)


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, computing `activation(norm(x))`."""

    activation: Activation = eqx.field(static=True)
    backend: str | None = eqx.field(static=True)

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
        super().__init__(
            shape, eps, use_weight, use_bias, dtype, elementwise_affine=elementwise_affine
        )
        self.activation = _layers.checked_activation("equinox.LayerNorm", activation)
        self.backend = backend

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
        y = _normalize_token(Checker("equinox.LayerNorm"), layer_norm, self, x)
        return y if state is _NO_STATE else (y, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, computing `activation(norm(x))`."""

    activation: Activation = eqx.field(static=True)
    backend: str | None = eqx.field(static=True)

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
        super().__init__(shape, eps, use_weight, use_bias, dtype)
        self.activation = _layers.checked_activation("equinox.RMSNorm", activation)
        self.backend = backend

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
        y = _normalize_token(Checker("equinox.RMSNorm"), rms_norm, self, x)
        return y if state is _NO_STATE else (y, state)


def _normalize_token(
    check: Checker, norm: Callable[..., jax.Array], layer: LayerNorm | RMSNorm, x: ArrayLike
) -> jax.Array:
    x = check.floating("x", x)
    if x.shape != layer.shape:
        raise check.value_error(
            f"x must be one token, of shape {layer.shape}; got shape {x.shape}. Map the layer over "
            "further axes with jax.vmap."
        )
    row = jax.tree.map(jnp.ravel, (x, layer.weight, layer.bias))
    y = norm(*row, epsilon=layer.eps, activation=layer.activation, backend=layer.backend)
    return y.reshape(x.shape)
