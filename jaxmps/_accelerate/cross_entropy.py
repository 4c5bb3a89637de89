"""The patterns of softmax cross entropy, and the call that replaces them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._backends.choice import requested_backend
from .._ops.loss.api import parsed_loss
from .._ops.loss.arguments import LossCall, as_int32
from .._ops.loss.class_shards import keeps_any_split
from .._ops.loss.spec import SOFTMAX, LossInputs, LossSpec
from .graph import Arrays, JaxprNode, JaxprValue
from .patterns import Match, Pattern, Use, either, label, matches
from .sites import Operand, Property, Site, arithmetic_type, described, nodes_between
from .views import Access, Axes, Chain, Digit, is_float, row_major, size_of

# A formula reduces over the classes several times. This unused counter stands for all of those.
_CLASS = 2**62


def _pick(x: Array, indices: Array) -> Array:
    """The program wraps negative indices before this gather, and that step is not replaced."""
    return jnp.take_along_axis(x, indices[:, None], -1, wrap_negative_indices=False)[:, 0]


def _maximum(x: Array) -> Array:
    return jnp.max(x, -1, initial=-jnp.inf)


def _logsumexp(x: Array) -> Array:
    maximum = _maximum(x)
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(maximum), maximum, 0))
    return jnp.log(jnp.abs(jnp.exp(x - shift[:, None]).sum(-1))) + shift


def _log_softmax(x: Array) -> Array:
    shifted = x - lax.stop_gradient(_maximum(x)[:, None])
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


def _by_indices(x: Array, indices: Array) -> Array:
    return _logsumexp(x) - _pick(x, indices)


def _log_likelihood_by_indices(x: Array, indices: Array) -> Array:
    return _pick(_log_softmax(x), indices)


def _log_likelihood(x: Array, labels: Array) -> Array:
    products = labels * _log_softmax(x)
    return either(products, label("masked", jnp.where(labels != 0, products, 0))).sum(-1)


def _one_hot(indices: Array) -> Array:
    return (indices[:, None] == lax.broadcasted_iota(indices.dtype, (1, 3), 1)).astype("float64")


# Each pattern and its sign, keyed by its last operation.
_FORMULAS: dict[str, tuple[Pattern, int]] = {
    "sub": (_by_indices, 1),
    "gather": (_log_likelihood_by_indices, -1),
    "reduce_sum": (_log_likelihood, -1),
}


class _SafeIndices(NamedTuple):
    """Class indices that are safe for the kernels, with corrections for those out of range."""

    indices: Array
    has_gradient: Array | None  # None if every position has one
    nan_or_zero: Array  # added to the losses, to give NaN where an index is out of range


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSite(Site):
    replacement = "jaxmps.cross_entropy"
    supported = frozenset({Property.FLOAT64, Property.MORE_VARYING})

    losses: JaxprValue  # unreduced, one for each position
    logits: Chain
    labels: Chain
    classes: Digit
    sign: int
    is_one_hot: bool = False  # then an index out of range gives 0, and not NaN
    masks_labels: bool = False  # whether a dense label of 0 has a gradient of 0

    @property
    def is_dense(self) -> bool:
        return is_float(self.labels[0].value)

    @property
    def channel_axis(self) -> int:
        """The axis at which the program's logits have their classes."""
        digits = self.logits[0].digits
        before = size_of(digits[: digits.index(self.classes)])
        shape = self.losses.shape
        fits = (axis for axis in range(len(shape) + 1) if math.prod(shape[:axis]) == before)
        return max(fits, default=len(shape))

    @property
    def _axes(self) -> Axes:
        positions, axis = row_major(self.losses.shape), self.channel_axis
        return (*positions[:axis], (self.classes,), *positions[axis:])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self._axes))

    def logits_operand(self) -> Operand | None:
        operand = Operand.best_of(self.logits, self._axes)
        return operand if operand and operand.is_whole else None

    def labels_operand(self) -> Operand | None:
        axes = self._axes if self.is_dense else row_major(self.losses.shape)
        return Operand.best_of(self.labels, axes)

    def obstacle(self) -> str | None:
        has_operands = self.logits_operand() and self.labels_operand()
        return super().obstacle() if has_operands else "no kernel supports its axes"

    @property
    def title(self) -> str:
        return f"cross entropy of {described(self.logits[-1].value, self.shape)}"

    def inputs(self) -> list[JaxprValue]:
        return [o.value for o in (self.logits_operand(), self.labels_operand()) if o]

    def properties(self) -> set[Property]:
        is_too_long = self.classes.size >= np.iinfo(np.int32).max
        return super().properties() | ({Property.TOO_LONG} if is_too_long else set())

    def keeps_splits(self, devices: int) -> bool:
        return self.channel_axis == len(self.losses.shape) and keeps_any_split(self.shape, devices)

    def call(self, reduction: str, channel_axis: int, soft_cap: float | None = None) -> LossCall:
        """Builds the loss with the original's conventions, where our functions' differ."""
        spec = LossSpec(
            kind=SOFTMAX,
            real=arithmetic_type(self.nodes),
            summed=reduction != "none",
            counts=None,
            channel_axis=channel_axis,
            smoothing=0.0,
            ignore_index=None,
            soft_cap=soft_cap,
            caps_minus_infinity=True,
            allows_any_index=self._keeps_softmax,
        )
        return LossCall(spec, reduction, (), requested_backend("accelerate", None))

    @property
    def _keeps_softmax(self) -> bool:
        """Whether an index out of range still has a gradient: that of the log-sum-exp."""
        return self.root.op == "sub"

    def given_labels(self, arrays: Arrays) -> Array:
        operand = self.labels_operand()
        assert operand
        return jnp.broadcast_to(operand(arrays), self.shape if self.is_dense else self.losses.shape)

    def given_indices(self, arrays: Arrays, real: np.dtype) -> _SafeIndices:
        indices = as_int32(self.given_labels(arrays))
        is_valid = (indices >= 0) & (indices < self.classes.size)
        # The NaN comes from sqrt(-1). A constant NaN would stop a healthy program under
        # `jax.debug_nans`, and jaxlib 0.10.2 folds 0 / 0 to 0 inside small sums on the CPU.
        if self.is_one_hot:
            nan_or_zero = jnp.zeros_like(indices, real)
        else:
            nan_or_zero = jnp.sqrt(is_valid.astype(real) - 1)
        if self._keeps_softmax:
            return _SafeIndices(jnp.where(is_valid, indices, -1), None, nan_or_zero)
        return _SafeIndices(jnp.where(is_valid, indices, 0), is_valid, nan_or_zero)

    def run(self, arrays: Arrays) -> Sequence[Array]:
        operand, call = self.logits_operand(), self.call("none", self.channel_axis)
        assert operand
        logits = operand(arrays)
        if self.is_dense:
            labels = self.given_labels(arrays)
            labels = _masking_zeros(labels) if self.masks_labels else labels
            losses = parsed_loss(call, LossInputs(logits, labels))
        else:
            indices, weights, nan_or_zero = self.given_indices(arrays, call.spec.real)
            losses = parsed_loss(call, LossInputs(logits, indices, weights)) + nan_or_zero
        return [losses if self.sign > 0 else -losses]


