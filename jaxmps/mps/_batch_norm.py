"""Apple's four batch-norm kernels, and the state that they share."""

import math
from collections.abc import Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._checks import Checker
from .._ops.activation import Activation, plain_activation
from .._ops.norm.channel_spec import NormInputs
from .._ops.norm.moments import Moments, merge_stacked, reported
from . import _norm_passes as passes
from ._immutable import is_traced
from ._norm_kernel import NormKernel, NormState
from ._protocol import GammaAndBetaState, MeanAndVarianceState, NormalizationDataSource

_GRADIENTS = ("gamma", "beta", "mean", "variance")

# The count of images after `statistics` of none, since 0 says that it has not run. A flag would be
# another leaf, which states in pickles and saved files lack.
_NO_IMAGES = np.int32(-1)

_Arrays = TypeVar("_Arrays")


def _require(check: Checker, holds: np.bool_ | jax.Array, arrays: _Arrays, message: str) -> _Arrays:
    """Raises unless `holds`. Where only the device knows, the arrays turn to NaN instead."""
    if is_traced(holds):
        return jax.tree.map(lambda array: jnp.where(holds, array, jnp.nan), arrays)
    if not holds:
        raise check.value_error(message)
    return arrays


def _counted(images: np.int32 | jax.Array) -> np.int32 | jax.Array:
    return images + _NO_IMAGES * (images == 0).astype(np.int32)


@jax.jit
def _merged(*parts: Moments) -> Moments:
    return reported(merge_stacked(jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)))


class BatchNormalizationState(NormState):
    """What one batch has accumulated, as in MPSCNNBatchNormalizationState.

    Attributes:
        batch_normalization: The kernel; `gamma` and `beta` are its.
        mean, variance: Of all that `statistics` has seen, and zero while that is nothing. The
            variance is biased.
        gradient_for_gamma, gradient_for_beta: Sums over all that `statistics_gradient` has seen,
            and None before.
    """

    _STATIC = ("_is_fixed",)

    _kernel: "BatchNormalization"
    mean: jax.Array
    variance: jax.Array
    _gradient_for_mean: jax.Array | None
    _gradient_for_variance: jax.Array | None
    # These three are NumPy scalars until they cross a jit or a scan, so that steps out of order are
    # found while tracing. The count of elements is a float because it may pass 2^32.
    _count: np.floating | jax.Array
    _images: np.int32 | jax.Array
    _gradient_images: np.int32 | jax.Array
    _is_fixed: bool  # the statistics are the kernel's own, and constants to the gradient

    @property
    def batch_normalization(self) -> "BatchNormalization":
        """The kernel that last wrote to this state."""
        return self._kernel

    def reset(self) -> "BatchNormalizationState":
        """The state for a new batch: no statistics, and gradients of None."""
        return self._kernel.result_state()

    def with_zero_gradients(self) -> Self:
        """Gradients of zero instead of None: the first carry of a scan of `statistics_gradient`."""
        zeros = {name: jnp.zeros_like(self.mean) for name in _GRADIENTS}
        return self._with_gradients(zeros, self._images * np.int32(0))

    @property
    def _images_seen(self) -> np.int32 | jax.Array:
        return self._images * (self._images != _NO_IMAGES).astype(np.int32)

    def _gradients(self) -> dict[str, jax.Array | None]:
        return dict(
            gamma=self.gradient_for_gamma,
            beta=self.gradient_for_beta,
            mean=self._gradient_for_mean,
            variance=self._gradient_for_variance,
        )

    def _with_gradients(
        self, gradients: Mapping[str, jax.Array | None], images: np.int32 | jax.Array
    ) -> Self:
        return self._with(
            gradient_for_gamma=gradients["gamma"],
            gradient_for_beta=gradients["beta"],
            _gradient_for_mean=gradients["mean"],
            _gradient_for_variance=gradients["variance"],
            _gradient_images=images,
        )

    def _statistics(self, check: Checker, step: str) -> tuple[jax.Array, jax.Array]:
        message = f"{step} needs a state that has been through statistics(source, state)"
        return _require(check, self._images != 0, (self.mean, self.variance), message)

    def _finished_gradients(self, check: Checker, step: str) -> dict[str, jax.Array]:
        message = f"{step} needs a state that has been through statistics_gradient"
        if self.gradient_for_gamma is None:
            raise check.value_error(f"{message}(gradient, source, state)")
        return _require(
            check,
            self._gradient_images == self._images_seen,
            {name: array for name, array in self._gradients().items() if array is not None},
            f"{message} once for every image: it has seen {self._gradient_images} images, and "
            f"statistics {self._images_seen}",
        )

    def _gradient_for_update(self, check: Checker, name: str) -> jax.Array:
        return self._finished_gradients(check, "an update of gamma and beta")[name]


