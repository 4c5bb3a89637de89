"""A graph of nodes as a pure function, with its parameters as leaves."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._immutable import ImmutablePytree, is_traced, snapshot
from .._labels import LossLabels, require_labels
from .._protocol import DataSource
from .nodes import (
    FilterContext,
    FilterNode,
    GradientFilterNode,
    ImageNode,
    LabelsNode,
    Node,
    ResourceNode,
    StateNode,
    as_list,
    topological_order,
)
from .trainable import Kernel, TrainableNode, has_parameters

Nodes = Node | Sequence[Node]
# Images, a state, or a `LossNode`'s labels.
Result = jax.Array | ImmutablePytree | list[LossLabels]
Results = Result | tuple[Result, ...]

_PLAIN_NUMBERS = (np.integer, np.floating)


def _inputs_of(roots: Sequence[ResourceNode]) -> list[ResourceNode]:
    """Returns the image inputs and then the labels, each in order of creation."""
    nodes = topological_order(roots)
    inputs = [n for n in nodes if isinstance(n, ResourceNode) and n._producer is None]
    return sorted(inputs, key=lambda node: not isinstance(node, ImageNode))


def _input_name(node: ResourceNode) -> object:
    return "labels" if isinstance(node, LabelsNode) and node.handle is None else node.handle


def _unique_names(
    nodes: Sequence[TrainableNode], taken: Mapping[TrainableNode, str]
) -> dict[TrainableNode, str]:
    """Names each node by its label or else its kind, adding "_1", "_2"... if that is taken."""
    names = dict(taken)
    for node in nodes:
        name = stem = node.label or node._NAME
        repeats = 0
        while name in names.values():
            repeats += 1
            name = f"{stem}_{repeats}"
        names.setdefault(node, name)
    return names


def _add_gradients(state: ImmutablePytree, other: ImmutablePytree) -> ImmutablePytree:
    names = [name for name in vars(state) if name.startswith("gradient_for_")]
    sums = {n: jax.tree.map(jnp.add, getattr(state, n), getattr(other, n)) for n in names}
    return state._with(**sums)


def _evaluate(
    results: Sequence[ResourceNode],
    ends: Sequence[ResourceNode],
    inputs: Mapping[ResourceNode, jax.Array],
    kernels: Mapping[FilterNode, Kernel],
    backend: str | None,
) -> tuple[Sequence[Result], dict[FilterNode, ImmutablePytree]]:
    """Traces the nodes. Returns the results, and the states that have parameter gradients."""
    nodes = topological_order([*results, *ends])
    state_is_used = {n._producer for n in nodes if isinstance(n, StateNode)}
    state_is_used |= {n.forward_node for n in nodes if isinstance(n, GradientFilterNode)}

    values: dict[Node, jax.Array] = {}
    contexts: dict[FilterNode, FilterContext[Kernel | None]] = {}
    states: dict[FilterNode | None, ImmutablePytree] = {}
    # Keyed by incoming gradient, since the gradient nodes of all a filter's sources share a state.
    gradient_states: dict[FilterNode, dict[ImageNode, ImmutablePytree]] = {}

    def store(node: ResourceNode, value: jax.Array) -> None:
        stops = isinstance(node, ImageNode) and node.stop_gradient
        values[node] = jax.lax.stop_gradient(value) if stops else value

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
                        contexts[forward], node.source_index, values[incoming], states[forward]
                    )
                    if has_parameters(forward):
                        gradient_states.setdefault(forward, {})[incoming] = state
                else:
                    sources = [values[parent] for parent in node._parents()]
                    contexts[node] = FilterContext(
                        kernels.get(node), sources, backend, node in state_is_used
                    )
                    result, states[node] = node._forward(contexts[node])
        except (TypeError, ValueError) as error:
            error.add_note(f"This happened in the graph's {node!r}.")
            raise
        store(node.result_image, result)

    trained = {}
    for node, by_gradient in gradient_states.items():
        trained[node] = states[node] = functools.reduce(_add_gradients, by_gradient.values())
    outputs = [states[n._producer] if isinstance(n, StateNode) else values[n] for n in results]
    return outputs, trained


class Graph(ImmutablePytree):
    """MPSNNGraph: the nodes that the results depend on, as a jitted function.

    Inputs go by position or by name. An `ImageNode`'s name is its handle. A `LossNode`'s labels
    are named by that node's label, or "labels" if it has none.

    Args:
        results: An image, state or filter node, or a list of them for a tuple of results.
        training: The result of `training_graph()`. Only `train_step` runs these nodes.
        inputs: The order of positional inputs. The default is the image nodes and then the labels,
            each in order of creation.
        backend: As in `jaxmps.batch_norm`, for every node.

    Attributes:
        kernels, data_sources: Dictionaries, for the nodes that have a data source. A key is the
            node's label or else its kind; later nodes of one name get "_1", "_2" and so on.
    """

    _STATIC = ("inputs", "backend", "_results", "_is_single", "_ends", "_nodes")

    def __init__(
        self,
        results: Nodes,
        *,
        training: Nodes = (),
        inputs: Nodes | None = None,
        backend: str | None = None,
    ) -> None:
        self.backend = backend
        self._nodes: tuple[tuple[str, TrainableNode], ...] = ()  # those with a data source
        self.data_sources: dict[str, Any] = {}
        self.kernels: dict[str, Any] = {}
        self._set_nodes(results, training, inputs)

    def _resources(self, name: str, nodes: Nodes) -> tuple[ResourceNode, ...]:
        found = []
        for node in as_list(nodes):
            if not isinstance(node, ResourceNode | FilterNode):
                raise self._check.type_error(f"{name} must be nodes; got {type(node).__name__}")
            found.append(node.result_image if isinstance(node, FilterNode) else node)
        return tuple(found)

    def _set_nodes(self, results: Nodes, training: Nodes, inputs: Nodes | None) -> None:
        self._results = self._resources("results", results)
        self._is_single = not isinstance(results, Sequence)
        self._ends = self._resources("training", training)
        needed = _inputs_of(self._results + self._ends)
        self.inputs = tuple(needed) if inputs is None else self._resources("inputs", inputs)
        for node in self.inputs:
            if node._producer is not None or self.inputs.count(node) > 1:
                raise self._check.value_error(
                    f"inputs must be distinct nodes that no filter produces; got {self.inputs}"
                )
        if missing := [node for node in needed if node not in self.inputs]:
            raise self._check.value_error(f"inputs must also hold {missing}, which the graph reads")

        # Nodes that the graph already had keep their names, data sources and kernels.
        nodes = list(filter(has_parameters, topological_order(self._results + self._ends)))
        names = _unique_names(nodes, {node: name for name, node in self._nodes})
        self._nodes = tuple((names[node], node) for node in nodes)
        sources = {name: self.data_sources.get(name, n.data_source) for name, n in self._nodes}
        self.data_sources = sources
        self.kernels = {
            name: self.kernels.get(name) or node._labelled_kernel(sources[name], self.backend)
            for name, node in self._nodes
        }
        self._require_updates()

    def _trained_nodes(self, style: str | None = None) -> list[tuple[str, TrainableNode]]:
        nodes = topological_order(self._results + self._ends)
        reached = {node.forward_node for node in nodes if isinstance(node, GradientFilterNode)}
        styles = ("device", "host") if style is None else (style,)
        return [(name, n) for name, n in self._nodes if n in reached and n.training_style in styles]

    def _source_to_train(self, name: str, node: TrainableNode) -> object:
        source = self.data_sources.get(name)
        method = f"update_{node._UPDATE}{'_on_host' if node.training_style == 'host' else ''}"
        if not hasattr(source, method):
            raise self._check.type_error(
                f"{name!r} has training_style={node.training_style!r}, so its data source "
                f"needs the method {method}. To freeze it, pass training_style='none'."
            )
        return source

    def _require_updates(self) -> None:
        for name, node in self._trained_nodes():
            source = self._source_to_train(name, node)
            if node.training_style == "device" and jax.tree_util.all_leaves([source]):
                raise self._check.type_error(
                    f"{name!r} has training_style='device', so its data source must be a pytree; "
                    f"got {type(source).__name__}. Register the class, or use the style 'host'."
                )
            if any(other is source and key != name for key, other in self.data_sources.items()):
                raise self._check.value_error(
                    f"{name!r} shares its data source with another node, but a graph trains each "
                    "node's parameters separately. Give each node its own, as with source.copy()."
                )

    def _input_values(
        self, arguments: Sequence[object], named: dict[str, object], roots: Sequence[ResourceNode]
    ) -> tuple[object, ...]:
        """Returns one value for each input, with None for those that `roots` do not depend on."""
        needed, given = _inputs_of(roots), dict(zip(self.inputs, arguments, strict=False))
        for name, value in named.items():
            nodes = [node for node in self.inputs if _input_name(node) == name]
            if len(nodes) != 1:
                raise self._check.type_error(
                    f"{name!r} must name exactly one input, but the inputs' names are "
                    f"{list(map(_input_name, self.inputs))}. Name one with ImageNode({name!r})."
                )
            if nodes[0] in given:
                raise self._check.type_error(f"got the input {name!r} by position and by name")
            given[nodes[0]] = value
        missing = [node for node in needed if given.get(node) is None]
        if missing or len(arguments) > len(self.inputs):
            problem = f"nothing for {missing}" if missing else f"{len(arguments)} arguments"
            raise self._check.type_error(f"the inputs are {list(self.inputs)}; got {problem}")

        def checked(node: ResourceNode) -> object:
            value = given[node]
            if isinstance(node, LabelsNode):
                require_labels(self._check, value)
            if not isinstance(node, ImageNode) or isinstance(value, jax.Array):
                return value
            if isinstance(value, np.ndarray) and not issubclass(value.dtype.type, _PLAIN_NUMBERS):
                return snapshot(value)  # a FunctionNode may accept dtypes that the kernels do not
            return self._check.array(f"the input {node!r}", value)

        return tuple(checked(node) if node in needed else None for node in self.inputs)

    def __call__(self, /, *inputs: object, **named_inputs: object) -> Any:
        """Returns the results, and updates nothing. Inputs that they do not need are optional."""
        values = self._input_values(inputs, named_inputs, self._results)
        inference = self._with(data_sources={}, _ends=())
        return inference._step(self._check.backend_name(self.backend), values)[0]

    def train_step(self, /, *inputs: object, **named_inputs: object) -> tuple[Any, Self]:
        """Returns the results, and the graph with updated parameters.

        Both passes and the device updates compile to one program, which may be inside your `jit`
        or `scan`. Host updates run after it, so a graph that has any must be stepped outside them.
        """
        roots = self._results + self._ends
        if not any(isinstance(node, GradientFilterNode) for node in topological_order(roots)):
            raise self._check.value_error(
                "train_step needs gradient nodes: build the graph with "
                "training=loss_node.training_graph()"
            )
        # The other sources need not be pytrees, so they stay out of the compiled step.
        on_device = {
            name: self._source_to_train(name, n) for name, n in self._trained_nodes("device")
        }
        outputs, kernels, sources, states = self._with(data_sources=on_device)._step(
            self._check.backend_name(self.backend), self._input_values(inputs, named_inputs, roots)
        )
        sources = self.data_sources | sources
        for name, node in self._trained_nodes("host"):
            if is_traced(states[name]):
                raise self._check.type_error(
                    f"{name!r} has training_style='host', but its arrays are traced. "
                    "Call train_step outside jit (it compiles itself), or use 'device'."
                )
            self._source_to_train(name, node)
            for what in node._updates(states[name]):
                changed, source = self._update(sources[name], f"{what}_on_host", states[name])
                sources[name] = source
                if changed:
                    # Batch norm has two updates, and reloads only the arrays of this one.
                    reload = getattr(kernels[name], f"reload_{what}_from_data_source", None)
                    kernels[name] = (reload or kernels[name].reload_from_data_source)(source)
        return outputs, self._with(kernels=kernels, data_sources=sources)

    def _update(self, source: DataSource, what: str, state: object) -> tuple[object, DataSource]:
        update = getattr(source, f"update_{what}", None)
        pair = (None, source) if update is None else update(state)
        if type(pair) not in (tuple, list) or len(pair) != 2:
            raise self._check.type_error(
                f"{type(source).__name__}.update_{what} must return the pair (result, data "
                f"source); got {type(pair).__name__}"
            )
        return pair

    @functools.partial(jax.jit, static_argnums=1)
    def _step(
        self, backend: str | None, inputs: tuple[jax.Array, ...]
    ) -> tuple[Results, dict[str, Kernel], dict[str, DataSource], dict[str, ImmutablePytree]]:
        """Runs the nodes and the device updates, and also returns the states for host updates."""
        outputs, states = _evaluate(
            self._results,
            self._ends,
            dict(zip(self.inputs, inputs, strict=True)),
            {node: self.kernels[name] for name, node in self._nodes},
            backend,
        )
        nodes, kernels, sources = dict(self._nodes), dict(self.kernels), dict(self.data_sources)
        for name in sources:
            for what in nodes[name]._updates(states[nodes[name]]):
                new, sources[name] = self._update(sources[name], what, states[nodes[name]])
                kernels[name] = getattr(kernels[name], f"reload_{what}")(new)
        for_host = {name: states[node] for name, node in self._trained_nodes("host")}
        return outputs[0] if self._is_single else tuple(outputs), kernels, sources, for_host

    def with_learning_rate(self, learning_rate: ArrayLike) -> Self:
        """Returns the graph with this rate in each trained data source. Optimiser state is kept."""
        trained, sources = self._trained_nodes(), dict(self.data_sources)
        if not trained:
            raise self._check.value_error("this graph trains no node, so it has no learning rate")
        for name, _ in trained:
            if not hasattr(source := sources[name], "with_learning_rate"):
                raise self._check.type_error(
                    f"the data source of {name!r} needs the method with_learning_rate, which "
                    "returns the new source"
                )
            try:
                sources[name] = source.with_learning_rate(learning_rate)
            except TypeError as error:
                error.add_note(f"This happened in the graph's data source {name!r}.")
                raise
        return self._with(data_sources=sources)

    def reload_from_data_sources(
        self, data_sources: Mapping[str, DataSource] | None = None
    ) -> Self:
        """Returns the graph with its kernels rebuilt from its own data sources, or from these."""
        sources = self.data_sources if data_sources is None else data_sources
        if not isinstance(sources, Mapping) or sources.keys() != self.data_sources.keys():
            got = list(sources) if isinstance(sources, Mapping) else type(sources).__name__
            raise self._check.value_error(
                f"data_sources must have the keys {list(self.data_sources)}; got {got}"
            )
        kernels = {name: n._labelled_kernel(sources[name], self.backend) for name, n in self._nodes}
        graph = self._with(data_sources=dict(sources), kernels=kernels)
        graph._require_updates()
        return graph

    def with_results(
        self, results: Nodes, *, training: Nodes = (), inputs: Nodes | None = None
    ) -> Self:
        """Returns a graph with other results. Shared nodes keep their names and parameters."""
        graph = self._with()
        with graph._thawed():
            graph._set_nodes(results, training, inputs)
        return graph
