"""Evaluates the arrays that a program computes from nothing but `iota`, numbers and integer tables.

`jax.image.resize` makes its indices and its weights in that way. Reading their values finds a
resize however it was written, and whichever version of JAX traced it.
"""

from collections.abc import Callable

import numpy as np

from .graph import JaxprNode, JaxprValue, in_order, reachable

# A larger array would take too long, and too much memory.
MOST_ELEMENTS = 2**23

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, max=np.maximum),
    **dict(lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal, ne=np.not_equal),
    **{"abs": np.abs, "floor": np.floor, "and": np.bitwise_and},
    **dict.fromkeys(["convert_element_type", "pvary"], np.asarray),
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
}
_OTHERS = ("iota", "broadcast_in_dim", "reduce_sum", "reshape")


def _result(node: JaxprNode, operands: list[np.ndarray]) -> np.ndarray:
    """It may still have to be broadcast and cast."""
    shape, params = node.outputs[0].shape, node.params
    if node.op == "iota":
        return np.indices(shape, sparse=True)[params["dimension"]]
    if node.op == "broadcast_in_dim":
        new_axes = [i for i in range(len(shape)) if i not in params["broadcast_dimensions"]]
        return np.expand_dims(operands[0], new_axes)
    if node.op == "reshape":
        return operands[0].transpose(params["dimensions"] or range(operands[0].ndim)).reshape(shape)
    if node.op == "reduce_sum":
        return operands[0].sum(params["axes"])
    return _ELEMENTWISE[node.op](*operands)


def _given(value: JaxprValue) -> np.ndarray | None:
    numbers = value.integers if value.constant is None else value.constant
    is_usable = numbers is not None and value.size <= MOST_ELEMENTS
    return np.broadcast_to(np.asarray(numbers, value.dtype), value.shape) if is_usable else None


def evaluated(wanted: JaxprValue) -> np.ndarray | None:
    """Returns None if the value depends on an input, or on an operation that is not known here."""

    def producers(node: JaxprNode) -> list[JaxprNode]:
        return [value.producer for value in node.inputs if value.producer]

    nodes = []
    for node in reachable([wanted.producer] if wanted.producer else [], producers):
        has_input = any(not value.producer and _given(value) is None for value in node.inputs)
        is_known = node.op in _ELEMENTWISE or node.op in _OTHERS
        if has_input or not is_known or node.outputs[0].size > MOST_ELEMENTS:
            return None
        nodes.append(node)

    arrays: dict[JaxprValue, np.ndarray] = {}
    for node in in_order(nodes):
        (output,) = node.outputs
        operands = [arrays[v] if v.producer else np.asarray(_given(v)) for v in node.inputs]
        with np.errstate(all="ignore"):
            result = np.asarray(_result(node, operands)).astype(output.dtype)
        arrays[output] = np.broadcast_to(result, output.shape)
    return arrays[wanted] if nodes else _given(wanted)
