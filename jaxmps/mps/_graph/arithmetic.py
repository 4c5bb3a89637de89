"""The nodes of MPSNNBinaryArithmeticNode's family."""

from typing import ClassVar, Unpack

import jax

from .._arithmetic import DEFAULTS, Add, Arithmetic, ArithmeticOptions, Divide, Multiply, Subtract
from .nodes import FilterContext, FilterNode, GradientFilterNode, Source, Sources, as_list


class ArithmeticGradientNode(GradientFilterNode):
    """The gradient with respect to the primary or the secondary source of an arithmetic node."""

    @property
    def is_secondary_source_filter(self) -> bool:
        """Whether this is the gradient with respect to the secondary source."""
        return self.source_index == 1


class AdditionGradientNode(ArithmeticGradientNode):
    """The gradient of an `AdditionNode` with respect to one of its sources."""


class SubtractionGradientNode(ArithmeticGradientNode):
    """The gradient of a `SubtractionNode` with respect to one of its sources."""


class MultiplicationGradientNode(ArithmeticGradientNode):
    """The gradient of a `MultiplicationNode` with respect to one of its sources."""


class DivisionGradientNode(ArithmeticGradientNode):
    """The gradient of a `DivisionNode` with respect to one of its sources."""


class BinaryArithmeticNode(FilterNode[None, None]):
    """The base of the four arithmetic nodes.

    Args:
        left: The primary source, or a list of both.
        right: The secondary source.
        options: Those of `mps.Add`. Each can be read back as an attribute.
    """

    _KERNEL: ClassVar[type[Arithmetic]]

    def __init__(
        self,
        left: Sources,
        right: Source | None = None,
        *,
        label: str | None = None,
        stop_gradient: bool = False,
        backend: str | None = None,
        **options: Unpack[ArithmeticOptions],
    ) -> None:
        sources = as_list(left) + ([] if right is None else [right])
        if len(sources) != 2:
            raise self._check.value_error(f"there must be two sources; got {len(sources)}")
        super().__init__(sources, label=label, stop_gradient=stop_gradient)
        self._kernel = self._KERNEL(backend=backend, **options)
        vars(self).update({name: getattr(self._kernel, name) for name in DEFAULTS})

    def _forward(self, context: FilterContext[None]) -> tuple[jax.Array, None]:
        return context.on_backend(self._kernel)(*context.sources), None

    def _backward(
        self, context: FilterContext[None], index: int, gradient: jax.Array, state: None
    ) -> tuple[jax.Array, None]:
        kernel = context.on_backend(self._kernel)
        dx = kernel.gradient(gradient, *context.sources, is_secondary_source_filter=index == 1)
        return dx, None


class AdditionNode(BinaryArithmeticNode):
    """MPSNNAdditionNode. See `BinaryArithmeticNode` for the arguments."""

    gradient_class = AdditionGradientNode
    _KERNEL = Add


class SubtractionNode(BinaryArithmeticNode):
    """MPSNNSubtractionNode. See `BinaryArithmeticNode` for the arguments."""

    gradient_class = SubtractionGradientNode
    _KERNEL = Subtract


class MultiplicationNode(BinaryArithmeticNode):
    """MPSNNMultiplicationNode. See `BinaryArithmeticNode` for the arguments."""

    gradient_class = MultiplicationGradientNode
    _KERNEL = Multiply


class DivisionNode(BinaryArithmeticNode):
    """MPSNNDivisionNode. See `BinaryArithmeticNode` for the arguments."""

    gradient_class = DivisionGradientNode
    _KERNEL = Divide
