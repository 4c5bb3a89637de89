"""The nodes that have a data source: the three norms, and any JAX function."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._ops.activation import Activation, plain_activation
from .._batch_norm import BatchNormalization, BatchNormalizationState
from .._data_sources import FunctionState
from .._image_norm import GroupNormalization, ImageNormKernel, InstanceNormalization
from .._immutable import ArrayTree, ImmutablePytree, checked_gradient, copied
from .._norm_kernel import NormKernel, NormState
from .._protocol import (
    HasParameters,
    NormalizationDataSource,
    Parameters,
    checked_parameters,
    loaded,
    required_attribute,
)
from .nodes import (
    FilterContext,
    FilterNode,
    GradientFilterNode,
    Node,
    Source,
    Sources,
    StateNode,
    as_list,
)


class FunctionKernel(ImmutablePytree, Generic[Parameters]):
    """The parameters that a graph passes to a `FunctionNode`'s function."""

    _STATIC = ("label",)

    parameters: Parameters

    def __init__(self, data_source: object) -> None:
        with loaded(self._check, data_source):
            parameters = required_attribute(self._check, data_source, "parameters")
            vars(self)["parameters"] = checked_parameters(self._check, parameters)
            self.label = getattr(data_source, "label", None)

    def reload_parameters(self, parameters: Parameters | None) -> Self:
        """Returns the kernel with the result of a device update. None changes nothing."""
        if parameters is None:
            return self
        old, new = (jax.tree.map(np.shape, tree) for tree in (self.parameters, parameters))
        if new != old:
            raise self._check.value_error(f"the parameters must keep the shapes {old}; got {new}")

        def cast(old: jax.Array, new: object) -> jax.Array:
            own = new if isinstance(new, jax.Array) else copied(self._check, "a parameter", new)
            return jnp.asarray(own, old.dtype)

        return self._with(parameters=jax.tree.map(cast, self.parameters, parameters))

    def reload_from_data_source(self, data_source: object) -> Self:
        """Returns the kernel with the source's parameters. Use it after a host update."""
        return self.reload_parameters(FunctionKernel(data_source).parameters)


Kernel = NormKernel | FunctionKernel

_Source = TypeVar("_Source")
_Kernel = TypeVar("_Kernel")
_State = TypeVar("_State")


class TrainableNode(FilterNode[_Kernel, _State], Generic[_Kernel, _State, _Source]):
    """A filter whose kernel is made from a data source and updated by it.

    To update "x", a graph calls the source's `update_x` and then the kernel's `reload_x`. On the
    host it calls `update_x_on_host`, and then reloads the kernel from the source.
    """

    _NAME: ClassVar[str]  # the key of a node without a label, which saved files store
    _UPDATE: ClassVar[str] = "gamma_and_beta"

    def _set_data_source(self, data_source: _Source, training_style: str) -> None:
        self.data_source = data_source
        styles = ("device", "host", "none")
        self.training_style = self._check.choice("training_style", training_style, styles)
        self._own_label = self.label
        if self.label is None:
            self.label = getattr(data_source, "label", None)
        self.result_state: StateNode = StateNode()._produced_by(self)

    def _new_kernel(self, data_source: _Source, backend: str | None) -> Kernel:
        raise NotImplementedError

    def _labelled_kernel(self, data_source: _Source, backend: str | None) -> Kernel:
        kernel = self._new_kernel(data_source, backend)
        return kernel if self._own_label is None else kernel._with(label=self._own_label)

    def _updates(self, state: _State) -> tuple[str, ...]:
        """The names of the updates to run after a step that produced `state`."""
        return (self._UPDATE,)


def has_parameters(node: Node) -> TypeGuard[TrainableNode]:
    return isinstance(node, TrainableNode) and node.data_source is not None


class _NormNode(TrainableNode[_Kernel, _State, NormalizationDataSource]):
    def _validate(self) -> None:
        if self.data_source is None:
            raise self._check.type_error("data_source must be a norm's data source; got None")