class BatchNormalization(NormKernel):
    """MPSCNNBatchNormalization with its statistics, statistics-gradient and gradient kernels.

    A training step takes every part of the batch through each of these before the next:
    `statistics`, the call itself, `statistics_gradient`, `gradient`.

    A step out of order raises. If the state has come through `jit` or `scan`, tracing cannot tell
    how many images it has seen; then the result is NaN.

    Args:
        data_source: Read once, here.
        activation: The fused neuron, as in `jaxmps.batch_norm`.
    """

    _STATIC = ("activation",)
    _VECTORS = ("gamma", "beta", "mean", "variance")

    mean: jax.Array | None
    variance: jax.Array | None

    def __init__(
        self,
        data_source: NormalizationDataSource,
        *,
        activation: Activation = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(data_source, backend=backend)
        self.activation = activation

    def _validate(self) -> None:
        super()._validate()
        self.activation = plain_activation(self._check, self.activation)

    def result_state(self) -> BatchNormalizationState:
        """An empty state."""
        vectors = [getattr(self, name) for name in self._VECTORS]
        real = jnp.result_type(jnp.float32, *(v for v in vectors if v is not None))
        mean, variance = (jnp.zeros(self.number_of_feature_channels, real) for _ in range(2))
        state = BatchNormalizationState._make(
            _kernel=self,
            mean=mean,
            variance=variance,
            _count=real.type(0),
            _images=np.int32(0),
            _is_fixed=False,
        )
        return state._with_gradients(dict.fromkeys(_GRADIENTS), np.int32(0))

    def _fixed_state(self, source: ArrayLike) -> BatchNormalizationState:
        """A state for training with the kernel's own statistics."""
        images = _counted(np.int32(len(self._source(source))))
        return self.result_state()._with(**self._own_statistics(), _images=images, _is_fixed=True)

    def _own_statistics(self) -> dict[str, jax.Array]:
        if self.mean is None or self.variance is None:
            raise self._check.value_error(
                "inference needs the data source's mean and variance, which are None. To use the "
                "batch's, pass a state that has been through statistics(source, state)."
            )
        return dict(mean=self.mean, variance=self.variance)

    def _own(self, state: object) -> BatchNormalizationState:
        if not isinstance(state, BatchNormalizationState):
            raise self._check.type_error(
                f"state must come from this kernel's result_state(); got {type(state).__name__}"
            )
        if state.mean.shape != (self.number_of_feature_channels,):
            raise self._check.value_error(
                f"state must have this kernel's {self.number_of_feature_channels} feature "
                f"channels; got statistics of shape {state.mean.shape}"
            )
        return state._with(_kernel=self)

    def _prepare(
        self, step: str, x: jax.Array, state: BatchNormalizationState
    ) -> tuple[passes.Setup, NormInputs]:
        mean, variance = state._statistics(self._check, step)
        if x.size and not state._is_fixed:
            message = f"{step} needs statistics, but the state has seen only empty batches"
            mean, variance = _require(self._check, state._count > 0, (mean, variance), message)
        return passes.prepare(self._check, self, x, mean=mean, variance=variance)

    def statistics(
        self, source: ArrayLike, state: BatchNormalizationState
    ) -> BatchNormalizationState:
        """The state with these images merged into its mean and variance."""
        x, state = self._source(source), self._own(state)
        part = passes.measure(*passes.prepare(self._check, self, x))
        count = math.prod(x.shape[:-1])
        mean, variance, _ = _merged(
            Moments(state.mean, state.variance, jnp.full(state.mean.shape, state._count)),
            part._replace(count=part.count.astype(part.mean.dtype)),
        )
        if state.gradient_for_gamma is not None:
            mean, variance = _require(
                self._check,
                state._gradient_images == 0,
                (mean, variance),
                "statistics cannot follow statistics_gradient: start the next batch with "
                "state.reset()",
            )
        return state._with(
            mean=mean,
            variance=variance,
            _count=state._count + state._count.dtype.type(count),
            _images=_counted(state._images_seen + np.int32(len(x))),
        )

    def __call__(
        self, source: ArrayLike, state: BatchNormalizationState | None = None
    ) -> jax.Array:
        """Normalises by the state's statistics or, for inference, by the kernel's own."""
        x = self._source(source)
        if state is None:
            own = self._own_statistics()
            return passes.normalize(*passes.prepare(self._check, self, x, groups=None, **own))
        return passes.normalize(*self._prepare("normalising", x, self._own(state)))

    def statistics_gradient(
        self, gradient: ArrayLike, source: ArrayLike, state: BatchNormalizationState
    ) -> BatchNormalizationState:
        """The state with these images' share added to its gradients."""
        x, state = self._source(source), self._own(state)
        part = passes.channel_gradients(
            *self._prepare("statistics_gradient", x, state), self._gradient(gradient, x)
        )
        sums = {
            name: part[name] if so_far is None else so_far + part[name]
            for name, so_far in state._gradients().items()
        }
        return state._with_gradients(sums, state._gradient_images + np.int32(len(x)))

    def gradient(
        self, gradient: ArrayLike, source: ArrayLike, state: BatchNormalizationState
    ) -> jax.Array:
        """The gradient by these images, including what reaches them through the statistics."""
        x, state = self._source(source), self._own(state)
        setup, inputs = self._prepare("gradient", x, state)
        sums = state._finished_gradients(self._check, "gradient")
        feedback = None
        if x.size and not state._is_fixed:
            feedback = tuple(sums[name] / state._count for name in ("mean", "variance", "gamma"))
        return passes.source_gradient(setup, inputs, self._gradient(gradient, x), feedback)

    def reload_mean_and_variance(self, state: MeanAndVarianceState | None) -> Self:
        """The kernel with the statistics of a device update. None changes nothing."""
        return self._reloaded_from_state(state, MeanAndVarianceState)

    def reload_gamma_and_beta_from_data_source(self, data_source: NormalizationDataSource) -> Self:
        """The kernel with the source's gamma and beta, as after a host update."""
        return self._reloaded_from_source(data_source, GammaAndBetaState._fields)

    def reload_mean_and_variance_from_data_source(
        self, data_source: NormalizationDataSource
    ) -> Self:
        """The kernel with the source's statistics, as after a host update."""
        return self._reloaded_from_source(data_source, MeanAndVarianceState._fields)
