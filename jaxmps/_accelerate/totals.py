"""Finds the weighted sum that turns a head's outputs into the loss.

If the loss depends on the logits only through such a sum, each position's share of the gradient is
known in the forward pass. The head then computes the gradients while it has each block of logits,
and takes three matmuls. Otherwise its backward pass takes a fourth, to compute the logits again.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import vary_together
from .graph import Arrays, JaxprNode, JaxprValue, in_order, reachable
from .replay import bind
from .views import is_cast, is_float, is_view

_SUMS = ("add", "sub", "neg", "reduce_sum", "slice", "concatenate")


class Total(NamedTuple):
    """A number that `nodes` compute from the outputs, as a weighted sum plus any constant."""

    value: JaxprValue
    nodes: Sequence[JaxprNode]
    outputs: Collection[JaxprValue]

    @property
    def factors(self) -> list[JaxprValue]:
        """The nodes' other operands, such as a mask."""
        own = {*self.outputs, *(node.outputs[0] for node in self.nodes)}
        return [value for node in self.nodes for value in node.inputs if value not in own]

    def takes_in(self, value: JaxprValue) -> bool:
        """Whether nothing needs the value except in order to compute the total."""
        users = (user in self.nodes and self.takes_in(user.outputs[0]) for user in value.users)
        return value is self.value or (not value.is_result and all(users))

    def evaluated(self, arrays: Arrays, real: np.dtype) -> jax.Array:
        """Replays the nodes in the type `real`, since half precision would spoil small weights.

        It skips `pvary`, since the head's results already vary over every `shard_map` axis that the
        total does. Its transpose would wrongly sum the positions' weights over the devices.
        """
        arrays = {**arrays}
        for node in self.nodes:
            pairs = ((arrays[value], is_float(value)) for value in node.inputs)
            operands = vary_together([jnp.asarray(x, real) if f else x for x, f in pairs])
            types = dict(preferred_element_type=real) if node.op == "dot_general" else {}
            is_skipped = is_cast(node) or node.op == "pvary"
            (arrays[node.outputs[0]],) = operands if is_skipped else bind(node, operands, **types)
        return arrays[self.value]


def _is_linear(node: JaxprNode, are_linear: Sequence[bool]) -> bool:
    """`are_linear` says which operands come from the outputs."""
    if node.op in ("mul", "dot_general"):
        return sum(are_linear) == 1
    if node.op in ("div", "select_n"):
        return not are_linear[node.op == "div"]
    return node.op in _SUMS or is_view(node)


def _users(values: Iterable[JaxprValue]) -> list[JaxprNode]:
    return [user for value in values for user in value.users]


def _reaches(outputs: Collection[JaxprValue], goal: JaxprValue, without: JaxprValue) -> bool:
    """Whether a derivative can pass from the outputs to the goal, other than through `without`."""

    def carriers(values: Iterable[JaxprValue]) -> list[JaxprValue]:
        return [v for v in values if is_float(v) and v is not without and v.op != "stop_gradient"]

    nodes = reachable(_users(carriers(outputs)), lambda node: _users(carriers(node.outputs)))
    return goal in carriers([*outputs, *(value for node in nodes for value in node.outputs)])


def total_of(
    linear_outputs: Collection[JaxprValue], outputs: Collection[JaxprValue], loss: JaxprValue
) -> Total | None:
    """`loss` is the result that is likely to be differentiated. A wrong guess only costs time."""
    later = in_order(reachable(_users(outputs), lambda node: node.users))
    dependent = {*outputs, *(value for node in later for value in node.outputs)}
    linear = dict.fromkeys(linear_outputs)
    for node in later:
        flags = [value in linear for value in node.inputs]
        is_usable = all(value in linear or value not in dependent for value in node.inputs)
        if is_usable and _is_linear(node, flags) and is_float(node.outputs[0]):
            linear[node.outputs[0]] = None
    scalars = (value for value in linear if value.size == 1)
    if not (found := next((v for v in scalars if not _reaches(outputs, loss, v)), None)):
        return None
    # Taking in a constant factor, as of a mean, saves multiplying the large gradients by it.
    while (user := found.sole_user) and user.outputs[0] in linear and user.outputs[0].size == 1:
        if any(value is not found and value.constant is None for value in user.inputs):
            break
        (found,) = user.outputs

    def producers(values: Iterable[JaxprValue]) -> list[JaxprNode]:
        inner = (value for value in values if value in linear and value not in linear_outputs)
        return [value.producer for value in inner if value.producer]

    nodes = in_order(reachable(producers([found]), lambda node: producers(node.inputs)))
    used = {found, *(value for node in nodes for value in node.inputs)}
    return Total(found, nodes, [value for value in linear_outputs if value in used])
