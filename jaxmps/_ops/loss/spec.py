"""What describes a loss or a head: its static options, its arrays, and a head's blocks of rows."""

import dataclasses
import math
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.arrays import Tree, required, total
from ..._jax.pointwise import pointwise, product_or_zero, times
from ..._plan.device import ceil_div

SOFTMAX = "softmax_cross_entropy"
COSINE = "cosine_distance"

# Each kind, with the options that apply to it.
KINDS = {
    "mean_absolute_error": (),
    "mean_squared_error": (),
    SOFTMAX: ("channel_axis", "label_smoothing", "ignore_index"),
    "sigmoid_cross_entropy": ("label_smoothing",),
    "categorical_cross_entropy": (),
    "hinge": (),
    "huber": ("delta",),
    COSINE: ("channel_axis",),
    "log": ("epsilon",),
    "kl_divergence": (),
}

REDUCTIONS = ("none", "sum", "mean", "sum_by_nonzero_weights")

_T = TypeVar("_T")


class LossInputs(NamedTuple, Generic[_T]):
    predictions: _T
    labels: _T  # floats, or int32 class indices
    weights: _T | None = None  # of the terms' rank
    class_weights: _T | None = None  # of the predictions' rank; softmax only


class LossOutputs(NamedTuple, Generic[_T]):
    value: _T  # the terms, or their sum
    divisor: _T | None = None  # of a mean, if it depends on the data
    # Each position's log-sum-exp is the sum of these two. The maxima are a shift with no
    # derivative, and are kept separate so that the logarithms stay accurate.
    maxima: _T | None = None
    logarithms: _T | None = None
    # Each position's top class, and its logit before any cap, which has no derivative.
    tops: _T | None = None
    top_logits: _T | None = None
    terms: _T | None = None  # unweighted, if `HeadSpec.returns_terms`


class SoftmaxSaved(NamedTuple, Generic[_T]):
    """What the forward pass saves for each position. native/kernels/loss/class_loss.h says why."""

    maxima: _T
    other_exps: _T  # sum(exp(logits - maximum)) - 1
    masses: _T | None = None  # sum(labels * class_weights), if `LossSpec.has_masses`


# Only the code that builds a plan has buffers in these tuples. Elsewhere they hold arrays.
Inputs = LossInputs[jax.Array]
Outputs = LossOutputs[jax.Array]
Statistics = SoftmaxSaved[jax.Array]


def has_indices(inputs: Inputs) -> bool:
    return inputs.labels.dtype == np.int32


@dataclasses.dataclass(frozen=True)
class LossSpec:
    kind: str
    real: np.dtype
    summed: bool
    # What the divisor counts: the "terms" that are not ignored, or those with non-zero "weights".
    counts: str | None
    channel_axis: int
    smoothing: float
    ignore_index: int | None
    epsilon: float = 0.0
    delta: float = 0.0
    z_loss: float = 0.0
    soft_cap: float | None = None
    returns_logsumexp: bool = False
    returns_argmax: bool = False
    # The total number of classes, if the predictions are only a shard of them. An index outside the
    # shard is then not an error.
    all_classes: int | None = None
    # These two let `accelerate` match JAX's and optax's formulas. There a soft cap turns -inf into
    # -cap, and a class index out of range still has the log-sum-exp's gradient. The term of such an
    # index is undefined here, and the caller supplies it.
    caps_minus_infinity: bool = False
    allows_any_index: bool = False  # only without smoothing, class weights and `axis_name`
    # Whether a log-sum-exp near 0 may lose digits, as JAX's does. That saves plain JAX one sum.
    rounds_logsumexp: bool = False

    def has_masses(self, inputs: Inputs) -> bool:
        """Whether a position's labels, times the class weights, may sum to anything but 1."""
        is_shard = self.all_classes is not None
        return not has_indices(inputs) or inputs.class_weights is not None or is_shard

    def is_one_hot(self, inputs: Inputs) -> bool:
        """Whether the labels are plain class indices, for which the kernels have a fast path."""
        return has_indices(inputs) and self.smoothing == 0 and inputs.class_weights is None

    @property
    def capped_minus_infinity(self) -> float:
        return -self.soft_cap if self.soft_cap and self.caps_minus_infinity else -np.inf

    @property
    def checks_indices(self) -> bool:
        """Whether a class index out of range gives NaN."""
        return self.all_classes is None and not self.allows_any_index

    def smoothed_floor(self, classes: int) -> float:
        """What label smoothing adds to each class's label."""
        return self.smoothing / max(self.all_classes or classes, 1)

    def terms_shape(self, shape: tuple[_T, ...]) -> tuple[_T, ...]:
        if self.kind not in (SOFTMAX, COSINE):
            return shape
        return shape[: self.channel_axis] + shape[self.channel_axis + 1 :]


