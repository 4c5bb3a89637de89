"""Apple's four batch-norm kernels, and the state that they share."""

import math
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

from .._checks import Checker
from .._ops.activation import Activation, plain_activation
from .._ops.norm.moments import Moments, merge_stacked, reported
from .._ops.norm.spec import NormInputs
from . import _norm_passes as passes
from ._immutable import checked_instance, is_traced
from ._norm_kernel import NormKernel, NormState
from ._protocol import GammaAndBetaState, MeanAndVarianceState, NormalizationDataSource

# The attribute in which a state sums each gradient.
_GRADIENTS = dict(
    gamma="gradient_for_gamma",
    beta="gradient_for_beta",
    mean="_gradient_for_mean",
    variance="_gradient_for_variance",
)

# The image count after `statistics` of an empty batch, because 0 means that it has not run. A
# separate flag would be a new leaf, which the states in existing pickles and files do not have.
_NO_IMAGES = np.int32(-1)

_Arrays = TypeVar("_Arrays")


def _require(check: Checker, holds: np.bool_ | jax.Array, arrays: _Arrays, message: str) -> _Arrays:
    """Raises unless `holds`. If `holds` is traced, turns the arrays to NaN instead."""
    if is_traced(holds):
        return jax.tree.map(lambda array: jnp.where(holds, array, jnp.nan), arrays)
    if not holds:
        raise check.value_error(message)
    return arrays


def _stored_count(images: np.int32 | jax.Array) -> np.int32 | jax.Array:
    return images + _NO_IMAGES * (images == 0).astype(np.int32)


@jax.jit
def _merged(*parts: Moments) -> Moments:
    return reported(merge_stacked(jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)))


class BatchNormalizationState(NormState):
    """MPSCNNBatchNormalizationState: the statistics and gradients accumulated over one batch.

    Attributes:
        mean, variance: Over all the images given to `statistics`, and zero before the first. The
            variance is biased.
        gradient_for_gamma, gradient_for_beta: Summed over all the images given to
            `statistics_gradient`, and None before the first.
    """

    _STATIC = ("_is_fixed",)

    _kernel: "BatchNormalization"
    mean: jax.Array
    variance: jax.Array
    # The counts are NumPy scalars until they cross a jit or a scan, so calls in the wrong order can
    # raise while tracing. `_count`, the elements per channel, is a float because it may pass 2^32.
    _count: np.floating | jax.Array
    _images: np.int32 | jax.Array
    _gradient_images: np.int32 | jax.Array
    _is_fixed: bool  # it uses the running statistics, which the gradient treats as constants

    @property
    def batch_normalization(self) -> "BatchNormalization":
        """The kernel that last wrote to this state."""
        return self._kernel

    def reset(self) -> "BatchNormalizationState":
        """Returns an empty state, for the next batch."""
        return self._kernel.result_state()

    def with_zero_gradients(self) -> Self:
        """Returns the state with zeros in place of None, to start a scan of the gradients."""
        zeros = {field: jnp.zeros_like(self.mean) for field in _GRADIENTS.values()}
        return self._with(**zeros, _gradient_images=self._images * np.int32(0))

    @property
    def _images_seen(self) -> np.int32 | jax.Array:
        return self._images * (self._images != _NO_IMAGES).astype(np.int32)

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
            {name: getattr(self, field) for name, field in _GRADIENTS.items()},
            f"{message} once for every image: it has seen {self._gradient_images} images, and "
            f"statistics {self._images_seen}",
        )

    def _gradient_for_update(self, check: Checker, name: str) -> jax.Array:
        return self._finished_gradients(check, "an update of gamma and beta")[name]


