"""The base classes of the three norm kernels and of their states."""

from typing import ClassVar, Self

import jax
import numpy.typing as npt

from ._immutable import ImmutablePytree, checked_gradient, snapshot
from ._protocol import (
    GammaAndBetaState,
    MeanAndVarianceState,
    NormalizationDataSource,
    NormParameters,
    loaded,
    required_attribute,
)

_UpdateType = type[GammaAndBetaState | MeanAndVarianceState]


class NormKernel(NormParameters):
    """The base of the norm kernels, which hold a copy of a data source's arrays and settings."""

    _STATIC: ClassVar[tuple[str, ...]] = ("backend",)
    _SETTINGS: ClassVar[tuple[str, ...]] = ("number_of_feature_channels", "label")

    def __init__(self, data_source: NormalizationDataSource, *, backend: str | None = None) -> None:
        """Copies the source's values, and keeps no reference to the source."""
        self.backend = backend
        with loaded(self._check, data_source):
            for name in (*self._SETTINGS, *self._VECTORS):
                setattr(self, name, required_attribute(self._check, data_source, name))
            vars(self)["epsilon"] = getattr(data_source, "epsilon", None)
            # The source's purge() may free the arrays, so they must be copied before it runs.
            self._validate()

    def _reloaded(self, source: object, names: tuple[str, ...]) -> Self:
        changes = {}
        with loaded(self._check, source):
            for name in names:
                old, new = getattr(self, name), self._copied_vector(source, name)
                if new is not None:
                    # A new dtype would make a jitted step compile again.
                    changes[name] = new if old is None else new.astype(old.dtype)
        return self._with(**changes)

    def _reloaded_from_state(self, state: object, kind: _UpdateType) -> Self:
        if state is None:
            return self
        if not isinstance(state, kind):
            raise self._check.type_error(
                f"state must be a {kind.__name__} or None; got {type(state).__name__}. An update "
                "returns the pair (state, data source)."
            )
        return self._reloaded(state, kind._fields)

    def reload_gamma_and_beta(self, state: GammaAndBetaState[npt.ArrayLike] | None) -> Self:
        """Returns the kernel with the result of a device update. None changes nothing."""
        return self._reloaded_from_state(state, GammaAndBetaState)

    def reload_from_data_source(self, data_source: NormalizationDataSource) -> Self:
        """Returns the kernel with all of the source's arrays. Use it after a host update."""
        return self._reloaded(data_source, self._VECTORS)

    def _checked_source(self, source: object) -> jax.Array:
        x = self._check.floating("source", source)
        if x.ndim < 2 or x.shape[-1] != self.number_of_feature_channels:
            raise self._check.value_error(
                "source must have images on its first axis and the data source's "
                f"{self.number_of_feature_channels} feature channels on its last; got {x.shape}"
            )
        return x

    def _checked_gradient(self, gradient: object, source: jax.Array) -> jax.Array:
        return checked_gradient(self._check, gradient, source.shape, "source").astype(source.dtype)


class NormState(ImmutablePytree):
    """The base of the norms' states. A state holds the kernel that last wrote to it."""

    _kernel: NormKernel
    gradient_for_gamma: jax.Array | None
    gradient_for_beta: jax.Array | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise self._check.type_error(
            "only its kernel can make one: call a BatchNormalization's result_state(), or call an "
            "InstanceNormalization or a GroupNormalization"
        )

    def replace(self, **changes: object) -> Self:
        """Returns a copy with other statistics or gradients."""
        return super().replace(**{name: snapshot(value) for name, value in changes.items()})

    @property
    def gamma(self) -> jax.Array | None:
        """The kernel's gamma."""
        return self._kernel.gamma

    @property
    def beta(self) -> jax.Array | None:
        """The kernel's beta."""
        return self._kernel.beta