class _ImageNormNode(_NormNode[ImageNormKernel, NormState]):
    _KERNEL: ClassVar[type[ImageNormKernel]]

    def __init__(
        self,
        source: Source,
        data_source: NormalizationDataSource,
        *,
        training_style: str = "device",
        label: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        """These norms fuse no activation. Apply one with a `FunctionNode`.

        Args:
            training_style: Which of the data source's updates `Graph.train_step` calls: "device",
                "host" or "none".
            label: Overrides the data source's.
        """
        super().__init__([source], label=label, stop_gradient=stop_gradient)
        self._set_data_source(data_source, training_style)

    def _new_kernel(self, data_source: NormalizationDataSource, backend: str | None) -> Kernel:
        return self._KERNEL(data_source, backend=backend)

    def _forward(self, context: FilterContext[ImageNormKernel]) -> tuple[jax.Array, NormState]:
        return context.kernel(*context.sources)

    def _backward(
        self, context: FilterContext, index: int, gradient: jax.Array, state: NormState
    ) -> tuple[jax.Array, NormState]:
        return context.kernel.gradient(gradient, *context.sources, state)


class InstanceNormalizationGradientNode(GradientFilterNode):
    """The gradient of an `InstanceNormalizationNode`, and of its parameters."""


class InstanceNormalizationNode(_ImageNormNode):
    """MPSCNNInstanceNormalizationNode."""

    gradient_class = InstanceNormalizationGradientNode
    _NAME = "instance_normalization"
    _KERNEL = InstanceNormalization


class GroupNormalizationGradientNode(GradientFilterNode):
    """The gradient of a `GroupNormalizationNode`, and of its parameters."""


class GroupNormalizationNode(_ImageNormNode):
    """MPSCNNGroupNormalizationNode."""

    gradient_class = GroupNormalizationGradientNode
    _NAME = "group_normalization"
    _KERNEL = GroupNormalization


class BatchNormalizationGradientNode(GradientFilterNode):
    """Runs `statistics_gradient` over the whole batch, and then `gradient`."""


class BatchNormalizationNode(_NormNode[BatchNormalization, BatchNormalizationState]):
    """MPSCNNBatchNormalizationNode.

    Args:
        calculate_statistics: "always" uses the batch's statistics, and "never" the data source's.
            "automatic" uses the batch's if the graph needs the node's gradient or its state.
        activation: The fused activation, as in `jaxmps.batch_norm`.
        training_style: "device", "host" or "none".
    """

    gradient_class = BatchNormalizationGradientNode
    _NAME = "batch_normalization"

    def __init__(
        self,
        source: Source,
        data_source: NormalizationDataSource,
        *,
        calculate_statistics: str = "automatic",
        activation: Activation = None,
        training_style: str = "device",
        label: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        super().__init__([source], label=label, stop_gradient=stop_gradient)
        self._set_data_source(data_source, training_style)
        self.calculate_statistics = self._check.choice(
            "calculate_statistics", calculate_statistics, ("automatic", "always", "never")
        )
        plain_activation(self._check, activation)  # raises now, and not when a graph is built
        self.activation = activation

    def _new_kernel(self, data_source: NormalizationDataSource, backend: str | None) -> Kernel:
        return BatchNormalization(data_source, activation=self.activation, backend=backend)

    def _updates(self, state: BatchNormalizationState) -> tuple[str, ...]:
        # The count is static here, even under jit. It is 0 for fixed statistics and for an empty
        # batch, which a user's data source could not distinguish from a batch of zeros.
        return super()._updates(state) + (("mean_and_variance",) if state._count else ())

    def _forward(self, context: FilterContext) -> tuple[jax.Array, BatchNormalizationState]:
        kernel, (x,) = context.kernel, context.sources
        uses_batch = {"always": True, "never": False, "automatic": context.state_is_used}
        if uses_batch[self.calculate_statistics]:
            state = kernel.statistics(x, kernel.result_state())
        else:
            state = kernel._fixed_state(x)
        return kernel(x, state), state

    def _backward(
        self,
        context: FilterContext,
        index: int,
        gradient: jax.Array,
        state: BatchNormalizationState,
    ) -> tuple[jax.Array, BatchNormalizationState]:
        kernel, (x,) = context.kernel, context.sources
        state = kernel.statistics_gradient(gradient, x, state)
        return kernel.gradient(gradient, x, state), state


class FunctionGradientNode(GradientFilterNode):
    """The gradient of a `FunctionNode`, and of its parameters."""


class FunctionNode(TrainableNode[FunctionKernel | None, FunctionState, HasParameters | None]):
    """Any JAX function as a node, such as a convolution. Its gradient comes from `jax.vjp`.

    Args:
        sources: An image node, or a list of them.
        function: `function(*images)`, or with a data source `function(parameters, *images)`.
            Returns one float array.
        data_source: A `FunctionDataSource`, or your own object with the same members.
        training_style: "device", "host" or "none".
    """

    gradient_class = FunctionGradientNode
    _NAME = "function"
    _UPDATE = "parameters"

    def __init__(
        self,
        sources: Sources,
        function: Callable[..., jax.Array],
        data_source: HasParameters | None = None,
        *,
        training_style: str = "device",
        label: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        if not callable(function):
            raise self._check.type_error(f"function must be callable; got {function!r}")
        if not as_list(sources):
            raise self._check.value_error("there must be at least one source; got none")
        super().__init__(as_list(sources), label=label, stop_gradient=stop_gradient)
        self._set_data_source(data_source, training_style)
        self.function = function

    def _new_kernel(self, data_source: object, backend: str | None) -> FunctionKernel:
        return FunctionKernel(data_source)

    def _call(self, parameters: ArrayTree, images: Sequence[jax.Array]) -> jax.Array:
        arguments = images if self.data_source is None else (parameters, *images)
        result = self.function(*arguments)
        if not isinstance(result, jax.Array) or not jnp.issubdtype(result.dtype, jnp.floating):
            raise self._check.type_error(
                "function must return one float array; got "
                f"{getattr(result, 'dtype', type(result).__name__)}"
            )
        return result

    def _forward(self, context: FilterContext) -> tuple[jax.Array, FunctionState]:
        parameters = None if context.kernel is None else context.kernel.parameters
        return self._call(parameters, context.sources), FunctionState(parameters)

    def _backward(
        self, context: FilterContext, index: int, gradient: jax.Array, state: FunctionState
    ) -> tuple[jax.Array, FunctionState]:
        # This repeats the forward pass for each source, but XLA's CSE merges the copies.
        result, pullback = jax.vjp(self._call, state.parameters, context.sources)
        gradient = checked_gradient(self._check, gradient, result.shape, "result")
        dparameters, dimages = pullback(gradient.astype(result.dtype))
        dimage = dimages[index]
        if dimage.dtype == jax.dtypes.float0:  # the source holds integers
            dimage = jnp.zeros(dimage.shape, jnp.float32)
        return dimage, FunctionState(state.parameters, dparameters)
