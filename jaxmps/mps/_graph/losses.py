"""The nodes that compute a loss, and the one that starts a gradient from it."""

from collections.abc import Iterable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import lax

from .._labels import LossLabels, LossLabelsBatch
from .._loss import ForwardLoss, Loss, LossGradient, LossGradientState, LossOptions
from .nodes import (
    FilterNode,
    GradientFilterNode,
    ImageNode,
    LabelsNode,
    Node,
    Run,
    Source,
    StateNode,
)


class LossNode(FilterNode):
    """MPSCNNLossNode: its `result_image` is already the gradient by `source`, with no divisor.

    The other arguments are those of `mps.Loss`.

    Attributes:
        input_labels: The graph's input for the labels.
        result_state: The labels with their `loss_image` filled.
    """

    _STARTS_GRADIENT = True

    def __init__(
        self,
        source: Source,
        kind: str,
        reduction: str,
        *,
        label: str | None = None,
        stop_gradient: bool = False,
        **options: Unpack[LossOptions],
    ) -> None:
        self._kernel = Loss(kind, reduction, **options)
        self.input_labels = LabelsNode(label)
        super().__init__([source], label=label, stop_gradient=stop_gradient)
        self.result_state: StateNode = StateNode()._made_by(self)

    def _parents(self) -> Iterable[Node]:
        return (*self.sources, self.input_labels)

    def _forward(self, run: Run[None]) -> tuple[jax.Array, LossLabelsBatch | list[LossLabels]]:
        return run.on_backend(self._kernel)(*run.sources)


class LossGradientNode(GradientFilterNode):
    """The true derivative of a `ForwardLossNode`, by its source or by its labels."""


class ForwardLossNode(FilterNode):
    """MPSNNForwardLossNode: its `result_image` is the loss. Labels and weights are images too.

    The other arguments are those of `mps.ForwardLoss`. The weights get no gradient. To minimise
    the loss, take the `training_graph()` of an `InitialGradientNode` that follows this one.
    """

    gradient_class = LossGradientNode

    def __init__(
        self,
        source: Source,
        labels: Source,
        kind: str,
        reduction: str,
        *,
        weights: Source | None = None,
        label: str | None = None,
        stop_gradient: bool = False,
        **options: Unpack[LossOptions],
    ) -> None:
        sources = [source, labels] if weights is None else [source, labels, weights]
        super().__init__(sources, label=label, stop_gradient=stop_gradient)
        self._kernel = ForwardLoss(kind, reduction, **options)

    def _differentiable_sources(self) -> tuple[ImageNode, ...]:
        return self.sources[:2]

    def _forward(self, run: Run[None]) -> tuple[jax.Array, LossGradientState]:
        kernel = run.on_backend(self._kernel)
        source, labels, *weights = run.sources
        return kernel(source, labels, *lax.stop_gradient(weights))

    def _backward(
        self, run: Run[None], index: int, gradient: jax.Array, state: LossGradientState
    ) -> tuple[jax.Array, LossGradientState]:
        kernel = LossGradient._make(**vars(state.forward_loss), compute_label_gradients=index == 1)
        return kernel(gradient, *run.sources), state


class InitialGradientNode(FilterNode):
    """MPSNNInitialGradientNode: ones in the source's shape, the gradient of the source's sum."""

    _STARTS_GRADIENT = True

    def __init__(
        self, source: Source, *, label: str | None = None, stop_gradient: bool = False
    ) -> None:
        super().__init__([source], label=label, stop_gradient=stop_gradient)

    def _forward(self, run: Run[None]) -> tuple[jax.Array, None]:
        return jnp.ones_like(run.sources[0]), None
