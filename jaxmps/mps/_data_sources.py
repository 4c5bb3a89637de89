"""The built-in data sources, which hold parameters and train them with an optax optimiser."""

from collections.abc import Sequence
from typing import ClassVar, Generic, Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy.typing as npt
from jax.typing import ArrayLike

from ._batch_norm import BatchNormalizationState
from ._image_norm import GroupNormalizationGradientState, InstanceNormalizationGradientState
from ._immutable import (
    ArrayTree,
    ImmutablePytree,
    checked_instance,
    checked_label,
    is_traced,
    snapshot,
)
from ._optimizers import optimizer_step, takes_a_rate
from ._protocol import (
    GammaAndBetaState,
    GroupNormParameters,
    MeanAndVarianceState,
    NormParameters,
    Optimizer,
    Parameters,
    checked_parameters,
)

ImageStates = InstanceNormalizationGradientState | GroupNormalizationGradientState
NormStates = BatchNormalizationState | ImageStates | Sequence[ImageStates]


# Its uses are quoted, so that tests/released reads the defaults from NormDataSource.
class DataSourceOptions(TypedDict, total=False):
    """The keywords of every norm's data source. See `NormDataSource`."""

    epsilon: float | None
    label: str | None
    optimizer: Optimizer | None
    number_of_feature_channels: int | None


class TrainableDataSource(ImmutablePytree, Generic[Parameters]):
    """The base of the data sources that train their own parameters."""

    _STATIC: ClassVar[tuple[str, ...]] = ("label", "optimizer")

    label: str | None
    optimizer: Optimizer | None
    optimizer_state: ArrayTree
    # This is a leaf, so a new rate does not recompile the step. Only `with_learning_rate` adds it,
    # because other sources must keep the leaves that existing pickles and files have.
    _learning_rate: jax.Array | None = None

    def _trained(self) -> Parameters:
        """The parameters that the optimiser updates."""
        raise NotImplementedError

    def _validate(self) -> None:
        checked_label(self._check, self.label)
        if self.optimizer is None:
            self.optimizer_state = None
        elif not all(callable(getattr(self.optimizer, name, None)) for name in ("init", "update")):
            raise self._check.type_error(
                "optimizer must be an optax GradientTransformation, such as mps.adam(1e-3); got "
                f"{self.optimizer!r}"
            )
        elif vars(self).get("optimizer_state") is None:
            self.optimizer_state = self.optimizer.init(self._trained())

    def replace(self, **changes: object) -> Self:
        """Returns a copy with some attributes changed.

        A new optimiser uses its own learning rate, and starts from its initial state unless you
        also pass `optimizer_state`. To change only the rate, use `with_learning_rate`.
        """
        if "optimizer" in changes:
            changes.setdefault("optimizer_state", None)
        if "optimizer_state" in changes:
            changes["optimizer_state"] = jax.tree.map(snapshot, changes["optimizer_state"])
        new = super().replace(**changes)
        return new._at_rate(None) if "optimizer" in changes else new

    def with_learning_rate(self, learning_rate: ArrayLike) -> Self:
        """Returns the source with a new rate and the same optimiser state, like `setLearningRate:`.

        The rate overrides the number or schedule that `mps.sgd`, `mps.rmsprop` or `mps.adam` was
        given, and is saved with the source. It may be traced. The first call adds a pytree leaf,
        so call it once before a `scan` that sets the rate.
        """
        rate = self._checked_rate(learning_rate)
        if self.optimizer is None:
            return self
        if not takes_a_rate(self.optimizer):
            raise self._check.type_error(
                "a new learning rate needs the optimiser to be mps.sgd, mps.rmsprop or mps.adam. "
                "For another, use replace(optimizer=new, optimizer_state=source.optimizer_state). "
                "A loaded source has an optimiser only if load was given one."
            )
        return self._at_rate(rate)

    def _checked_rate(self, rate: object) -> jax.Array:
        if not isinstance(rate, jax.core.Tracer):
            return jnp.asarray(self._check.number("learning_rate", rate), float)
        if rate.shape:
            raise self._check.value_error(f"learning_rate must be a scalar; got shape {rate.shape}")
        return jnp.asarray(rate, float)

    def _at_rate(self, rate: jax.Array | None) -> Self:
        fields = {name: field for name, field in vars(self).items() if name != "_learning_rate"}
        return self._make(**fields) if rate is None else self._make(**fields, _learning_rate=rate)

    def copy(self, device: jax.Device | jax.sharding.Sharding | None = None) -> Self:
        """Returns a copy, with the optimiser's state, on `device` if one is given."""
        # may_alias=False does not stop JAX from sharing NumPy's memory.
        return jax.device_put(jax.tree.map(snapshot, self), device, may_alias=False)

    def _stepped(self, gradients: Parameters) -> tuple[Parameters, Self]:
        values, state = optimizer_step(
            self.optimizer, self._learning_rate, self.optimizer_state, self._trained(), gradients
        )
        old, new = ([x.shape for x in jax.tree.leaves(tree)] for tree in (self._trained(), values))
        if new != old:
            raise self._check.value_error(
                f"this update would change the parameters' shapes from {old} to {new}: the "
                "gradients or the optimiser's state belong to other parameters"
            )
        return values, self._with(optimizer_state=state)

    def _on_host(self, name: str, states: object) -> tuple[bool, Self]:
        if is_traced((self, states)):
            raise self._check.type_error(
                f"{name}_on_host needs concrete arrays, but they are traced. Call it after the "
                f"jitted step, or use {name} inside it."
            )
        new, source = getattr(self, name)(states)
        return new is not None, source


