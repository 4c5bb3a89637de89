"""`linear_cross_entropy`: a language model's output layer, or *head*, with its loss."""

import dataclasses
import functools
from collections.abc import Hashable, Set
from typing import Literal, Self, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..._checks import Checker
from ..._jax.derivatives import apply
from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split, complete
from ..._jax.pointwise import times
from ..._jax.sharding import names_in, sharded_like, spec_of, without
from . import arguments
from .api import bad_indices
from .head_loop import run_blocks
from .reference import counted, over_classes
from .spec import (
    MATMUL_INPUTS,
    SOFTMAX,
    Blocks,
    HeadInputs,
    HeadMatmul,
    HeadRows,
    HeadSpec,
    Inputs,
    LossOutputs,
    LossSpec,
    MatmulGradients,
    Outputs,
)

_REFERENCE_BLOCK_ROWS = 512
_PER_CLASS = {"kernel", "bias", "class_weights"}


def _reference_outputs(spec: HeadSpec, inputs: HeadInputs) -> Outputs:
    real, matmul = spec.loss.real, spec.matmul
    dtype = matmul.logits_dtype
    # The parameters are widened outside the loop, so that their gradients are summed in that type.
    layer_weights = inputs.kernel.astype(real).reshape(inputs.kernel.shape[-2:])
    bias, class_weights = jax.tree.map(
        lambda vector: vector.astype(real).ravel(), (inputs.bias, inputs.class_weights)
    )

    def rounded(exact: jax.Array) -> jax.Array:
        """Rounds to the logits' type. Derivatives stay unrounded, or small ones could underflow."""
        if dtype == real:
            return exact
        error = lax.stop_gradient(exact.astype(dtype).astype(real) - exact)
        return exact + jnp.where(jnp.isnan(error), 0, error)

    @jax.checkpoint
    def block(rows: HeadRows) -> Outputs:
        product = jnp.dot(rows.hidden.astype(real), layer_weights, precision=matmul.precision)
        logits = rounded(product * matmul.scale)
        if bias is not None:
            logits = rounded(logits + rounded(bias)[None])
        return over_classes(*spec.block_loss(logits, rows, class_weights))[0]

    blocks = Blocks.of_at_most(_REFERENCE_BLOCK_ROWS, inputs.positions)
    return spec.reduce(inputs, blocks.join(lax.map(block, blocks.cut(spec.rows(inputs)))))


