"""Apple's loss kernels, on top of `jaxmps.loss`."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Self, TypedDict, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.sharding import sharded_like
from .._ops.loss.api import loss
from .._ops.loss.spec import COSINE, KINDS, REDUCTIONS, SOFTMAX
from ._immutable import ImmutablePytree, checked_instance
from ._labels import LossLabels, LossLabelsBatch, as_batch, size_of

_KINDS_BY_OPTION = {
    "label_smoothing": (SOFTMAX, "sigmoid_cross_entropy"),
    "number_of_classes": (SOFTMAX,),
    "epsilon": ("log",),
    "delta": ("huber",),
}
_CARRIED_BY_STATE = ("weight", "label_smoothing", "epsilon", "delta")


class LossOptions(TypedDict, total=False):
    """The keywords of the loss kernels and nodes. See `LossKernel`."""

    weight: float
    label_smoothing: float
    number_of_classes: int
    epsilon: float
    delta: float
    reduce_across_batch: bool
    backend: str | None


@dataclasses.dataclass(eq=False, repr=False)
class LossKernel(ImmutablePytree):
    """The base of the loss kernels. Its arguments are the fields of MPSCNNLossDescriptor.

    Args:
        kind: As in `jaxmps.loss`.
        reduction: As in `jaxmps.loss`.
        weight: Multiplies the loss and its gradient, in addition to any per-element weights.
        label_smoothing: For softmax and sigmoid cross entropy.
        number_of_classes: Softmax cross entropy adds `label_smoothing / number_of_classes` to each
            label. As in MPS, it is not inferred from the image.
        epsilon: For "log".
        delta: For "huber".
        reduce_across_batch: Puts the whole batch's loss in the first image, and 0 in the rest.
        backend: As in `jaxmps.loss`.
    """

    _STATIC = ("kind", "reduction", *LossOptions.__annotations__)

    kind: str
    reduction: str
    _: dataclasses.KW_ONLY
    weight: float = 1.0
    label_smoothing: float = 0.0
    number_of_classes: int = 1
    epsilon: float = 1e-7
    delta: float = 1.0
    reduce_across_batch: bool = False
    backend: str | None = None

    def _validate(self) -> None:
        check = self._check
        check.choice("kind", self.kind, KINDS)
        check.choice("reduction", self.reduction, REDUCTIONS)
        if self.kind == COSINE and self.reduction != "sum":
            raise check.value_error(
                f"reduction must be 'sum' for {COSINE!r}; got {self.reduction!r}"
            )
        self.weight = check.number("weight", self.weight)
        self.label_smoothing = check.number("label_smoothing", self.label_smoothing, 0, 1)
        self.number_of_classes = check.integer("number_of_classes", self.number_of_classes)
        check.number("number_of_classes", self.number_of_classes, low=1)
        self.epsilon = check.number("epsilon", self.epsilon, low=0)
        self.delta = check.number("delta", self.delta, low=0)
        self.reduce_across_batch = bool(self.reduce_across_batch)
        for name, kinds in _KINDS_BY_OPTION.items():
            if getattr(self, name) != getattr(LossKernel, name) and self.kind not in kinds:
                raise check.value_error(
                    f"{name} applies only to {' and '.join(map(repr, kinds))}; got "
                    f"{name}={getattr(self, name)} with kind={self.kind!r}"
                )

    def _checked_arrays(
        self, source: object, labels: object, weights: object
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        check = self._check
        source = check.floating("source", source)
        if source.ndim != 4:
            raise check.value_error(
                f"source must have the axes (images, height, width, channels); got shape "
                f"{source.shape}. Reshape logits of (N, C) to (N, 1, 1, C)."
            )
        labels = check.floating("labels", labels)
        weights = None if weights is None else check.floating("weights", weights)
        for name, array in (("labels", labels), ("weights", weights)):
            if array is not None and array.shape != source.shape:
                raise check.value_error(
                    f"{name} must have the source's images, height, width and channels, "
                    f"{source.shape}; got {array.shape}"
                )
        channels = source.shape[-1]
        if self.kind == SOFTMAX and self.label_smoothing and self.number_of_classes == 1 < channels:
            warnings.warn(
                f"jaxmps.{check.function}: with number_of_classes left at 1, every label gains all "
                f"of label_smoothing, as in MPS. Pass number_of_classes={channels} to keep their "
                "sum at 1.",
                stacklevel=3,
            )
        return source, labels, weights

    def _with_backend(self) -> Self:
        """Reads JAXMPS_BACKEND now, so that it becomes part of `jit`'s cache key."""
        return self._with(backend=self._check.backend_name(self.backend))

    def _sums(self, source: jax.Array, labels: jax.Array, weights: jax.Array | None) -> jax.Array:
        """Each image's sum of weighted terms, without the scalar weight."""
        labels, weights = sharded_like((labels, weights), source)
        smoothing, channels = self.label_smoothing, source.shape[-1]
        wide = jnp.promote_types(labels.dtype, jnp.float32)
        if self.kind == SOFTMAX and smoothing and self.number_of_classes != channels:
            labels = labels.astype(wide) * (1 - smoothing) + smoothing / self.number_of_classes
            smoothing = 0.0
        if self.kind == COSINE and weights is not None:
            # Each element's term is 1 / channels - y * t, and the kernel weights whole pixels.
            ones = (weights.astype(jnp.promote_types(weights.dtype, wide)) - 1).sum((1, 2, 3))
            return self._sums(source, labels.astype(ones.dtype) * weights, None) + ones / channels
        of_image = functools.partial(
            loss,
            kind=self.kind,
            reduction="sum",
            label_smoothing=smoothing,
            epsilon=self.epsilon,
            delta=self.delta,
            backend=self.backend,
        )
        return jax.vmap(lambda y, t, w: of_image(y, t, weights=w))(source, labels, weights)

    def _terms(self, source: jax.Array, labels: jax.Array, weights: jax.Array | None) -> jax.Array:
        """Each element's weighted term, without the scalar weight."""
        if self.kind != SOFTMAX:
            options = {name: getattr(self, name) for name in KINDS[self.kind]}
            options |= dict(kind=self.kind, reduction="none", backend=self.backend)
            return loss(source, labels, weights=weights, **options)
        # The kernel returns only sums over channels, so differentiate with respect to the weights.
        ones = jnp.ones_like(source, jnp.result_type(source, labels, jnp.float32))
        terms = jax.grad(lambda w: self._sums(source, labels, w).sum())(ones)
        if weights is None:
            return terms
        return weights * jnp.where((weights == 0) & ~jnp.isfinite(terms), 0, terms)

    def _reduced(
        self, sums: jax.Array, shape: tuple[int, ...], weights: jax.Array | None
    ) -> jax.Array:
        """Turns each image's sum into its loss image."""
        per_pixel = self.kind == SOFTMAX and self.reduction == "mean"
        counts = jnp.full_like(sums, math.prod(shape[1 : 3 if per_pixel else 4]))
        if self.reduction == "sum_by_nonzero_weights" and weights is not None:
            counts = jnp.count_nonzero(weights, (1, 2, 3)).astype(sums.dtype)
        if self.reduce_across_batch:
            is_first = sharded_like(jnp.arange(shape[0]) == 0, sums)
            sums, counts = jnp.where(is_first, sums.sum(), 0), counts.sum()
        if self.reduction != "sum":
            sums = sums / jnp.maximum(counts, 1)
        return (self.weight * sums).reshape(shape[0], 1, 1, 1)

    @jax.jit
    def _loss_images(
        self, source: jax.Array, labels: jax.Array, weights: jax.Array | None
    ) -> jax.Array:
        weights = sharded_like(weights, source)
        if self.reduction == "none":
            return self.weight * self._terms(source, labels, weights)
        return self._reduced(self._sums(source, labels, weights), source.shape, weights)