# Matmuls are fastest with a multiple of this many rows.
ROW_ALIGNMENT = 128

Precision = str | lax.Precision | lax.DotAlgorithmPreset | None


class MatmulGradients(NamedTuple):
    """The gradients that follow from dlogits, in the arithmetic's type."""

    hidden: jax.Array | None = None
    kernel: jax.Array | None = None
    bias: jax.Array | None = None


MATMUL_INPUTS = frozenset(MatmulGradients._fields)


class HeadRows(NamedTuple):
    """The arrays that have an entry for each position, which is one row of the logits."""

    hidden: jax.Array
    labels: jax.Array
    weights: jax.Array  # 0 in the rows that pad the last block
    cotangent: jax.Array | None = None
    logsumexp_cotangent: jax.Array | None = None
    square_cotangent: jax.Array | None = None  # of the log-sum-exp's square; needs the one above


class HeadInputs(NamedTuple):
    """`kernel`, `bias` and `class_weights` may have extra leading axes of size 1."""

    hidden: jax.Array  # (..., D)
    kernel: jax.Array  # the layer's weights, (D, classes)
    bias: jax.Array | None
    labels: jax.Array  # broadcasts to (...), as do the positions' weights
    weights: jax.Array | None
    class_weights: jax.Array | None
    # With `HeadSpec.returns_terms`, the sum also has these multiples of each position's
    # `LossOutputs.logarithms`, and of the square of its log-sum-exp. They have no derivatives.
    logarithm_weights: jax.Array | None = None
    square_weights: jax.Array | None = None

    @property
    def positions(self) -> tuple[int, ...]:
        return self.hidden.shape[:-1]

    @property
    def operand_dtype(self) -> np.dtype:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(self.hidden.dtype, self.kernel.dtype)

    def rows(self, real: np.dtype) -> HeadRows:
        weights = (
            jnp.ones((1,) * len(self.positions), real) if self.weights is None else self.weights
        )
        return HeadRows(self.hidden, self.labels, weights.astype(real))

    @property
    def of_loss(self) -> Inputs:
        """The inputs of the cross entropy. The logits are never whole, so they are only a shape."""
        logits = jax.ShapeDtypeStruct((*self.positions, self.kernel.shape[-1]), "float32")
        labels = jnp.broadcast_to(self.labels, self.positions)
        return LossInputs(cast(jax.Array, logits), labels, self.weights, self.class_weights)


