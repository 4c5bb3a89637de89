"""The interface between kernels and data sources, and the checks that both sides share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from .._checks import Checker
from ._immutable import ArrayTree, ImmutablePytree, checked_label, copied

FLT_MIN = float(np.finfo(np.float32).tiny)

Parameters = TypeVar("Parameters")  # a pytree of float arrays
_Updates = TypeVar("_Updates", covariant=True)
_State = TypeVar("_State", covariant=True)
_Vector = TypeVar("_Vector", bound=npt.ArrayLike, covariant=True)


class GammaAndBetaState(NamedTuple, Generic[_Vector]):
    """New parameters for a norm kernel. A field that is None leaves the kernel's unchanged."""

    gamma: _Vector | None
    beta: _Vector | None = None


class MeanAndVarianceState(NamedTuple, Generic[_Vector]):
    """New running statistics for a batch norm. A field that is None changes nothing."""

    mean: _Vector | None
    variance: _Vector | None


@runtime_checkable
class NormalizationDataSource(Protocol):
    """The attributes that a norm kernel reads. Any object that has them is a data source.

    Group norm also needs `number_of_groups`, and batch norm `mean` and `variance`. These members
    are optional:

    - `epsilon`: defaults to FLT_MIN.
    - `load() -> bool` and `purge()`: called before and after the arrays are read.
    - `update_gamma_and_beta(states) -> (GammaAndBetaState | None, source)`: traced into the step,
      so the source must be a pytree.
    - `update_gamma_and_beta_on_host(states) -> (bool, source)`: runs after the step, outside
      `jit`. True means that the kernel should reload from the returned source.
    - For batch norm, `update_mean_and_variance` and `update_mean_and_variance_on_host` likewise.
    - `with_learning_rate(rate) -> source`: called by the graph's method of that name.
    """

    @property
    def gamma(self) -> npt.ArrayLike | None:
        """One number per channel, or None for 1."""

    @property
    def beta(self) -> npt.ArrayLike | None:
        """One number per channel, or None for 0."""

    @property
    def number_of_feature_channels(self) -> int:
        """The length of each array."""

    @property
    def label(self) -> str | None:
        """The kernel's name, unless its node has a label."""


class HasParameters(Protocol):
    """The data source of a `FunctionNode`."""

    @property
    def parameters(self) -> ArrayTree: ...


DataSource = NormalizationDataSource | HasParameters


class Optimizer(Protocol[_Updates, _State]):
    """An optax `GradientTransformation`, or any object with its two functions of pytrees."""

    @property
    def init(self) -> Callable[..., _State]:
        """`init(parameters) -> state`."""

    @property
    def update(self) -> Callable[..., tuple[_Updates, _State]]:
        """`update(gradients, state, parameters) -> (updates, state)`."""


@contextlib.contextmanager
def loaded(check: Checker, source: object) -> Iterator[None]:
    """Calls the source's `load` before the block and its `purge` after, if it has them."""
    try:
        result = source.load() if hasattr(source, "load") else None
        if result is not None and not result:
            raise check.value_error(f"{type(source).__name__}.load() returned {result}")
        yield
    finally:
        if hasattr(source, "purge"):
            source.purge()


def required_attribute(check: Checker, source: object, name: str) -> object:
    try:
        return getattr(source, name)
    except AttributeError as error:
        raise check.type_error(
            f"the data source must have the attribute {name!r}; got {type(source).__name__}"
        ) from error


class NormParameters(ImmutablePytree):
    """The attributes that a norm kernel shares with its data source."""

    _STATIC: ClassVar[tuple[str, ...]] = ("number_of_feature_channels", "epsilon", "label")
    _VECTORS: ClassVar[tuple[str, ...]] = ("gamma", "beta")

    gamma: jax.Array | None
    beta: jax.Array | None
    number_of_feature_channels: int
    epsilon: float
    label: str | None

    def _validate(self) -> None:
        check = self._check
        checked_label(check, self.label)
        channels = check.integer("number_of_feature_channels", self.number_of_feature_channels)
        check.number("number_of_feature_channels", channels, low=1)
        self.number_of_feature_channels = channels
        vars(self).update({name: self._copied_vector(self, name) for name in self._VECTORS})
        self.epsilon = check.number("epsilon", FLT_MIN if self.epsilon is None else self.epsilon, 0)
        super()._validate()

    def _copied_vector(self, holder: object, name: str) -> jax.Array | None:
        """Copies an attribute that has one number per channel, in at least float32."""
        if (value := required_attribute(self._check, holder, name)) is None:
            return None
        vector, channels = copied(self._check, name, value), self.number_of_feature_channels
        if vector.shape != (channels,):
            raise self._check.value_error(
                f"{name} must have one number for each of the {channels} feature channels; got "
                f"shape {vector.shape}"
            )
        return vector.astype(jnp.promote_types(vector.dtype, jnp.float32))


class GroupNormParameters(NormParameters):
    _STATIC: ClassVar[tuple[str, ...]] = ("number_of_groups",)

    number_of_groups: int

    def _validate(self) -> None:
        super()._validate()
        self.number_of_groups = self._check.integer("number_of_groups", self.number_of_groups)
        if self.number_of_groups < 1 or self.number_of_feature_channels % self.number_of_groups:
            raise self._check.value_error(
                "number_of_groups must be a positive divisor of the "
                f"{self.number_of_feature_channels} feature channels; got {self.number_of_groups}"
            )


def checked_parameters(check: Checker, parameters: Parameters) -> Parameters:
    """Copies the parameters of a `FunctionNode`."""

    def checked(path: jax.tree_util.KeyPath, leaf: object) -> jax.Array:
        name = f"parameters{jax.tree_util.keystr(path)}"
        dtype = check.array(name, leaf).dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            raise check.type_error(
                f"{name} must hold floats; got {dtype}. Let the function close over constants."
            )
        return copied(check, name, leaf).astype(dtype)

    return jax.tree.map_with_path(checked, parameters)
