"""The formulas of softmax cross entropy, and the call that replaces them."""

import dataclasses
from collections.abc import Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._backends.choice import requested_backend
from .._ops.loss.arguments import as_int32
from .._ops.loss.class_shards import keeps_any_split
from .._ops.loss.cross_entropy import parsed_cross_entropy
from .._ops.loss.entropy import EntropyCall
from .._ops.loss.spec import SOFTMAX, LossInputs, LossSpec
from .digits import Axes, Digit, counting, joined, size_of
from .graph import JaxprNode, JaxprValue
from .patterns import Match, Pattern, Use, either, label, matches
from .properties import Property, arithmetic_type
from .replay import Arrays
from .sites import Operand, Site, described, nodes_between
from .views import Access, Chain, is_float

Array = jax.Array

# No reduction has this counter, so it can stand for the class in all of a formula's.
_CLASS = 2**62


def _pick(x: Array, indices: Array) -> Array:
    """Negative indices have been wrapped by then, and that step stays in the program."""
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


# By the operation in which each ends: the formula, and its sign.
_FORMULAS: dict[str, tuple[Pattern, int]] = {
    "sub": (_by_indices, 1),
    "gather": (_log_likelihood_by_indices, -1),
    "reduce_sum": (_log_likelihood, -1),
}


class Indices(NamedTuple):
    """A program's class indices, made ready for those that are out of range."""

    indices: Array
    has_gradient: Array | None  # None if every position has one
    nan_or_zero: Array  # to add to the terms


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSite(Site):
    terms: JaxprValue  # one for each position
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
        """Where the program has its classes."""
        digits = self.logits[0].digits
        before = size_of(digits[: digits.index(self.classes)])
        positions = counting(self.terms.shape)
        fits = (
            n for n in range(len(positions), -1, -1) if size_of(joined(positions[:n])) == before
        )
        return next(fits, len(positions))

    @property
    def _axes(self) -> Axes:
        positions, axis = counting(self.terms.shape), self.channel_axis
        return (*positions[:axis], (self.classes,), *positions[axis:])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self._axes))

    def logits_operand(self) -> Operand | None:
        operand = Operand.best_of(self.logits, self._axes)
        return operand if operand and operand.is_whole else None

    def labels_operand(self) -> Operand | None:
        axes = self._axes if self.is_dense else counting(self.terms.shape)
        return Operand.best_of(self.labels, axes)

    def obstacle(self) -> str | None:
        has_operands = self.logits_operand() and self.labels_operand()
        return super().obstacle() if has_operands else "no kernel supports its axes"

    @property
    def title(self) -> str:
        return f"cross entropy of {described(self.logits[-1].value, self.shape)}"

    @property
    def replacement(self) -> str:
        return "jaxmps.cross_entropy"

    def inputs(self) -> list[JaxprValue]:
        return [o.value for o in (self.logits_operand(), self.labels_operand()) if o]

    @property
    def honoured(self) -> Set[Property]:
        return {Property.FLOAT64, Property.MORE_VARYING}

    def properties(self) -> set[Property]:
        is_too_long = self.classes.size >= np.iinfo(np.int32).max
        return super().properties() | ({Property.TOO_LONG} if is_too_long else set())

    def keeps_splits(self, devices: int) -> bool:
        return self.channel_axis == len(self.terms.shape) and keeps_any_split(self.shape, devices)

    def call(self, reduction: str, channel_axis: int, soft_cap: float | None = None) -> EntropyCall:
        """With the conventions of the program's formula, where those of our functions differ."""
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
            title="a cross entropy that jaxmps.accelerate replaced",
        )
        return EntropyCall(spec, reduction, (), requested_backend("accelerate", None))

    @property
    def _keeps_softmax(self) -> bool:
        """Whether an index out of range still has a gradient: that of the log-sum-exp."""
        return self.root.op == "sub"

    def given_labels(self, arrays: Arrays) -> Array:
        operand = self.labels_operand()
        assert operand
        return jnp.broadcast_to(operand(arrays), self.shape if self.is_dense else self.terms.shape)

    def given_indices(self, arrays: Arrays, real: np.dtype) -> Indices:
        indices = as_int32(self.given_labels(arrays))
        is_valid = (indices >= 0) & (indices < self.classes.size)
        # The root of -1 makes the NaN. A constant one would stop a healthy program under
        # `jax.debug_nans`, and jaxlib 0.10.2 folds 0 / 0 to 0 inside small sums on the CPU.
        if self.is_one_hot:
            nan_or_zero = jnp.zeros_like(indices, real)
        else:
            nan_or_zero = jnp.sqrt(is_valid.astype(real) - 1)
        if self._keeps_softmax:
            return Indices(jnp.where(is_valid, indices, -1), None, nan_or_zero)
        return Indices(jnp.where(is_valid, indices, 0), is_valid, nan_or_zero)

    def run(self, arrays: Arrays) -> Sequence[Array]:
        operand, call = self.logits_operand(), self.call("none", self.channel_axis)
        assert operand
        logits = operand(arrays)
        if self.is_dense:
            labels = self.given_labels(arrays)
            labels = _masking_zeros(labels) if self.masks_labels else labels
            terms = parsed_cross_entropy(call, LossInputs(logits, labels))
        else:
            indices, weights, nan_or_zero = self.given_indices(arrays, call.spec.real)
            terms = parsed_cross_entropy(call, LossInputs(logits, indices, weights)) + nan_or_zero
        return [terms if self.sign > 0 else -terms]


@jax.custom_jvp
def _masking_zeros(labels: Array) -> Array:
    """`where(labels != 0, labels, 0)`, which takes no pass over them unless they are learned."""
    return labels


@_masking_zeros.defjvp
def _masking_zeros_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _masking_zeros(*primals), jnp.where(primals[0] != 0, tangents[0], 0)


def _by_class(use: Use) -> Chain:
    """With the reduction's counter as the class."""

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
    return LossSite(
        origin=node,
        result=result,
        nodes=nodes_between(
            result, [use.chain for use in (*match.all("x"), *match.all(given[0].name))]
        ),
        terms=result,
        logits=logits,
        labels=indices or labels,
        classes=classes[0],
        sign=sign,
        is_one_hot=indices is not None,
        # optax writes this mask too, but gives it a derivative rule that ignores it.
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