class BatchNormalization(NormKernel):
    """MPSCNNBatchNormalization with its statistics, statistics-gradient and gradient kernels.

    Training has four steps: `statistics`, calling the kernel, `statistics_gradient` and `gradient`.
    If a batch is split into parts, each step must see every part before the next step starts.

    A step in the wrong order raises. If the state has crossed a `jit` or `scan`, its image counts
    are traced, and the result is NaN instead.

    Args:
        data_source: Its values are copied.
        activation: The fused activation, as in `jaxmps.batch_norm`.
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
        self.activation = activation
        super().__init__(data_source, backend=backend)

    def _validate(self) -> None:
        super()._validate()
        self.activation = plain_activation(self._check, self.activation)

    def result_state(self) -> BatchNormalizationState:
        """Returns an empty state."""
        vectors = [getattr(self, name) for name in self._VECTORS]
        real = jnp.result_type(jnp.float32, *(v for v in vectors if v is not None))
        mean, variance = (jnp.zeros(self.number_of_feature_channels, real) for _ in range(2))
        return BatchNormalizationState._make(
            _kernel=self,
            mean=mean,
            variance=variance,
            _count=real.type(0),
            _images=np.int32(0),
            _gradient_images=np.int32(0),
            _is_fixed=False,
            **dict.fromkeys(_GRADIENTS.values()),
        )

    def _fixed_state(self, source: ArrayLike) -> BatchNormalizationState:
        """A state for training with the running statistics."""
        images = _stored_count(np.int32(len(self._checked_source(source))))
        return self.result_state()._with(**self._running(), _images=images, _is_fixed=True)

    def _running(self) -> dict[str, jax.Array]:
        if self.mean is None or self.variance is None:
            raise self._check.value_error(
                "inference needs the data source's mean and variance, which are None. To use the "
                "batch's, pass a state that has been through statistics(source, state)."
            )
        return dict(mean=self.mean, variance=self.variance)

    def _checked_state(self, state: object) -> BatchNormalizationState:
        rule = "state must come from this kernel's result_state()"
        state = checked_instance(self._check, state, BatchNormalizationState, rule)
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
        """Returns the state with these images merged into its mean and variance."""
        x, state = self._checked_source(source), self._checked_state(state)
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
            _images=_stored_count(state._images_seen + np.int32(len(x))),
        )

    def __call__(
        self, source: ArrayLike, state: BatchNormalizationState | None = None
    ) -> jax.Array:
        """Normalises with the state's statistics or, without a state, with the running ones."""
        x = self._checked_source(source)
        if state is None:
            running = self._running()
            return passes.normalize(*passes.prepare(self._check, self, x, None, **running))
        return passes.normalize(*self._prepare("normalising", x, self._checked_state(state)))

    def statistics_gradient(
        self, gradient: ArrayLike, source: ArrayLike, state: BatchNormalizationState
    ) -> BatchNormalizationState:
        """Returns the state with these images' gradients added to its sums."""
        x, state = self._checked_source(source), self._checked_state(state)
        part = passes.channel_gradients(
            *self._prepare("statistics_gradient", x, state), self._checked_gradient(gradient, x)
        )
        sums = {field: part[name] for name, field in _GRADIENTS.items()}
        if state.gradient_for_gamma is not None:
            sums = {field: getattr(state, field) + new for field, new in sums.items()}
        return state._with(**sums, _gradient_images=state._gradient_images + np.int32(len(x)))

    def gradient(
        self, gradient: ArrayLike, source: ArrayLike, state: BatchNormalizationState
    ) -> jax.Array:
        """Returns the gradient of `source`, including what flows through the statistics."""
        x, state = self._checked_source(source), self._checked_state(state)
        setup, inputs = self._prepare("gradient", x, state)
        sums = state._finished_gradients(self._check, "gradient")
        shares = None
        if x.size and not state._is_fixed:
            shares = tuple(sums[name] / state._count for name in ("mean", "variance", "gamma"))
        return passes.source_gradient(setup, inputs, self._checked_gradient(gradient, x), shares)

    def reload_mean_and_variance(self, state: MeanAndVarianceState[npt.ArrayLike] | None) -> Self:
        """Returns the kernel with the statistics from a device update. None changes nothing."""
        return self._reloaded_from_state(state, MeanAndVarianceState)

    def reload_gamma_and_beta_from_data_source(self, data_source: NormalizationDataSource) -> Self:
        """Returns the kernel with the source's gamma and beta. Use it after a host update."""
        return self._reloaded(data_source, GammaAndBetaState._fields)

    def reload_mean_and_variance_from_data_source(
        self, data_source: NormalizationDataSource
    ) -> Self:
        """Returns the kernel with the source's statistics. Use it after a host update."""
        return self._reloaded(data_source, MeanAndVarianceState._fields)
