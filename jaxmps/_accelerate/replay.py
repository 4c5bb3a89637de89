"""Evaluates a graph as JAX operations again, with some of its nodes replaced."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util

from .._jax.sharding import sharded_like, vary_over
from .choice_by_use import choice_by_use
from .graph import Arrays, JaxprGraph, JaxprNode, JaxprValue, Program, body_in, in_order, source_of

# For each primitive that the search enters, the parameters that hold its inner programs.
_BODIES = {
    "closed_call": ["call_jaxpr"],
    "cond": ["branches"],
    "jit": ["jaxpr"],
    "remat2": ["jaxpr"],
    "scan": ["jaxpr"],
    "shard_map": ["jaxpr"],
    "while": ["cond_jaxpr", "body_jaxpr"],
}
# Casting, broadcasting, encoding and smoothing an operand take fewer operations than this.
_MAX_RECOMPUTE_DEPTH = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Computes `outputs` from `inputs`, at `node`'s position and with its source information."""

    node: JaxprNode
    inputs: Sequence[JaxprValue]
    outputs: Sequence[JaxprValue]
    run: Callable[[Arrays], Sequence[jax.Array]]


def bodies_of(node: JaxprNode) -> list[Program]:
    """Returns the inner programs of a loop, branch or call, which `with_bodies` can replace."""
    programs = [node.params[name] for name in _BODIES.get(node.op, ())]
    return [*programs[0]] if node.op == "cond" else programs


def bind(node: JaxprNode, operands: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    primitive, params = node.equation.primitive, {**node.equation.params, **changes}
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def cast_like(array: jax.Array, like: ShapedArray) -> jax.Array:
    """Gives the array that dtype and sharding, and the same varying axes of a `shard_map`."""
    return vary_over(sharded_like(array.astype(like.dtype), like), like.manual_axis_type.varying)


def _unchanged(node: JaxprNode) -> Step:
    return Step(node, node.inputs, node.outputs, lambda a: bind(node, [a[v] for v in node.inputs]))


def evaluate(nodes: Set[JaxprNode], given: Arrays) -> Arrays:
    """Runs the nodes as they are, and returns their outputs together with what was given."""
    arrays = {**given}
    for node in in_order(nodes):
        # An inlined `custom_jvp` call must run as a whole, to keep its derivative rule.
        node = next((call for call in node.calls if call.op == "transparent"), node)
        if arrays.keys() >= {*node.outputs}:
            continue
        with node.equation.ctx.manager:
            arrays.update(zip(node.outputs, _unchanged(node).run(arrays), strict=True))
    return arrays


def _nodes_to_recompute(
    value: JaxprValue, given: Set[JaxprValue], depth: int = _MAX_RECOMPUTE_DEPTH
) -> set[JaxprNode] | None:
    """Returns the nodes that compute a value from `given` and constants, if there are few."""
    if value in given or not (node := value.producer):
        return set() if value in given or value.constant is not None else None
    if depth == 0 or node.equation.effects:
        return None
    nodes = {node}
    for operand in node.inputs:
        if (more := _nodes_to_recompute(operand, given, depth - 1)) is None:
            return None
        nodes |= more
    return nodes


def with_original(
    step: Step,
    nodes: Set[JaxprNode],
    constants: Arrays,
    needs_gradient: bool,
    keeps_splits: Callable[[int], bool],
    undifferentiated: Sequence[JaxprValue],
) -> Step:
    """Pairs a step with the nodes that it replaces, so that `choice_by_use` can run either."""
    # Reverse mode saves every input. So a value that only the original reads, such as a one-hot
    # array, is recomputed from the step's own inputs instead of becoming one more.
    inputs, needed = dict.fromkeys(step.inputs), {*nodes}
    for node in in_order(nodes):
        for value in (value for value in node.inputs if value.producer not in nodes):
            if (recipe := _nodes_to_recompute(value, {*step.inputs})) is None:
                inputs[value] = None
            needed |= recipe or set()
    read = (value for node in needed for value in node.inputs if value not in inputs)
    literals = {value: constants[value] for value in read if value in constants}

    def original(*operands: jax.Array) -> list[jax.Array]:
        arrays = evaluate(needed, literals | dict(zip(inputs, operands, strict=True)))
        return [arrays[value] for value in step.outputs]

    def replacement(*operands: jax.Array) -> Sequence[jax.Array]:
        return step.run(dict(zip(inputs, operands, strict=True)))

    def run(arrays: Arrays) -> list[jax.Array]:
        operands = [arrays[value] for value in inputs]
        fixed = frozenset(i for i, value in enumerate(inputs) if value in undifferentiated)
        return choice_by_use(operands, original, replacement, needs_gradient, keeps_splits, fixed)

    return Step(step.node, [*inputs], step.outputs, run)


def with_bodies(node: JaxprNode, bodies: Sequence["Replay"]) -> Step:
    params = node.params

    def run(arrays: Arrays) -> Sequence[jax.Array]:
        operands = [arrays[value] for value in node.inputs]
        # The bodies of these two must be traced in a context that only the public functions set up.
        if node.op == "shard_map":
            options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
            names = params["newly_manual_axes"]
            return jax.shard_map(bodies[0].function(), axis_names=names, **options)(*operands)
        if node.op == "remat2":
            options = {name: params[name] for name in ("prevent_cse", "policy") if name in params}
            return jax.checkpoint(bodies[0].function(), **options)(*operands)
        traced = tuple(
            jax.make_jaxpr(body.function())(*(value.type for value in body.graph.inputs))
            for body in bodies
        )
        programs = [traced] if node.op == "cond" else traced
        return bind(node, operands, **dict(zip(_BODIES[node.op], programs, strict=True)))

    return Step(node, node.inputs, node.outputs, run)


@contextlib.contextmanager
def _context_of(node: JaxprNode) -> Iterator[None]:
    """Restores the node's name scopes, source line, mesh and XLA metadata."""
    source, context = node.equation.source_info, node.equation.ctx
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), context.manager:
        yield


