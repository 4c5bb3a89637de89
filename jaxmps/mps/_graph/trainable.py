"""The nodes that have a data source: the three norms, and any JAX function."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypedDict, TypeGuard, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from ..._ops.activation import Activation
from .._batch_norm import BatchNormalization, BatchNormalizationState
from .._image_norm import GroupNormalization, InstanceNormalization
from .._immutable import Value, copied
from .._norm_kernel import NormKernel, NormState
from .._protocol import NormalizationDataSource, checked_parameters, loaded, required
from .nodes import FilterNode, GradientFilterNode, Node, Run, Source, Sources, StateNode


class FilterOptions(TypedDict, total=False):
    """The keywords of every filter."""

    label: str | None
    stop_gradient: bool


class NormNodeOptions(FilterOptions, total=False):
    """The keywords of every norm's node."""

    training_style: str


class TrainableNode(FilterNode):
    """A filter whose kernel is made from a data source and updated by it.

    An update of "x" is the source's `update_x` and then the kernel's `reload_x`, or on the host
    `update_x_on_host` and then `reload_x_from_data_source`.
    """

    _NAME: ClassVar[str]  # stored in saved files, for a node without a label
    _TRAINS: ClassVar[str] = "gamma_and_beta"

    def __init__(
        self,
        sources: Sequence[Node],
        data_source: object,
        training_style: str,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(sources, **options)
        self.data_source: Any = data_source
        self.training_style = self._check.choice(
            "training_style", training_style, ("device", "host", "none")
        )
        self._own_label = self.label
        if self.label is None:
            self.label = getattr(data_source, "label", None)
        self.result_state: StateNode = StateNode()._made_by(self)

    def _new_kernel(self, data_source: Any, backend: str | None) -> "Kernel":
        raise NotImplementedError

    def _kernel_from(self, data_source: object, backend: str | None) -> "Kernel":
        kernel = self._new_kernel(data_source, backend)
        return kernel if self._own_label is None else kernel._with(label=self._own_label)

    def _updates(self, state: object) -> tuple[str, ...]:
        return (self._TRAINS,)

    def _reloaded_after_host_update(
        self, kernel: "Kernel", what: str, data_source: Any
    ) -> "Kernel":
        return kernel.reload_from_data_source(data_source)


def has_parameters(node: Node) -> TypeGuard[TrainableNode]:
    return isinstance(node, TrainableNode) and node.data_source is not None


class _NormNode(TrainableNode):
    def __init__(
        self,
        source: Source,
        data_source: NormalizationDataSource,
        *,
        training_style: str = "device",
        label: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        """
        Args:
            training_style: Which of the data source's updates `Graph.train_step` calls: "device",
                "host" or "none".
            label: Overrides the data source's.
        """
        super().__init__(
            [source], data_source, training_style, label=label, stop_gradient=stop_gradient
        )


class _ImageNormNode(_NormNode):
    def _forward(
        self, run: Run[InstanceNormalization | GroupNormalization]
    ) -> tuple[jax.Array, NormState]:
        return run.kernel(*run.sources)

    def _backward(
        self,
        run: Run[InstanceNormalization | GroupNormalization],
        index: int,
        gradient: jax.Array,
        state: Any,
    ) -> tuple[jax.Array, NormState]:
        return run.kernel.gradient(gradient, run.sources[0], state)


class InstanceNormalizationGradientNode(GradientFilterNode):
    """The gradient of an `InstanceNormalizationNode`, and of its parameters."""


class InstanceNormalizationNode(_ImageNormNode):
    """MPSCNNInstanceNormalizationNode."""

    gradient_class = InstanceNormalizationGradientNode
    _NAME = "instance_normalization"

    def _new_kernel(
        self, data_source: NormalizationDataSource, backend: str | None
    ) -> InstanceNormalization:
        return InstanceNormalization(data_source, backend=backend)


class GroupNormalizationGradientNode(GradientFilterNode):
    """The gradient of a `GroupNormalizationNode`, and of its parameters."""


class GroupNormalizationNode(_ImageNormNode):
    """MPSCNNGroupNormalizationNode."""

    gradient_class = GroupNormalizationGradientNode
    _NAME = "group_normalization"

    def _new_kernel(
        self, data_source: NormalizationDataSource, backend: str | None
    ) -> GroupNormalization:
        return GroupNormalization(data_source, backend=backend)


class BatchNormalizationGradientNode(GradientFilterNode):
    """Runs `statistics_gradient` over the whole batch, and then `gradient`."""


class BatchNormalizationNode(_NormNode):
    """MPSCNNBatchNormalizationNode.

    Args:
        calculate_statistics: "always" normalises by the batch's statistics, and "never" by the data
            source's. "automatic" takes the batch's if the node's gradient or its state is used.
        activation: The fused neuron, as in `jaxmps.batch_norm`.
        options: `training_style`, `label` and `stop_gradient`, as for the other norms.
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
        # Quoted, so that the interface's record finds the defaults in the base class.
        **options: "Unpack[NormNodeOptions]",
    ) -> None:
        super().__init__(source, data_source, **options)
        self.calculate_statistics = self._check.choice(
            "calculate_statistics", calculate_statistics, ("automatic", "always", "never")
        )
        self.activation = activation

    def _new_kernel(
        self, data_source: NormalizationDataSource, backend: str | None
    ) -> BatchNormalization:
        return BatchNormalization(data_source, activation=self.activation, backend=backend)

    def _updates(self, state: object) -> tuple[str, ...]:
        # The count is 0 for fixed statistics, and for an empty batch, which a user's data source
        # could not tell from one of zeros. It is known here, even while the step is traced.
        assert isinstance(state, BatchNormalizationState)
        return super()._updates(state) + (("mean_and_variance",) if state._count else ())

    def _reloaded_after_host_update(
        self, kernel: "Kernel", what: str, data_source: object
    ) -> "Kernel":
        return getattr(kernel, f"reload_{what}_from_data_source")(data_source)

    def _forward(self, run: Run[BatchNormalization]) -> tuple[jax.Array, BatchNormalizationState]:
        kernel, (x,) = run.kernel, run.sources
        measures = {"always": True, "never": False, "automatic": run.state_is_used}
        if measures[self.calculate_statistics]:
            state = kernel.statistics(x, kernel.result_state())
        else:
            state = kernel._fixed_state(x)
        return kernel(x, state), state

    def _backward(
        self,
        run: Run[BatchNormalization],
        index: int,
        gradient: jax.Array,
        state: BatchNormalizationState,
    ) -> tuple[jax.Array, BatchNormalizationState]:
        kernel, (x,) = run.kernel, run.sources
        state = kernel.statistics_gradient(gradient, x, state)
        return kernel.gradient(gradient, x, state), state


class FunctionKernel(Value):
    """The parameters that a graph gives a `FunctionNode`'s function."""

    _STATIC = ("label",)

    def __init__(self, data_source: object) -> None:
        with loaded(self._check, data_source):
            parameters = required(self._check, data_source, "parameters")
            self.parameters = checked_parameters(self._check, parameters)
            self.label = getattr(data_source, "label", None)

    def reload_parameters(self, parameters: object) -> Self:
        """The kernel with the parameters of a device update. None changes nothing."""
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
        """The kernel with the source's parameters, as after a host update."""
        return self.reload_parameters(FunctionKernel(data_source).parameters)


Kernel = NormKernel | FunctionKernel


class FunctionState(Value):
    """A `FunctionNode`'s parameters, and their gradient over the batch or None."""

    def __init__(self, parameters: Any, gradient_for_parameters: Any = None) -> None:
        self.parameters = parameters
        self.gradient_for_parameters = gradient_for_parameters

    def _plus_gradients_of(self, other: Self) -> Self:
        both = self.gradient_for_parameters, other.gradient_for_parameters
        return self._with(gradient_for_parameters=jax.tree.map(jnp.add, *both))


class FunctionGradientNode(GradientFilterNode):
    """The gradient of a `FunctionNode`, and of its parameters."""


class FunctionNode(TrainableNode):
    """Any JAX function as a node, such as a convolution. Its gradient comes from `jax.vjp`.

    Args:
        sources: An image node, or a list of them.
        function: `function(*images)`, or with a data source `function(parameters, *images)`.
            Returns one float array.
        data_source: A `FunctionDataSource`, or an object of yours with its `parameters` and update.
        training_style: "device", "host" or "none".
    """

    gradient_class = FunctionGradientNode
    _NAME = "function"
    _TRAINS = "parameters"

    def __init__(
        self,
        sources: Sources,
        function: Callable[..., jax.Array],
        data_source: object = None,
        *,
        training_style: str = "device",
        label: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        if not callable(function):
            raise self._check.type_error(f"function must be callable; got {function!r}")
        sources = sources if isinstance(sources, Sequence) else [sources]
        if not sources:
            raise self._check.value_error("there must be at least one source; got none")
        super().__init__(
            sources, data_source, training_style, label=label, stop_gradient=stop_gradient
        )
        self.function = function

    def _new_kernel(self, data_source: object, backend: str | None) -> FunctionKernel:
        return FunctionKernel(data_source)

    def _call(self, parameters: object, images: Sequence[jax.Array]) -> jax.Array:
        arguments = images if self.data_source is None else (parameters, *images)
        result = self.function(*arguments)
        if not isinstance(result, jax.Array) or not jnp.issubdtype(result.dtype, jnp.floating):
            raise self._check.type_error(
                "function must return one float array; got "
                f"{getattr(result, 'dtype', type(result).__name__)}"
            )
        return result

    def _forward(self, run: Run[FunctionKernel | None]) -> tuple[jax.Array, FunctionState]:
        parameters = None if run.kernel is None else run.kernel.parameters
        return self._call(parameters, run.sources), FunctionState(parameters)

    def _backward(
        self, run: Run[FunctionKernel | None], index: int, gradient: jax.Array, state: FunctionState
    ) -> tuple[jax.Array, FunctionState]:
        # XLA merges this forward pass with the first, and the passes of sibling gradient nodes.
        result, pullback = jax.vjp(self._call, state.parameters, run.sources)
        if gradient.shape != result.shape:
            raise self._check.value_error(
                f"the gradient must have the result's shape, {result.shape}; got {gradient.shape}"
            )
        of_parameters, of_images = pullback(gradient.astype(result.dtype))
        found = of_images[index]
        if found.dtype == jax.dtypes.float0:  # the source holds integers
            found = jnp.zeros(found.shape, jnp.float32)
        return found, FunctionState(state.parameters, of_parameters)