@jax.custom_jvp
def _masking_zeros(labels: Array) -> Array:
    """`where(labels != 0, labels, 0)`, which costs nothing unless the labels are differentiated."""
    return labels


@_masking_zeros.defjvp
def _masking_zeros_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _masking_zeros(*primals), jnp.where(primals[0] != 0, tangents[0], 0)


def _by_class(use: Use) -> Chain:
    """Returns the use's chain, with its reduction's counter renamed to `_CLASS`."""

    def renamed(digit: Digit) -> Digit:
        is_summed = use.reduction and digit.counter == use.reduction.counter
        return digit._replace(counter=_CLASS) if is_summed else digit

    return tuple(Access(value, tuple(map(renamed, digits))) for value, digits in use.chain)


def _indices_of_one_hot(labels: Access, classes: Digit) -> Chain | None:
    for match in matches(_one_hot, labels):
        (iota,), indices = match.all("iota")[0].chain, match.all("indices")[0].chain
        node, axes = iota.value.producer, iota.axes
        if node and axes and axes[node.params["dimension"]] == (classes,):
            is_integer = jnp.issubdtype(iota.value.dtype, jnp.integer)
            if is_integer and jnp.iinfo(iota.value.dtype).max >= classes.size - 1:
                return indices
    return None


def _site(node: JaxprNode, match: Match, sign: int) -> LossSite | None:
    (result,), uses = node.outputs, match.shared("x")
    logits, *others = map(_by_class, uses)
    classes = [digit for digit in logits[0].digits if digit.counter != 0]
    is_alike = all(other[0].digits == logits[0].digits for other in others)
    if not is_alike or match.kept("x") is None or [d[:2] for d in classes] != [(_CLASS, 1)]:
        return None
    given = match.shared("indices" if match.all("indices") else "labels")
    labels, *others = map(_by_class, given)
    if any(other[0].digits != labels[0].digits for other in others):
        return None
    indices = _indices_of_one_hot(labels[-1], classes[0]) if is_float(labels[0].value) else None
    ends = [use.chain for use in (*match.all("x"), *match.all(given[0].name))]
    return LossSite(
        origin=node,
        result=result,
        nodes=nodes_between(result, ends),
        losses=result,
        logits=logits,
        labels=indices or labels,
        classes=classes[0],
        sign=sign,
        is_one_hot=indices is not None,
        # optax has this mask too, but its custom derivative rule ignores the mask.
        masks_labels=any(
            all(call.op != "transparent" for call in select.calls)
            for use in match.all("masked")
            if (select := use.chain[-1].value.producer)
        ),
    )


def cross_entropy_at(node: JaxprNode) -> LossSite | None:
    if node.op not in _FORMULAS or not is_float(node.outputs[0]):
        return None
    pattern, sign = _FORMULAS[node.op]
    sites = (_site(node, match, sign) for match in matches(pattern, Access.whole(node.outputs[0])))
    return next(filter(None, sites), None)