class Replay:
    """A graph in which `steps` run instead of the `replaced` nodes.

    A step may also produce values that the program computed earlier, such as a norm's statistics.
    The users of those values are then moved after the step.
    """

    def __init__(self, graph: JaxprGraph, steps: Sequence[Step], replaced: Set[JaxprNode]) -> None:
        self.graph = graph
        self._changed_calls = {call for node in replaced for call in node.calls}
        self._readers: Mapping[JaxprValue, set[Step]] = collections.defaultdict(set)
        self._steps = self._schedule({step.node: step for step in steps})

    def _schedule(self, replacements: Mapping[JaxprNode, Step]) -> list[Step]:
        """Returns the steps that the results and side effects need, in dependency order."""
        replaced = {value: step.node for step in replacements.values() for value in step.outputs}

        def producers(values: Sequence[JaxprValue]) -> list[JaxprNode]:
            return [node for value in values if (node := replaced.get(value, value.producer))]

        pending = [node for node in self.graph.nodes if node.has_effects]
        pending += producers(self.graph.results)
        needed: dict[JaxprNode, Step] = {}
        while pending:
            if (node := pending.pop()) not in needed:
                needed[node] = step = replacements.get(node) or _unchanged(node)
                pending += producers(step.inputs)
                for value in step.inputs:
                    self._readers[value].add(step)

        ordered: dict[JaxprNode, Step] = {}
        waiting: list[JaxprNode] = []
        for node in in_order(needed):
            waiting.append(node)
            candidates = [node]
            while candidates:
                candidate = candidates.pop(0)
                if all(producer in ordered for producer in producers(needed[candidate].inputs)):
                    ordered[candidate] = needed[candidate]
                    waiting.remove(candidate)
                    if candidate in replacements:  # it may produce what the waiting nodes need
                        candidates = [*waiting]
        assert not waiting, "replacements depend on one another"
        return [*ordered.values()]

    def function(self) -> Callable[..., tuple[jax.Array, ...]]:
        def accelerated(*operands: jax.Array) -> tuple[jax.Array, ...]:
            arrays = self.graph.constants | dict(zip(self.graph.inputs, operands, strict=True))
            self._run(self._steps, arrays, 0)
            return tuple(arrays[value] for value in self.graph.results)

        return accelerated

    def _run(self, steps: Sequence[Step], arrays: Arrays, depth: int) -> None:
        for calls, group in itertools.groupby(steps, lambda s: s.node.calls[depth : depth + 1]):
            if calls:
                with _context_of(calls[0]):
                    self._run_call(calls[0], [*group], arrays, depth)
                continue
            for step in group:
                with _context_of(step.node):
                    arrays.update(zip(step.outputs, step.run(arrays), strict=True))

    def _run_call(self, call: JaxprNode, steps: Sequence[Step], arrays: Arrays, depth: int) -> None:
        """Runs an inlined call as a call again: the original, or a new `jit` of the same name."""
        own = {*steps}
        made = (value for step in steps for value in step.outputs)
        wanted = [v for v in made if v.is_result or not self._readers[v] <= own]
        is_intact = call not in self._changed_calls and {*wanted} <= {*call.outputs}
        if is_intact and all(value in arrays for value in call.inputs):
            results = dict(zip(call.outputs, _unchanged(call).run(arrays), strict=True))
            arrays.update({value: results[value] for value in wanted})
            return

        def body() -> list[jax.Array]:
            inside = {v: arrays[v] for step in steps for v in step.inputs if v in arrays}
            self._run(steps, inside, depth + 1)
            return [inside[value] for value in wanted]

        body.__name__ = call.params.get("name") or source_of(body_in(call.params))[0]
        arrays.update(zip(wanted, jax.jit(body)(), strict=True))