class NormDataSource(NormParameters, TrainableDataSource[dict[str, jax.Array]]):
    """The base of the three norms' data sources."""

    _STATES_ARE_PER_IMAGE: ClassVar[bool] = True

    def __init__(
        self,
        gamma: npt.ArrayLike | None,
        beta: npt.ArrayLike | None,
        *,
        epsilon: float | None = None,
        label: str | None = None,
        optimizer: Optimizer | None = None,
        number_of_feature_channels: int | None = None,
    ) -> None:
        """
        Args:
            gamma: One number per channel. None means 1, and is not trained.
            beta: One number per channel. None means 0, and is not trained.
            epsilon: Defaults to FLT_MIN, as in MPS, which scales the gradient of a constant
                channel by 9e18. For training, pass a value such as 1e-5.
            label: The kernel's name, unless its node has a label.
            optimizer: Any optax transformation. Without one, gamma and beta never change.
            number_of_feature_channels: Defaults to the length of the arrays.
        """
        vars(self).update(gamma=gamma, beta=beta, epsilon=epsilon, label=label, optimizer=optimizer)
        vars(self).update(number_of_feature_channels=number_of_feature_channels)

    def _validate(self) -> None:
        if self.number_of_feature_channels is None:
            name = next((name for name in self._VECTORS if getattr(self, name) is not None), None)
            if name is None:
                raise self._check.value_error("give an array, or number_of_feature_channels")
            self.number_of_feature_channels = self._check.floating(name, getattr(self, name)).size
        super()._validate()

    def _trained(self) -> dict[str, jax.Array]:
        values = {"gamma": self.gamma, "beta": self.beta}
        return {name: value for name, value in values.items() if value is not None}

    def _require_channels(self, shape: tuple[int, ...]) -> None:
        if shape != (self.number_of_feature_channels,):
            raise self._check.value_error(
                f"the state must have this data source's {self.number_of_feature_channels} feature "
                f"channels; got shape {shape}"
            )

    def _summed(self, name: str, states: NormStates) -> jax.Array:
        """Sums the gradient of gamma or beta over all images."""
        given = states if isinstance(states, Sequence) and self._STATES_ARE_PER_IMAGE else [states]
        parts = [part for part in given if isinstance(part, BatchNormalizationState | ImageStates)]
        if not parts or len(parts) != len(given):
            raise self._check.type_error(
                "an update takes what the norm's gradient step returned, which for batch norm is "
                f"one state; got {type(states).__name__}"
            )
        rows = [jnp.atleast_2d(part._gradient_for_update(self._check, name)) for part in parts]
        for row in rows:
            self._require_channels(row.shape[-1:])
        return jnp.concatenate(rows).sum(0)

    def update_gamma_and_beta(
        self, states: NormStates
    ) -> tuple[GammaAndBetaState[jax.Array] | None, Self]:
        """Takes one optimiser step with the gradients summed over `states`. Works under `jit`.

        Returns the new values for the kernel's `reload_gamma_and_beta` (None if there is no
        optimiser), and the updated source.
        """
        if self.optimizer is None:
            return None, self
        values, source = self._stepped(
            {name: self._summed(name, states) for name in self._trained()}
        )
        return GammaAndBetaState(values.get("gamma"), values.get("beta")), source._with(**values)

    def update_gamma_and_beta_on_host(self, states: NormStates) -> tuple[bool, Self]:
        """The same update outside `jit`. Returns whether to reload, and the new source."""
        return self._on_host("update_gamma_and_beta", states)


class InstanceNormalizationDataSource(NormDataSource):
    """An instance norm's parameters and their optimiser: MPSCNNInstanceNormalizationDataSource."""


