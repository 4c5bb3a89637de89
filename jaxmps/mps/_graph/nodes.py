"""The kinds of node. A node only describes; a `Graph` holds the arrays that change."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax

from ..._checks import Checker
from .._arithmetic import Arithmetic
from .._immutable import Immutable, checked_label
from .._loss import ForwardLoss, Loss

if TYPE_CHECKING:
    from .training import NodeHandler, TrainingGraph

_Kernel = TypeVar("_Kernel")
_OwnKernel = TypeVar("_OwnKernel", Arithmetic, Loss, ForwardLoss)

_serials = itertools.count()


class Node(Immutable):
    """A pytree without leaves, equal only to itself."""

    _HOW_TO_CHANGE = "pass `{}=` to the node's constructor"

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __init__(self) -> None:
        # A node's sources exist before it does, so this order is one in which nodes can run.
        self._serial = next(_serials)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Nodes that are added to an unpickled graph must still come after it."""
        global _serials
        vars(self).update(state)
        _serials = itertools.count(max(next(_serials), self._serial + 1))

    def _parents(self) -> Iterable["Node"]:
        return ()

    def __repr__(self) -> str:
        name = getattr(self, "label", None) or getattr(self, "handle", None)
        return f"{type(self).__name__}({'' if name is None else repr(name)})"


class ResourceNode(Node):
    """What flows between filters. One without a producer is an input of the graph."""

    def __init__(self, handle: object = None) -> None:
        super().__init__()
        self.handle: Any = handle
        self._producer: FilterNode | None = None

    def _parents(self) -> Iterable[Node]:
        return () if self._producer is None else (self._producer,)

    def _made_by(self, producer: "FilterNode") -> Self:
        vars(self)["_producer"] = producer
        return self


class ImageNode(ResourceNode):
    """A batch of images, as in MPSNNImageNode. Make one for each input of a graph.

    Args:
        handle: Any tag of yours.
        stop_gradient: No gradient passes back through this image.
    """

    def __init__(self, handle: object = None, *, stop_gradient: bool = False) -> None:
        super().__init__(handle)
        self.stop_gradient = bool(stop_gradient)


class StateNode(ResourceNode):
    """A filter's state, with whatever the graph's gradient nodes add to it."""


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


def in_running_order(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node._parents())
    return sorted(found, key=lambda node: node._serial)


class Run(NamedTuple, Generic[_Kernel]):
    """What a graph gives a filter to work with."""

    kernel: _Kernel  # with the current parameters, if the filter has a data source
    sources: list[Any]  # arrays, and for a LossNode its labels
    backend: str | None
    state_is_used: bool

    def on_backend(self, kernel: _OwnKernel) -> _OwnKernel:
        """A node's own kernel, on the graph's backend unless it names one."""
        return kernel._with(backend=kernel.backend or self.backend)


class FilterNode(Node):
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
        self.result_image: ImageNode = ImageNode(stop_gradient=stop_gradient)._made_by(self)

    def _parents(self) -> Iterable[Node]:
        return self.sources

    def _forward(self, run: Run[Any]) -> tuple[jax.Array, object]:
        """The result and the state."""
        raise NotImplementedError

    def _backward(
        self, run: Run[Any], index: int, gradient: jax.Array, state: Any
    ) -> tuple[jax.Array, object]:
        """The gradient by one source, and the state with the parameters' gradients."""
        raise NotImplementedError

    def _differentiable_sources(self) -> tuple[ImageNode, ...]:
        return self.sources

    def _incoming(self, gradient: object) -> ImageNode:
        if self.gradient_class is None:
            raise self._check.value_error(
                f"{self!r} has no gradient node, since its result is already a gradient. To train "
                "on several losses, add the results of ForwardLossNodes."
            )
        if isinstance(gradient, Sequence) and len(gradient) == 1:
            gradient = gradient[0]
        return as_image(self._check, "the gradient", gradient)

    def gradient_filters(self, gradient: "Sources") -> list["GradientFilterNode"]:
        """A gradient node for each source, in order, given the gradient of `result_image`."""
        incoming, make = self._incoming(gradient), self.gradient_class
        assert make is not None
        return [make(self, incoming, index) for index in range(len(self._differentiable_sources()))]

    def gradient_filter(self, gradient: "Sources") -> "GradientFilterNode":
        """The gradient node for the first, or primary, source."""
        return self.gradient_filters(gradient)[0]

    def training_graph(
        self, source_gradient: "Source | None" = None, node_handler: "NodeHandler | None" = None
    ) -> "TrainingGraph":
        """Makes the gradient nodes of this filter and of all before it; returns the end nodes.

        Gradients are summed where an image has several consumers, and halt at `stop_gradient`.

        Args:
            source_gradient: The gradient of `result_image`. As in MPS, None means `result_image`
                itself, which is right for a `LossNode` or an `InitialGradientNode`.
            node_handler: Called for each new node with (the node, its forward node or None for an
                inserted addition, the forward image it is the gradient of, the incoming gradient).
        """
        from .training import mirror  # which needs the nodes that derive from this class

        return mirror(self, source_gradient, node_handler)


# A filter stands for its result_image.
Source = ImageNode | FilterNode
# Of Node, because that is what mypy infers for a list of both kinds.
Sources = Source | Sequence[Node]


class GradientFilterNode(FilterNode):
    """The gradient of `forward_node` by one of its sources. Get one from `gradient_filters`."""

    def __init__(self, forward_node: FilterNode, gradient: Source, source_index: int = 0) -> None:
        if getattr(forward_node, "gradient_class", None) is not type(self):
            raise self._check.type_error(
                f"forward_node must have this class as its gradient_class; got {forward_node!r}"
            )
        count = len(forward_node._differentiable_sources())
        if self._check.integer("source_index", source_index) not in range(count):
            raise self._check.value_error(
                f"source_index must be from 0 to {count - 1}; got {source_index}"
            )
        super().__init__([gradient], label=forward_node.label)
        self.forward_node = forward_node
        self.source_index = int(source_index)

    def _parents(self) -> Iterable[Node]:
        return (*self.sources, self.forward_node)
