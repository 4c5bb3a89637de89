"""The formulas of softmax cross entropy, and the call that replaces them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._jax.graph import Node, Value
from .._jax.markers import either
from .._jax.replay import Arrays
from .._ops.loss.cross_entropy import cross_entropy
from .digits import Axes, Digit, counting, joined, size_of
from .patterns import Match, Pattern, Use, matches
from .sites import Operand, Site, described, nodes_between
from .views import Access, Chain, is_float

Array = jax.Array

# No reduction has this counter, so it can stand for the class in all of a formula's.
_CLASS = 2**62


def _pick(x: Array, indices: Array) -> Array:
    """Negative indices have been wrapped by then, and that step stays in the program."""
    return jnp.take_along_axis(x, indices[:, None], -1, wrap_negative_indices=False)[:, 0]


def _by_indices(x: Array, indices: Array) -> Array:
    return jax.nn.logsumexp(x, -1) - _pick(x, indices)


def _log_likelihood_by_indices(x: Array, indices: Array) -> Array:
    return _pick(jax.nn.log_softmax(x), indices)


def _log_likelihood(x: Array, labels: Array) -> Array:
    products = labels * jax.nn.log_softmax(x)
    return either(products, jnp.where(labels != 0, products, 0)).sum(-1)


def _one_hot(indices: Array) -> Array:
    return jax.nn.one_hot(indices, 3)


# By the operation in which each ends: the formula, and its sign.
_FORMULAS: dict[str, tuple[Pattern, int]] = {
    "sub": (_by_indices, 1),
    "gather": (_log_likelihood_by_indices, -1),
    "reduce_sum": (_log_likelihood, -1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(Site):
    terms: Value  # one for each position
    logits: Chain
    labels: Chain
    classes: Digit
    sign: int
    is_one_hot: bool = False  # then an index out of range gives 0, and not NaN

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
        return super().obstacle() if has_operands else "no kernel has its axes"

    @property
    def title(self) -> str:
        return f"cross entropy of {described(self.logits[-1].value, self.shape)}"

    @property
    def replacement(self) -> str:
        return "jaxmps.cross_entropy"

    def inputs(self) -> list[Value]:
        return [o.value for o in (self.logits_operand(), self.labels_operand()) if o]

    def given_labels(self, arrays: Arrays) -> Array:
        operand = self.labels_operand()
        assert operand
        return jnp.broadcast_to(operand(arrays), self.shape if self.is_dense else self.terms.shape)

    def is_in_range(self, indices: Array) -> Array:
        last = min(self.classes.size - 1, jnp.iinfo(indices.dtype).max)
        return (indices >= 0) & (indices <= last)

    def run(self, arrays: Arrays) -> Sequence[Array]:
        logits, labels = self.logits_operand(), self.given_labels(arrays)
        assert logits
        terms = cross_entropy(
            logits(arrays),
            labels,
            channel_axis=self.channel_axis,
            weights=self.is_in_range(labels) if self.is_one_hot else None,
            reduction="none",
        )
        return [terms if self.sign > 0 else -terms]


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


def _site(node: Node, match: Match, sign: int) -> CrossEntropy | None:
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
    return CrossEntropy(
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
    )


def cross_entropy_at(node: Node) -> CrossEntropy | None:
    if node.op not in _FORMULAS or not is_float(node.outputs[0]):
        return None
    pattern, sign = _FORMULAS[node.op]
    sites = (_site(node, match, sign) for match in matches(pattern, Access.whole(node.outputs[0])))
    return next(filter(None, sites), None)