class GroupNormalizationDataSource(NormDataSource, GroupNormParameters):
    """The same as `InstanceNormalizationDataSource`, for groups of adjacent channels."""

    def __init__(
        self,
        gamma: npt.ArrayLike | None,
        beta: npt.ArrayLike | None,
        number_of_groups: int,
        **options: "Unpack[DataSourceOptions]",
    ) -> None:
        super().__init__(gamma, beta, **options)
        self.number_of_groups = number_of_groups


class BatchNormalizationDataSource(NormDataSource):
    """A batch norm's parameters, running statistics and optimiser.

    Args:
        mean: The running mean, for inference. With None, no statistics are kept.
        variance: The running variance.
        momentum: The old value's weight: `mean = momentum * mean + (1 - momentum) * batch's`, and
            likewise for the biased variance.
        options: Those of `InstanceNormalizationDataSource`.
    """

    _STATIC = ("momentum",)
    _VECTORS = ("gamma", "beta", "mean", "variance")
    _STATES_ARE_PER_IMAGE = False

    mean: jax.Array | None
    variance: jax.Array | None

    def __init__(
        self,
        gamma: npt.ArrayLike | None,
        beta: npt.ArrayLike | None,
        mean: npt.ArrayLike | None = None,
        variance: npt.ArrayLike | None = None,
        *,
        momentum: float = 0.9,
        **options: "Unpack[DataSourceOptions]",
    ) -> None:
        super().__init__(gamma, beta, **options)
        vars(self).update(mean=mean, variance=variance)
        self.momentum = momentum

    def _validate(self) -> None:
        super()._validate()
        self.momentum = self._check.number("momentum", self.momentum, 0, 1)
        if (self.mean is None) != (self.variance is None):
            raise self._check.value_error("mean and variance must both be given, or both be None")

    def update_mean_and_variance(
        self, state: BatchNormalizationState
    ) -> tuple[MeanAndVarianceState[jax.Array] | None, Self]:
        """Updates the running statistics, unless the batch was empty. Works under `jit`.

        Returns the new values for the kernel's `reload_mean_and_variance` (None if the source
        keeps no statistics), and the updated source.
        """
        rule = "state must be a BatchNormalizationState"
        checked_instance(self._check, state, BatchNormalizationState, rule)
        if self.mean is None or self.variance is None or self.momentum == 1:
            return None, self
        batch = state._statistics(self._check, "update_mean_and_variance")
        for statistic in batch:
            self._require_channels(jnp.shape(statistic))
        # A state that skipped `statistics` does not count as empty, so that its NaN shows.
        is_empty = (state._count == 0) & (state._images != 0)

        def averaged(old: jax.Array, new: jax.Array) -> jax.Array:
            average = (self.momentum * old + (1 - self.momentum) * new).astype(old.dtype)
            return jnp.where(is_empty, old, average)

        mean, variance = map(averaged, (self.mean, self.variance), batch)
        return MeanAndVarianceState(mean, variance), self._with(mean=mean, variance=variance)

    def update_mean_and_variance_on_host(self, state: BatchNormalizationState) -> tuple[bool, Self]:
        """The same update outside `jit`. Returns whether to reload, and the new source."""
        return self._on_host("update_mean_and_variance", state)


class FunctionState(ImmutablePytree, Generic[Parameters]):
    """A `FunctionNode`'s parameters, and their gradient over the batch once it is computed."""

    def __init__(
        self, parameters: Parameters, gradient_for_parameters: Parameters | None = None
    ) -> None:
        self.parameters = parameters
        self.gradient_for_parameters = gradient_for_parameters


class FunctionDataSource(TrainableDataSource[Parameters]):
    """The parameters of a `FunctionNode`, as any pytree of float arrays, and their optimiser."""

    def __init__(
        self,
        parameters: Parameters,
        *,
        label: str | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.parameters = parameters
        self.label = label
        self.optimizer = optimizer

    def _validate(self) -> None:
        self.parameters = checked_parameters(self._check, self.parameters)
        super()._validate()

    def _trained(self) -> Parameters:
        return self.parameters

    def update_parameters(self, state: FunctionState[Parameters]) -> tuple[Parameters | None, Self]:
        """Takes one optimiser step. Returns the new parameters or None, and the updated source."""
        if self.optimizer is None:
            return None, self
        if (gradient := getattr(state, "gradient_for_parameters", None)) is None:
            raise self._check.value_error(
                "the state has no gradients: pass a FunctionState whose gradient node has run"
            )
        parameters, source = self._stepped(gradient)
        return parameters, source._with(parameters=parameters)

    def update_parameters_on_host(self, state: FunctionState[Parameters]) -> tuple[bool, Self]:
        """The same update outside `jit`. Returns whether to reload, and the new source."""
        return self._on_host("update_parameters", state)