class HeadMatmul(NamedTuple):
    """How a head computes its logits, `scale * (hidden @ kernel) + bias`."""

    precision: Precision  # of the matmuls, fixed when the call is traced
    logits_dtype: np.dtype
    # The type in which the gradients' matmuls take their operands. It is narrower than the logits'
    # only if a wider bias promoted those.
    gradient_dtype: np.dtype
    scale: float = 1.0
    # Whether the kernel is the transpose of an embedding table. The loop then holds it and its
    # gradient that way round, since XLA would have to copy both to transpose them.
    is_tied: bool = False


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    loss: LossSpec
    kept_axes: int  # how many leading axes of the positions the terms are not summed over
    matmul: HeadMatmul
    # For `accelerate`: the unweighted terms are returned beside their sum. As long as only the sum
    # is differentiated, the head still takes three matmuls.
    returns_terms: bool = False
    # The inputs whose gradients the forward pass computes, for a cotangent of 1.
    forward_gradients: frozenset[str] = frozenset()

    def block_loss(
        self, logits: jax.Array, rows: HeadRows, class_weights: jax.Array | None
    ) -> tuple[LossSpec, Inputs]:
        """The cross entropy of one block of logits, which gives each row's term and log-sum-exp."""
        axis = logits.ndim - 1
        spec = dataclasses.replace(
            self.loss, summed=False, counts=None, channel_axis=axis, returns_logsumexp=True
        )
        weights = None if class_weights is None else jnp.expand_dims(class_weights, range(axis))
        return spec, LossInputs(logits, rows.labels, rows.weights, weights)

    def rows(self, inputs: HeadInputs) -> HeadRows:
        rows = inputs.rows(self.loss.real)
        return rows._replace(weights=jnp.ones_like(rows.weights)) if self.returns_terms else rows

    def rows_with(self, inputs: HeadInputs, cotangents: Outputs) -> HeadRows:
        """Gives the rows their part of the outputs' cotangents."""
        rows, real = self.rows(inputs), self.loss.real
        of_sum = cotangents.value
        if of_sum is None:
            of_sum = jnp.zeros(inputs.positions[: self.kept_axes], real)
        of_sum = jnp.expand_dims(of_sum, range(self.kept_axes, len(inputs.positions)))
        if not self.returns_terms:
            return rows._replace(cotangent=of_sum, logsumexp_cotangent=cotangents.logarithms)

        def of_row(weights: jax.Array | None, own: jax.Array | None = None) -> jax.Array | None:
            through_sum = None if weights is None else product_or_zero(of_sum, weights)
            parts = [part for part in (through_sum, own) if part is not None]
            return total(parts) if parts else None

        return rows._replace(
            cotangent=of_row(inputs.rows(real).weights, cotangents.terms),
            logsumexp_cotangent=of_row(inputs.logarithm_weights, cotangents.logarithms),
            square_cotangent=of_row(inputs.square_weights),
        )

    def reduce(self, inputs: HeadInputs, per_row: Outputs) -> Outputs:
        terms = per_row.value
        if self.returns_terms:
            per_row = per_row._replace(terms=terms)
            logarithms = required(per_row.logarithms)
            squares = pointwise(jnp.square, required(per_row.maxima) + logarithms)
            weights = inputs.rows(self.loss.real).weights
            every = weights, inputs.logarithm_weights, inputs.square_weights
            pairs = zip(every, (terms, logarithms, squares), strict=True)
            terms = total([times(weight, x) for weight, x in pairs if weight is not None])
        if not self.loss.returns_logsumexp:
            per_row = per_row._replace(maxima=None, logarithms=None)
        return per_row._replace(value=terms.sum(range(self.kept_axes, terms.ndim)))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Flattens the positions, and cuts them into equal blocks of rows. The last is padded."""

    positions: tuple[int, ...]
    size: int  # in rows

    @classmethod
    def of_at_most(cls, most: int, positions: tuple[int, ...]) -> "Blocks":
        """Chooses the size so that the last block needs little padding."""
        rows = math.prod(positions)
        if not isinstance(rows, int):
            return cls(positions, most)
        if rows <= most:
            return cls(positions, max(rows, 1))
        size = ceil_div(rows, ceil_div(rows, most))
        return cls(positions, min(most, size + -size % ROW_ALIGNMENT))

    @property
    def count(self) -> int:
        return (math.prod(self.positions) + self.size - 1) // self.size

    def cut(self, tree: Tree) -> Tree:
        """Arrays whose first axes broadcast to the positions become (count, size, ...)."""
        rows = math.prod(self.positions)

        def cut_one(array: jax.Array) -> jax.Array:
            rest = array.shape[len(self.positions) :]
            flat = jnp.broadcast_to(array, self.positions + rest).reshape(rows, *rest)
            padding = [(0, self.count * self.size - rows, 0), *[(0, 0, 0)] * len(rest)]
            padded = lax.pad(flat, jnp.zeros_like(flat, shape=()), padding)
            return padded.reshape(self.count, self.size, *rest)

        return jax.tree.map(cut_one, tree)

    def join(self, tree: Tree) -> Tree:
        def join_one(array: jax.Array) -> jax.Array:
            rest = array.shape[2:]
            flat = array.reshape(self.count * self.size, *rest)[: math.prod(self.positions)]
            return flat.reshape(self.positions + rest)

        return jax.tree.map(join_one, tree)