@dataclasses.dataclass(frozen=True)
class HeadOperation(Operation[HeadInputs, Outputs, MatmulGradients]):
    """For a scalar loss, the forward pass computes and saves the gradients, and the backward pass
    only multiplies them by the cotangent. For any other output it loops over the blocks again.
    """

    name = "linear_cross_entropy"
    IS_COMPOSITE = True

    spec: HeadSpec

    def is_linear_in(self, names: Set[str]) -> bool:
        return len(names) == 1 and names <= {"weights", "class_weights"}

    def fold_vmap_axis(self, item: HeadInputs, unmapped: Set[str]) -> Self | None:
        """Folding lets the examples under a vmap share one gradient of the layer's weights."""
        mapped = {name for name, x in item._asdict().items() if x is not None} - unmapped
        if self.spec.forward_gradients or "hidden" in unmapped or mapped & _PER_CLASS:
            return None
        return type(self)(dataclasses.replace(self.spec, kept_axes=self.spec.kept_axes + 1))

    def for_gradients(self, names: Set[str]) -> Self:
        if self.spec.kept_axes:
            return self
        return type(self)(
            dataclasses.replace(self.spec, forward_gradients=MATMUL_INPUTS & {*names})
        )

    def partition(self, inputs: HeadInputs) -> Partition:
        """The layer's weights stay sharded only by class, over axes that the rows leave free."""
        positions = spec_of(inputs.hidden)[:-1]
        (classes,) = without(spec_of(inputs.kernel)[-1:], names_in(positions))

        def per_class(array: jax.Array | None) -> Split:
            return Split() if array is None else Split(*[()] * (array.ndim - 1), classes)

        rows = Split(*positions)
        saved = MatmulGradients._make([rows, per_class(inputs.kernel), per_class(inputs.bias)])
        class_weights = per_class(inputs.class_weights)
        of_inputs = HeadInputs._make([*saved, rows, rows, class_weights, rows, rows])
        # These gradients come from the reference, which needs all the classes.
        plain = frozenset(["weights", "class_weights"] if classes else [])
        return Partition(of_inputs, rows, saved, classes, plain_gradients=plain)

    def causes_of_nan(self, inputs: HeadInputs) -> list[str]:
        loss = dataclasses.replace(self.spec.loss, channel_axis=len(inputs.positions))
        return bad_indices(loss, inputs.of_loss) or super().causes_of_nan(inputs)

    def resume(self, inputs: HeadInputs, saved: MatmulGradients) -> Outputs:
        return _reference_outputs(self.spec, inputs)

    def _reference_gradients(
        self, inputs: HeadInputs, cotangent: jax.Array, names: Set[str]
    ) -> Gradients:
        def value(varied: dict[str, jax.Array]) -> jax.Array:
            return _reference_outputs(self.spec, inputs._replace(**varied)).value

        if not names:
            return {}
        return jax.vjp(value, {name: getattr(inputs, name) for name in names})[1](cotangent)[0]

    def reference(self, inputs: HeadInputs) -> tuple[Outputs, MatmulGradients]:
        outputs = _reference_outputs(self.spec, inputs)
        ones, real = jnp.ones_like(outputs.value), self.spec.loss.real
        found = self._reference_gradients(inputs, ones, self.spec.forward_gradients)
        return outputs, MatmulGradients(**{name: x.astype(real) for name, x in found.items()})

    def forward(
        self, target: Target, inputs: HeadInputs, save: bool
    ) -> tuple[Outputs, MatmulGradients]:
        spec = self.spec
        wanted = spec.forward_gradients if save else frozenset()
        one = LossOutputs(jnp.ones((), spec.loss.real))
        rows = spec.rows_with(inputs, one) if wanted else spec.rows(inputs)
        outputs, gradients = run_blocks(target, spec, inputs, rows, wanted)
        return spec.reduce(inputs, outputs), MatmulGradients(**gradients)

    def backward(
        self,
        target: Target,
        inputs: HeadInputs,
        saved: MatmulGradients,
        cotangents: Outputs,
        wanted: Set[str],
    ) -> Gradients:
        cotangent = cotangents.value
        if cotangent is None:
            cotangent = jnp.zeros(inputs.positions[: self.spec.kept_axes], self.spec.loss.real)
        from_matmuls = wanted & MATMUL_INPUTS
        is_scalar = cotangents.logarithms is None and cotangents.terms is None
        is_saved = is_scalar and from_matmuls <= self.spec.forward_gradients
        # A set's order differs between processes, which must all trace the same program.
        names = sorted(from_matmuls)
        if is_saved:
            found = {name: times(cotangent, getattr(saved, name)) for name in names}
        else:
            rows = self.spec.rows_with(inputs, cotangents)
            found = (
                run_blocks(target, self.spec, inputs, rows, from_matmuls)[1] if from_matmuls else {}
            )
        # The gradients of `weights` and `class_weights` are seldom wanted, and take another loop.
        found |= self._reference_gradients(inputs, cotangent, wanted - MATMUL_INPUTS)
        return found | {name: complete(found[name]) for name in names if is_saved}


def _weights_of_mean(loss: LossSpec, inputs: HeadInputs) -> jax.Array:
    """Divides the weights by the mean's divisor, which saves dividing the large gradients later."""
    counts = counted(loss, inputs.of_loss) if loss.counts else jnp.ones(inputs.positions, bool)
    divisor = jnp.maximum(counts.sum(dtype=loss.real), 1)
    return inputs.rows(loss.real).weights / divisor


