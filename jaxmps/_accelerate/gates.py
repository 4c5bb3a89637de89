"""Recomputes a norm's result for the gradient of a gate after it, as in squeeze-and-excitation.

XLA recomputes its own norm there, and so keeps only the norm's input. It cannot recompute a kernel,
so it would keep the result as well, and the step would need more memory than the original.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax import lax

from .graph import Arrays, JaxprNode, JaxprValue, in_order
from .norm_site import NormSite
from .replay import evaluate
from .sites import Property, Site, described, nodes_between
from .terms import ELEMENTWISE
from .views import Access, is_returned, is_view, source, users_of_views


@jax.custom_jvp
def _gated(y: jax.Array, gate: jax.Array, recomputed: jax.Array) -> jax.Array:
    return y * gate


@_gated.defjvp
def _gated_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (y, gate, recomputed), (dy, dgate, _) = primals, tangents
    return y * gate, dy * gate + recomputed * dgate


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateSite(Site):
    supported = frozenset[Property]()
    replacement = "recomputes the norm's result, in place of keeping it"

    y: JaxprValue
    gate: JaxprValue
    recipe: frozenset[JaxprNode]  # computes y from the norm's operands and statistics

    @property
    def title(self) -> str:
        return f"gate of {described(self.y)}"

    def inputs(self) -> list[JaxprValue]:
        read = (value for node in in_order(self.recipe) for value in node.inputs)
        ends = (value for value in read if value.producer not in self.recipe)
        return [*dict.fromkeys([self.y, self.gate, *ends])]

    def keeps_splits(self, devices: int) -> bool:
        """It runs only together with the norm's kernel."""
        return False

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        known = {value: lax.stop_gradient(x) for value, x in arrays.items() if value is not self.y}
        return [_gated(arrays[self.y], arrays[self.gate], evaluate(self.recipe, known)[self.y])]


def gate_after(norm: NormSite) -> GateSite | None:
    """Returns the product of the result and a smaller array, if nothing else would keep y."""
    y = norm.result
    users = [user for user in users_of_views(y) if user.op != "reduce_sum"]
    if len(users) != 1 or users[0].op != "mul" or y not in users[0].inputs or is_returned(y):
        return None
    (node,), given = users, [*norm.inputs(), *norm.by_products]
    gate = node.inputs[node.inputs[0] is y]
    recipe = nodes_between(y, [(Access.whole(value),) for value in given])
    is_cheap = all(step.op in ELEMENTWISE or is_view(step) for step in recipe)
    # With a residual, the kernel need not keep all its operands.
    if not is_cheap or "residual" in norm.arrays or not 1 < source(gate).size < y.size:
        return None
    result, nodes = node.outputs[0], frozenset([node])
    return GateSite(origin=node, result=result, nodes=nodes, y=y, gate=gate, recipe=recipe)
