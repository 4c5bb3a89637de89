"""The nodes of MPSNNBinaryArithmeticNode's family."""

from collections.abc import Sequence
from typing import ClassVar, Unpack

import jax

from .._arithmetic import DEFAULTS, Add, Arithmetic, ArithmeticOptions, Divide, Multiply, Subtract
from .nodes import FilterNode, GradientFilterNode, Run, Source, Sources


class ArithmeticGradientNode(GradientFilterNode):
    """The gradient by the primary or the secondary source, with the forward node's settings."""

    @property
    def is_secondary_source_filter(self) -> bool:
        """Whether this is the gradient by the secondary source."""
        return self.source_index == 1


class AdditionGradientNode(ArithmeticGradientNode):
    """The gradient of an `AdditionNode` by one of its sources."""


class SubtractionGradientNode(ArithmeticGradientNode):
    """The gradient of a `SubtractionNode` by one of its sources."""


class MultiplicationGradientNode(ArithmeticGradientNode):
    """The gradient of a `MultiplicationNode` by one of its sources."""


class DivisionGradientNode(ArithmeticGradientNode):
    """The gradient of a `DivisionNode` by one of its sources."""


class BinaryArithmeticNode(FilterNode):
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
        **options: Unpack[ArithmeticOptions],
    ) -> None:
        if not hasattr(self, "_KERNEL"):
            raise self._check.type_error(
                "this is a base class; make an AdditionNode, a SubtractionNode, a "
                "MultiplicationNode or a DivisionNode"
            )
        sources = list(left) if isinstance(left, Sequence) else [left]
        sources += [] if right is None else [right]
        if len(sources) != 2:
            raise self._check.value_error(f"there must be two sources; got {len(sources)}")
        super().__init__(sources, label=label, stop_gradient=stop_gradient)
        self._kernel = self._KERNEL(**options)
        vars(self).update({name: getattr(self._kernel, name) for name in DEFAULTS})

    def _forward(self, run: Run[None]) -> tuple[jax.Array, None]:
        return run.on_backend(self._kernel)(*run.sources), None

    def _backward(
        self, run: Run[None], index: int, gradient: jax.Array, state: None
    ) -> tuple[jax.Array, None]:
        kernel = run.on_backend(self._kernel)
        return kernel.gradient(gradient, *run.sources, is_secondary_source_filter=index == 1), None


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
