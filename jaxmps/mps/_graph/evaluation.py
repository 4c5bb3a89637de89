"""Runs nodes on arrays, while tracing."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from .nodes import (
    FilterNode,
    GradientFilterNode,
    ImageNode,
    Node,
    ResourceNode,
    Run,
    StateNode,
    in_running_order,
)
from .trainable import Kernel, has_parameters


def evaluate(
    results: Sequence[ResourceNode],
    ends: Sequence[ResourceNode],
    inputs: Mapping[ResourceNode, object],
    kernels: Mapping[FilterNode, Kernel],
    backend: str | None,
) -> tuple[list[object], dict[FilterNode, object]]:
    """The results' values, and the state of each filter whose parameters got gradients."""
    nodes = in_running_order([*results, *ends])
    with_used_state = {n._producer for n in nodes if isinstance(n, StateNode)}
    with_used_state |= {n.forward_node for n in nodes if isinstance(n, GradientFilterNode)}

    values: dict[Node, Any] = {}
    runs: dict[FilterNode, Run[Kernel | None]] = {}
    states: dict[FilterNode | None, object] = {}
    # By incoming gradient, since the gradient nodes of several sources all report the same state.
    gradient_states: dict[FilterNode, dict[ImageNode, Any]] = {}

    def store(node: ResourceNode, value: object) -> None:
        stops = isinstance(node, ImageNode) and node.stop_gradient
        values[node] = lax.stop_gradient(value) if stops else value

    for node in nodes:
        if isinstance(node, ResourceNode):
            if node._producer is None:
                store(node, inputs[node])
            continue
        assert isinstance(node, FilterNode)
        try:
            with jax.named_scope(node.label or type(node).__name__):
                if isinstance(node, GradientFilterNode):
                    forward, (incoming,) = node.forward_node, node.sources
                    result, state = forward._backward(
                        runs[forward], node.source_index, values[incoming], states[forward]
                    )
                    if has_parameters(forward):
                        gradient_states.setdefault(forward, {})[incoming] = state
                else:
                    sources = [values[parent] for parent in node._parents()]
                    runs[node] = Run(kernels.get(node), sources, backend, node in with_used_state)
                    result, states[node] = node._forward(runs[node])
        except (TypeError, ValueError) as error:
            error.add_note(f"This happened in the graph's {node!r}.")
            raise
        store(node.result_image, result)

    trained = {}
    for node, found in gradient_states.items():
        total, *others = found.values()
        for other in others:
            total = total._plus_gradients_of(other)
        trained[node] = states[node] = total
    outputs = [states[n._producer] if isinstance(n, StateNode) else values[n] for n in results]
    return outputs, trained