class Loss(LossKernel):
    """Computes a loss and its gradient in one step, as MPSCNNLoss does.

    As in MPS, the gradient is always that of the weighted sum, whatever the reduction. For the
    gradient of a mean, set `weight` or use `ForwardLoss`. See `LossKernel` for the arguments.
    """

    @overload
    def __call__(
        self, source: ArrayLike, labels: LossLabelsBatch
    ) -> tuple[jax.Array, LossLabelsBatch]: ...

    @overload
    def __call__(
        self, source: ArrayLike, labels: Sequence[LossLabels]
    ) -> tuple[jax.Array, list[LossLabels]]: ...

    def __call__(
        self, source: ArrayLike, labels: LossLabelsBatch | Sequence[LossLabels]
    ) -> tuple[jax.Array, LossLabelsBatch | list[LossLabels]]:
        """Returns the gradient of `source`, and the labels with their `loss_image` filled in."""
        batch = as_batch(self._check, labels)
        arrays = self._checked_arrays(source, batch.labels_image, batch.weights_image)
        size = size_of(arrays[0].shape) if self.reduction == "none" else (1, 1, 1)
        if batch.loss_image_size != size:
            raise self._check.value_error(
                f"the reduction {self.reduction!r} needs labels with loss_image_size={size}; got "
                f"{batch.loss_image_size}"
            )
        gradient, images = self._with_backend()._gradient_and_loss(*arrays)
        if batch is labels:
            return gradient, batch._with(loss_image=images)
        return gradient, [x._with(loss_image=y) for x, y in zip(labels, images, strict=True)]

    @jax.jit
    def _gradient_and_loss(
        self, source: jax.Array, labels: jax.Array, weights: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        sums, pullback = jax.vjp(lambda y: self._sums(y, labels, weights), source)
        (gradient,) = pullback(jnp.full_like(sums, self.weight))
        if self.reduction == "none":
            return gradient, self._loss_images(source, labels, weights)
        return gradient, self._reduced(sums, source.shape, weights)


class LossGradientState(ImmutablePytree):
    """Carries the settings of a `ForwardLoss` to a `LossGradient`."""

    _STATIC = ("_shape", "_is_weighted")

    forward_loss: "ForwardLoss"
    _shape: tuple[int, ...]
    _is_weighted: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise self._check.type_error("only its kernel can make one: call a ForwardLoss")


class ForwardLoss(LossKernel):
    """Computes only the loss, as MPSNNForwardLoss does. See `LossKernel` for the arguments."""

    def __call__(
        self, source: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> tuple[jax.Array, LossGradientState]:
        """Returns the loss (N x 1 x 1 x 1 unless the reduction is "none") and a state."""
        arrays = self._checked_arrays(source, labels, weights)
        state = LossGradientState._make(
            forward_loss=self, _shape=arrays[0].shape, _is_weighted=weights is not None
        )
        return self._with_backend()._loss_images(*arrays), state


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LossGradient(LossKernel):
    """MPSNNLossGradient: the gradient of a `ForwardLoss`, including the reduction's divisor.

    It is with respect to the source, or to the labels if `compute_label_gradients` is set.
    """

    _STATIC = ("compute_label_gradients",)

    compute_label_gradients: bool = False

    def _validate(self) -> None:
        super()._validate()
        self.compute_label_gradients = bool(self.compute_label_gradients)

    def __call__(
        self,
        gradient: ArrayLike,
        source: ArrayLike,
        labels: ArrayLike,
        weights: ArrayLike | None = None,
        state: LossGradientState | None = None,
    ) -> jax.Array:
        """Backpropagates `gradient`, which must broadcast to the shape of the loss.

        With a state, the forward pass's weight, label smoothing, epsilon and delta are used.
        """
        check = self._check
        if isinstance(weights, LossGradientState):
            raise check.type_error("the fourth argument is the weights; pass the state as `state=`")
        kernel = self if state is None else self._with_settings_from(state)
        arrays = kernel._checked_arrays(source, labels, weights)
        shape = arrays[0].shape
        if state is not None and (state._shape, state._is_weighted) != (shape, weights is not None):
            raise check.value_error(
                f"the state comes from a source of shape {state._shape} "
                f"{'with' if state._is_weighted else 'without'} weights; got shape {shape} "
                f"{'without' if weights is None else 'with'} weights"
            )
        shape = shape if self.reduction == "none" else (shape[0], 1, 1, 1)
        gradient = check.broadcasts(
            "gradient", check.floating("gradient", gradient), shape, "the loss's shape"
        )
        return kernel._with_backend()._vjp(gradient, *arrays)

    def _with_settings_from(self, state: object) -> "LossGradient":
        rule = "state must come from a ForwardLoss"
        forward = vars(checked_instance(self._check, state, LossGradientState, rule).forward_loss)
        for name in ("kind", "reduction", "number_of_classes", "reduce_across_batch"):
            if forward[name] != getattr(self, name):
                raise self._check.value_error(
                    f"{name} must be the forward loss's, {forward[name]!r}; got "
                    f"{getattr(self, name)!r}"
                )
        return self._with(**{name: forward[name] for name in _CARRIED_BY_STATE})

    @jax.jit
    def _vjp(
        self, gradient: jax.Array, source: jax.Array, labels: jax.Array, weights: jax.Array | None
    ) -> jax.Array:
        gradient, weights = sharded_like((gradient, weights), source)

        def total(source: jax.Array, labels: jax.Array) -> jax.Array:
            if self.reduction != "none" or self.kind != SOFTMAX:
                return (gradient * self._loss_images(source, labels, weights)).sum()
            # `_terms` would need a second derivative, which has no kernel. So weight by `gradient`.
            scales = gradient.astype(jnp.result_type(gradient, jnp.float32))
            scales = jnp.broadcast_to(scales if weights is None else scales * weights, source.shape)
            return self.weight * self._sums(source, labels, scales).sum()

        return jax.grad(total, int(self.compute_label_gradients))(source, labels)
