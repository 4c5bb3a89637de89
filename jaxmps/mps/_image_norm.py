"""Instance and group normalisation, and their states."""

import operator
from collections.abc import Iterator
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._checks import Checker
from .._ops.norm.spec import NormInputs
from . import _norm_passes as passes
from ._immutable import checked_instance
from ._norm_kernel import NormKernel, NormState
from ._protocol import GroupNormParameters


class _ImageStates(NormState):
    _STATIC = ("_shape", "_has_gradients")

    _kernel: "InstanceNormalization | GroupNormalization"
    gradient_for_gamma: jax.Array
    gradient_for_beta: jax.Array
    _shape: tuple[int, ...]  # of one image
    _has_gradients: bool
    _saved: passes.ImagesSaved

    def __len__(self) -> int:
        if self.gradient_for_gamma.ndim != 2:
            raise self._check.type_error("one image's state has no length")
        return len(self.gradient_for_gamma)

    def __getitem__(self, index: int | slice) -> Self:
        """Returns one image's state, whose gradients have one axis, or a slice of the states."""
        if not isinstance(index, slice):
            index = range(len(self))[operator.index(index)]
        rows = jax.tree.map(lambda array: array[index], self._with(_kernel=None))
        return rows._with(_kernel=self._kernel)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def _gradient_for_update(self, check: Checker, name: str) -> jax.Array:
        if not self._has_gradients:
            raise check.value_error(
                "the states have no gradients yet: pass those that the kernel's gradient() returns"
            )
        return getattr(self, f"gradient_for_{name}")


class InstanceNormalizationGradientState(_ImageStates):
    """A batch of MPSCNNInstanceNormalizationGradientState. Index it for one image's.

    Attributes:
        gamma, beta: The kernel's.
        gradient_for_gamma, gradient_for_beta: One row per image. Zero until `gradient` has run.
    """

    _kernel: "InstanceNormalization"

    @property
    def instance_normalization(self) -> "InstanceNormalization":
        """The kernel that made these states."""
        return self._kernel


class GroupNormalizationGradientState(_ImageStates):
    """The same as `InstanceNormalizationGradientState`, for a `GroupNormalization`."""

    _kernel: "GroupNormalization"

    @property
    def group_normalization(self) -> "GroupNormalization":
        """The kernel that made these states."""
        return self._kernel


_States = TypeVar("_States", bound=_ImageStates)


class ImageNormKernel(NormKernel, Generic[_States]):
    """The base of instance and group norm, which normalise each image separately."""

    _STATES: type[_States]

    def _prepare(self, x: jax.Array) -> tuple[passes.Setup, NormInputs]:
        groups = getattr(self, "number_of_groups", self.number_of_feature_channels)
        return passes.prepare(self._check, self, x, groups)

    def __call__(self, source: ArrayLike) -> tuple[jax.Array, _States]:
        """Returns the normalised images, and the states that `gradient` needs."""
        x = self._checked_source(source)
        setup, inputs = self._prepare(x)
        y, saved = passes.normalize_images(setup, inputs)
        shape = (len(x), self.number_of_feature_channels)
        return y, self._STATES._make(
            _kernel=self,
            _saved=saved,
            _shape=x.shape[1:],
            _has_gradients=False,
            gradient_for_gamma=jnp.zeros(shape, setup.spec.real),
            gradient_for_beta=jnp.zeros(shape, setup.spec.real),
        )

    def gradient(
        self, gradient: ArrayLike, source: ArrayLike, states: _States
    ) -> tuple[jax.Array, _States]:
        """Returns the gradient of `source`, and states that hold those of gamma and beta.

        `source` and `states` come from the forward call, whose gamma and epsilon are used.
        """
        x = self._checked_source(source)
        rule = f"states must be the {self._STATES.__name__} that calling this kernel returns"
        checked_instance(self._check, states, self._STATES, rule)
        if (len(states), *states._shape) != x.shape:
            raise self._check.value_error(
                f"the states come from a source of shape {(len(states), *states._shape)}; got "
                f"shape {x.shape}"
            )
        dx, dgamma, dbeta = passes.image_gradients(
            *states._kernel._prepare(x), states._saved, self._checked_gradient(gradient, x)
        )
        return dx, states._with(
            gradient_for_gamma=dgamma, gradient_for_beta=dbeta, _has_gradients=True
        )


class InstanceNormalization(ImageNormKernel[InstanceNormalizationGradientState]):
    """MPSCNNInstanceNormalization and its gradient kernel. See `jaxmps.instance_norm`."""

    _STATES = InstanceNormalizationGradientState


class GroupNormalization(ImageNormKernel[GroupNormalizationGradientState], GroupNormParameters):
    """MPSCNNGroupNormalization and its gradient kernel. See `jaxmps.group_norm`."""

    _SETTINGS = (*NormKernel._SETTINGS, "number_of_groups")
    _STATES = GroupNormalizationGradientState