@functools.partial(jax.jit, static_argnums=(0, 1))
def _parsed_head(
    call: arguments.LossCall, matmul: HeadMatmul, inputs: HeadInputs
) -> arguments.LossResult:
    def run(loss: LossSpec, of_loss: Inputs) -> Outputs:
        local = inputs._replace(labels=of_loss.labels, weights=of_loss.weights)
        if loss.summed and call.reduction != "sum":
            local = local._replace(weights=_weights_of_mean(loss, local))
        spec = HeadSpec(loss, 0 if loss.summed else len(local.positions), matmul)
        outputs = apply(HeadOperation(spec), local, call.backend)
        return outputs._replace(divisor=jnp.ones((), loss.real))

    labels, weights = sharded_like((inputs.labels, inputs.weights), inputs.hidden)
    return call.evaluate(run, inputs._replace(labels=labels, weights=weights).of_loss)


def _linear_layer(
    check: Checker, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    hidden, kernel = check.floating("hidden", hidden), check.floating("kernel", kernel)
    if hidden.ndim == 0:
        raise check.value_error("hidden must have at least 1 axis; got a scalar")
    width = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[0] != width:
        advice = ". For an embedding table, pass its transpose" * (kernel.shape[1:] == (width,))
        raise check.value_error(
            f"kernel must have shape ({width}, classes), for hidden of shape {hidden.shape}; got "
            f"shape {kernel.shape}{advice}"
        )
    if bias is None:
        return hidden, kernel, None
    bias = check.floating("bias", bias)
    if bias.shape != kernel.shape[1:]:
        raise check.value_error(
            f"bias must have shape {kernel.shape[1:]}, one per class; got shape {bias.shape}"
        )
    return hidden, kernel, bias


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: Literal[False] = ...,
    return_argmax: Literal[False] = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> jax.Array: ...


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: Literal[True],
    return_argmax: Literal[False] = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: Literal[False] = ...,
    return_argmax: Literal[True],
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: Literal[True],
    return_argmax: Literal[True],
    **options: Unpack[arguments.EntropyOptions],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    return_logsumexp: bool = ...,
    return_argmax: bool = ...,
    **options: Unpack[arguments.EntropyOptions],
) -> arguments.LossResult: ...


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    return_logsumexp: bool = False,
    return_argmax: bool = False,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """`cross_entropy(hidden @ kernel + bias, labels)`, without ever holding all the logits.

    The logits are computed one block of rows at a time. With a scalar result, the forward pass also
    computes each block's gradients, so no matmul runs twice. The keywords and the results are those
    of `cross_entropy`.

    Args:
        hidden: Of shape (..., D).
        kernel: The layer's weights, of shape (D, classes); for a tied head, the embedding's
            transpose. The logits have the promoted type of hidden and kernel, so cast both to
            bfloat16 for fast matmuls. The gradient is summed in at least float32 either way.
        labels: Integer class indices, of shape (...).
        bias: Of shape (classes,). It is rounded to the logits' type.
    """
    check = Checker("linear_cross_entropy")
    hidden, kernel, bias = _linear_layer(check, hidden, kernel, bias)
    shape = (*hidden.shape[:-1], kernel.shape[1])
    axis = arguments.class_axis(check, "kernel", -1, shape)
    indices = check.data("labels", labels)
    if indices.shape != shape[:-1] or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise check.value_error(
            f"labels must be integer class indices of shape {shape[:-1]}; got {indices.dtype} of "
            f"shape {indices.shape}"
        )
    weighting = arguments.parse_weights(check, weights, class_weights, axis_name, shape, axis)
    inputs = HeadInputs(hidden, kernel, bias, arguments.as_int32(indices), *weighting)
    spec = arguments.parse_spec(
        check, SOFTMAX, inputs, axis, reduction, label_smoothing, ignore_index
    )
    options = reduction, z_loss, soft_cap, return_logsumexp, return_argmax, axis_name, backend
    call = arguments.parse_entropy(check, spec, shape[axis], *options)
    inputs = arguments.narrowed(spec.real, inputs)
    matmul = HeadMatmul(
        jax.default_matmul_precision.value, inputs.operand_dtype, inputs.operand_dtype
    )
    return _parsed_head(call, matmul, inputs)
