"""The loss nodes, and the node that starts a backward pass."""

from collections.abc import Iterable
from typing import Unpack, cast

import jax
import jax.numpy as jnp
from jax import lax

from .._labels import LossLabels, LossLabelsBatch
from .._loss import ForwardLoss, Loss, LossGradient, LossGradientState, LossOptions
from .nodes import (
    FilterContext,
    FilterNode,
    GradientFilterNode,
    LabelsNode,
    Node,
    Source,
    StateNode,
)

_GivenLabels = LossLabelsBatch | list[LossLabels]


class LossNode(FilterNode[None, _GivenLabels]):
    """MPSCNNLossNode: its `result_image` is the gradient of `source`, as `mps.Loss` returns it.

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
        self.result_state: StateNode = StateNode()._produced_by(self)

    def _parents(self) -> Iterable[Node]:
        return (*self.sources, self.input_labels)

    def _forward(self, context: FilterContext[None]) -> tuple[jax.Array, _GivenLabels]:
        source, labels = context.sources
        return context.on_backend(self._kernel)(source, cast(_GivenLabels, labels))


class LossGradientNode(GradientFilterNode):
    """The gradient of a `ForwardLossNode` with respect to its source or its labels."""


class ForwardLossNode(FilterNode[None, LossGradientState]):
    """MPSNNForwardLossNode: its `result_image` is the loss. Labels and weights are images too.

    The other arguments are those of `mps.ForwardLoss`. The weights get no gradient. To train:

        loss = mps.ForwardLossNode(output, mps.ImageNode("targets"), "huber", "mean")
        graph = mps.Graph(loss, training=mps.InitialGradientNode(loss).training_graph())
    """

    gradient_class = LossGradientNode
    _gradient_count = 2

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

    def _forward(self, context: FilterContext[None]) -> tuple[jax.Array, LossGradientState]:
        kernel = context.on_backend(self._kernel)
        source, labels, *weights = context.sources
        return kernel(source, labels, *lax.stop_gradient(weights))

    def _backward(
        self,
        context: FilterContext[None],
        index: int,
        gradient: jax.Array,
        state: LossGradientState,
    ) -> tuple[jax.Array, LossGradientState]:
        kernel = LossGradient._make(**vars(state.forward_loss), compute_label_gradients=index == 1)
        source, labels, *weights = context.sources
        return kernel(gradient, source, labels, weights[0] if weights else None), state


class InitialGradientNode(FilterNode[None, None]):
    """MPSNNInitialGradientNode: returns ones, which are the gradient of the source's sum."""

    _STARTS_GRADIENT = True

    def __init__(
        self, source: Source, *, label: str | None = None, stop_gradient: bool = False
    ) -> None:
        super().__init__([source], label=label, stop_gradient=stop_gradient)

    def _forward(self, context: FilterContext[None]) -> tuple[jax.Array, None]:
        return jnp.ones_like(context.sources[0]), None
