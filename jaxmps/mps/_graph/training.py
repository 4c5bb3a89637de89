"""Builds the gradient nodes of a forward graph."""

from collections.abc import Callable, Sequence
from typing import overload

import jax

from ..._checks import Checker
from .arithmetic import AdditionNode
from .nodes import FilterNode, ImageNode, Source, as_image, topological_order
from .trainable import has_parameters

NodeHandler = Callable[[FilterNode, FilterNode | None, ImageNode, ImageNode], object]

_check = Checker("mps.training_graph")


@jax.tree_util.register_static
class TrainingGraph(Sequence[FilterNode]):
    """The last nodes of a backward pass. Pass it to a `Graph` as `training=`."""

    def __init__(self, ends: Sequence[FilterNode], gradients: dict[ImageNode, ImageNode]) -> None:
        self._ends, self._gradients = tuple(ends), gradients

    def __len__(self) -> int:
        return len(self._ends)

    @overload
    def __getitem__(self, index: int) -> FilterNode: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[FilterNode, ...]: ...

    def __getitem__(self, index: int | slice) -> FilterNode | tuple[FilterNode, ...]:
        return self._ends[index]

    def __repr__(self) -> str:
        return f"TrainingGraph({list(self._ends)})"

    def gradient_of(self, image: Source) -> ImageNode:
        """Returns the node that holds a forward image's gradient, summed over its consumers."""
        image = as_image(_check, "image", image)
        if image not in self._gradients:
            raise _check.value_error(
                f"no gradient reaches {image!r}: the loss does not depend on it, or only through "
                "an image with stop_gradient"
            )
        return self._gradients[image]


def build_training_graph(
    last: FilterNode, source_gradient: Source | None, handler: NodeHandler | None
) -> TrainingGraph:
    seed = as_image(_check, "source_gradient", last if source_gradient is None else source_gradient)
    start = last.sources[0] if last._STARTS_GRADIENT else last.result_image
    gradients = {} if start.stop_gradient or last.result_image.stop_gradient else {start: seed}
    made: list[FilterNode] = []

    def add(
        node: FilterNode, forward: FilterNode | None, image: ImageNode, incoming: ImageNode
    ) -> ImageNode:
        made.append(node)
        if handler is not None:
            handler(node, forward, image, incoming)
        return node.result_image

    # In reverse, every consumer of an image comes before its producer.
    for forward in reversed(topological_order([start])):
        if not isinstance(forward, FilterNode) or forward.result_image not in gradients:
            continue
        incoming = gradients[forward.result_image]
        pairs = list(zip(forward.gradient_filters(incoming), forward.sources, strict=False))
        unstopped = [(node, image) for node, image in pairs if not image.stop_gradient]
        # The parameters still need their gradients when no source does.
        if not unstopped and has_parameters(forward):
            add(pairs[0][0], forward, pairs[0][1], incoming)
        for node, image in unstopped:
            gradient = add(node, forward, image, incoming)
            if image in gradients:
                gradient = add(AdditionNode(gradients[image], gradient), None, image, gradient)
            gradients[image] = gradient

    consumed = {source for node in made for source in node.sources}
    return TrainingGraph([node for node in made if node.result_image not in consumed], gradients)
