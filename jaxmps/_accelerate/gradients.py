"""Finds a gradient that a function has already taken, whose operations `accelerate` cannot fuse."""

from collections.abc import Iterator, Sequence

from .graph import JaxprGraph, JaxprNode, reachable
from .replay import bodies_of
from .report import caller_of

# JAX's entry points to reverse mode. Those of flax, equinox and haiku all call one of them.
_ENTRY_POINTS = {"value_and_grad_f", "vjp", "jacfun"}


def _is_under(transformation: str, node: JaxprNode) -> bool:
    """JAX names each transformation in the name stack of the operations that it makes."""
    stacks = (own.equation.source_info.name_stack for own in (*node.calls, node))
    return any(f"{transformation}(" in str(stack) for stack in stacks)


def is_differentiated(node: JaxprNode) -> bool:
    return _is_under("jvp", node) or bool(node.params.get("differentiated"))


def _backward_passes(graph: JaxprGraph) -> Iterator[tuple[JaxprNode, Sequence[JaxprNode]]]:
    """Yields each node that is in a backward pass or holds one, and the path to that pass."""
    for node in graph.nodes:
        if _is_under("transpose", node):
            yield node, (*node.calls, node)
            continue
        for body in bodies_of(node):
            if inner := next(_backward_passes(JaxprGraph(body)), None):
                yield node, (*node.calls, node, *inner[1])


def _calls_jaxmps(graph: JaxprGraph) -> bool:
    """Whether some operation is a site of an inner `accelerate`."""
    return any(
        node.op.startswith("jaxmps_choice")
        or any(_calls_jaxmps(JaxprGraph(body)) for body in bodies_of(node))
        for node in graph.nodes
    )


def advice_on_gradient(graph: JaxprGraph) -> str | None:
    """If the function is a training step and not its loss, says where `accelerate` should go.

    A loss may hold a gradient too, as a gradient penalty does, but it returns no arrays made of it.
    """
    passes = dict(_backward_passes(graph))
    later = reachable(passes, lambda node: node.users)
    is_step = any(value.is_result and value.size > 1 for node in later for value in node.outputs)
    if not is_step or _calls_jaxmps(graph):
        return None
    lines = (caller_of(_ENTRY_POINTS, path) for path in passes.values())
    place = next((f", at {line}" for line in lines if line), "")
    return (
        f"the function already takes its gradient{place}, which hides the norms and losses under "
        "it. Move accelerate to the loss there, as in "
        "jax.value_and_grad(jaxmps.accelerate(loss))."
    )
