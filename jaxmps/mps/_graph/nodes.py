"""The base classes of nodes. Nodes describe a network, and a `Graph` holds its parameters."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax

from ..._checks import Checker
from .._arithmetic import Arithmetic
from .._immutable import Immutable, checked_label
from .._loss import ForwardLoss, Loss

if TYPE_CHECKING:
    from .training import NodeHandler, TrainingGraph

_Kernel = TypeVar("_Kernel")
_State = TypeVar("_State")
_OwnKernel = TypeVar("_OwnKernel", Arithmetic, Loss, ForwardLoss)

_serials = itertools.count()


class Node(Immutable):
    """The base of all nodes. A node is a pytree without leaves, and is equal only to itself."""

    _HOW_TO_CHANGE = "pass `{}=` to the node's constructor"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_static(cls)

    def __init__(self) -> None:
        # A node's sources exist before it does, so the order of creation is topological.
        self._serial = next(_serials)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Advances the counter, so that nodes added to an unpickled graph come after its own."""
        global _serials
        vars(self).update(state)
        _serials = itertools.count(max(next(_serials), self._serial + 1))

    def _parents(self) -> Iterable["Node"]:
        return ()

    def __repr__(self) -> str:
        name = getattr(self, "label", None) or getattr(self, "handle", None)
        return f"{type(self).__name__}({'' if name is None else repr(name)})"


class ResourceNode(Node):
    """An image, state or labels. If no filter produces it, it is an input of the graph."""

    def __init__(self, handle: object = None) -> None:
        super().__init__()
        self.handle = handle
        self._producer: FilterNode | None = None

    def _parents(self) -> Iterable[Node]:
        return () if self._producer is None else (self._producer,)

    def _produced_by(self, producer: "FilterNode") -> Self:
        vars(self)["_producer"] = producer
        return self


class ImageNode(ResourceNode):
    """A batch of images, as in MPSNNImageNode. Make one for each input of a graph.

    Args:
        handle: Any tag. If it is a string, a graph accepts this input as a keyword of that name.
        stop_gradient: No gradient passes back through this image.
    """

    def __init__(self, handle: object = None, *, stop_gradient: bool = False) -> None:
        super().__init__(handle)
        self.stop_gradient = bool(stop_gradient)


class StateNode(ResourceNode):
    """A filter's state, including its parameters' gradients if its gradient node runs."""


class LabelsNode(ResourceNode):
    """The input that takes a `LossNode`'s labels: a `LossLabelsBatch` or a list of `LossLabels`."""


def as_image(check: Checker, name: str, node: object) -> ImageNode:
    if isinstance(node, FilterNode):
        return node.result_image
    if not isinstance(node, ImageNode):
        raise check.type_error(
            f"{name} must be an ImageNode, or a filter node for its result_image; got "
            f"{type(node).__name__}. Arrays go to the graph, not to its nodes."
        )
    return node


def as_list(nodes: Node | Sequence[Node]) -> list[Node]:
    return list(nodes) if isinstance(nodes, Sequence) else [nodes]


def topological_order(roots: Iterable[Node]) -> list[Node]:
    """Returns the roots and every node that they depend on, each after its sources."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node._parents())
    return sorted(found, key=lambda node: node._serial)


class FilterContext(NamedTuple, Generic[_Kernel]):
    """What a graph passes to a filter when it runs it."""

    kernel: _Kernel  # with the current parameters, if the filter has a data source
    sources: list[jax.Array]  # for a LossNode, its labels follow
    backend: str | None
    state_is_used: bool

    def on_backend(self, kernel: _OwnKernel) -> _OwnKernel:
        """Gives a node's own kernel the graph's backend, unless it already has one."""
        return kernel._with(backend=kernel.backend or self.backend)


class FilterNode(Node, Generic[_Kernel, _State]):
    """The base of every operation, as in MPSNNFilterNode.

    Every filter's constructor takes `label`, and `stop_gradient` for its `result_image`.
    """

    gradient_class: ClassVar["type[GradientFilterNode] | None"] = None
    # Whether the result is already the gradient of the first source.
    _STARTS_GRADIENT: ClassVar[bool] = False

    def __init__(
        self, sources: Sequence[Node], *, label: str | None = None, stop_gradient: bool = False
    ) -> None:
        self.sources = tuple(as_image(self._check, "each source", node) for node in sources)
        self.label = checked_label(self._check, label)
        super().__init__()
        self.result_image: ImageNode = ImageNode(stop_gradient=stop_gradient)._produced_by(self)

    def _parents(self) -> Iterable[Node]:
        return self.sources

    def _forward(self, context: FilterContext[_Kernel]) -> tuple[jax.Array, _State]:
        """Returns the result and the state."""
        raise NotImplementedError

    def _backward(
        self, context: FilterContext[_Kernel], index: int, gradient: jax.Array, state: _State
    ) -> tuple[jax.Array, _State]:
        """Returns the gradient of source `index`, and the state with the parameters' gradients."""
        raise NotImplementedError

    @property
    def _gradient_count(self) -> int:
        """How many of the sources, from the first, have a gradient."""
        return len(self.sources)

    def gradient_filters(self, gradient: "Sources") -> list["GradientFilterNode"]:
        """Makes a gradient node for each source, given the gradient of `result_image`."""
        if self.gradient_class is None:
            raise self._check.value_error(
                f"{self!r} has no gradient node, since its result is already a gradient. To train "
                "on several losses, add the results of ForwardLossNodes."
            )
        given = gradient[0] if isinstance(gradient, Sequence) and len(gradient) == 1 else gradient
        incoming, count = as_image(self._check, "the gradient", given), self._gradient_count
        return [self.gradient_class(self, incoming, index) for index in range(count)]

    def gradient_filter(self, gradient: "Sources") -> "GradientFilterNode":
        """Makes the gradient node for the first, or primary, source."""
        return self.gradient_filters(gradient)[0]

    def training_graph(
        self, source_gradient: "Source | None" = None, node_handler: "NodeHandler | None" = None
    ) -> "TrainingGraph":
        """Makes the gradient nodes of this filter and all before it, and returns the last ones.

        Gradients are summed where an image has several consumers, and stop at `stop_gradient`.

        Args:
            source_gradient: The gradient of `result_image`. As in MPS, None means `result_image`
                itself, which is right for a `LossNode` or an `InitialGradientNode`.
            node_handler: Called for each new node with (the node, its forward node or None for an
                inserted addition, the forward image it is the gradient of, the incoming gradient).
        """
        from .training import build_training_graph  # it imports this module

        return build_training_graph(self, source_gradient, node_handler)


# A filter stands for its result_image.
Source = ImageNode | FilterNode
# mypy infers list[Node] for a list that mixes images and filters.
Sources = Source | Sequence[Node]


class GradientFilterNode(FilterNode):
    """The gradient of `forward_node` with respect to one source. `gradient_filters` makes one."""

    def __init__(self, forward_node: FilterNode, gradient: Source, source_index: int = 0) -> None:
        if getattr(forward_node, "gradient_class", None) is not type(self):
            raise self._check.type_error(
                f"forward_node must have this class as its gradient_class; got {forward_node!r}"
            )
        count = forward_node._gradient_count
        if self._check.integer("source_index", source_index) not in range(count):
            raise self._check.value_error(
                f"source_index must be from 0 to {count - 1}; got {source_index}"
            )
        super().__init__([gradient], label=forward_node.label)
        self.forward_node = forward_node
        self.source_index = int(source_index)

    def _parents(self) -> Iterable[Node]:
        return (*self.sources, self.forward_node)
