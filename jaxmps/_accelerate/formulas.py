"""Writes what a program computes from its logits as a sum of a few known quantities.

The logits themselves are `LOG_P + MAXIMUM + LOGARITHM`. Every spelling of a cross entropy adds and
subtracts the last two in its own way, and they cancel here, before any number is rounded.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .rows import Given


class Quantity(enum.Enum):
    LOG_P = enum.auto()  # the log-softmax, the only quantity that has a value for each class
    MAXIMUM = enum.auto()  # the largest logit, without its derivative
    MAXIMUM_SLOPE = enum.auto()  # 0, with that derivative
    LOGARITHM = enum.auto()  # the log-sum-exp minus MAXIMUM, with the log-sum-exp's derivative
    SQUARE = enum.auto()  # of the log-sum-exp
    TERM = enum.auto()  # the cross entropy, -sum(labels * LOG_P)
    UNIFORM_TERM = enum.auto()  # -mean(LOG_P), which label smoothing adds
    TOP = enum.auto()  # the top class


class Mark(enum.Enum):
    """A factor that comes from the labels."""

    ONE_HOT = enum.auto()
    DENSE = enum.auto()
    MASS = enum.auto()  # the sum of a position's dense labels
    IS_VALID = enum.auto()  # 1 if the class index is in range, and otherwise 0
    NAN_IF_INVALID = enum.auto()  # 0 if it is in range, and otherwise NaN


_IDEMPOTENT = {Mark.ONE_HOT, Mark.IS_VALID}
_PER_CLASS = {Mark.ONE_HOT, Mark.DENSE}
# Coefficients are products of the program's constants, so they agree only to rounding.
_TOLERANCE = 1e-12


class Product(NamedTuple):
    """At most one quantity, times factors that do not depend on the logits."""

    quantity: Quantity | None = None
    is_stopped: bool = False  # whether the quantity is under a `stop_gradient`
    marks: frozenset[Mark] = frozenset()
    factors: tuple[Given, ...] = ()

    @property
    def is_per_class(self) -> bool:
        return self.quantity is Quantity.LOG_P or bool(self.marks & _PER_CLASS)

    def times(self, other: "Product") -> "Product | None":
        if (self.quantity and other.quantity) or (self.marks & other.marks) - _IDEMPOTENT:
            return None
        quantity, is_stopped = (self if self.quantity else other)[:2]
        return Product(quantity, is_stopped, self.marks | other.marks, self.factors + other.factors)


def is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_TOLERANCE)


@dataclasses.dataclass(frozen=True)
class Formula:
    """A sum of products with constant coefficients, or the exponential of such a sum."""

    terms: Mapping[Product, float]
    is_exponential: bool = False

    @classmethod
    def sum_of(cls, terms: Iterable[tuple[Product, float]]) -> "Formula":
        sums: dict[Product, float] = {}
        for product, coefficient in terms:
            before = sums.get(product, 0)
            cancels = math.isfinite(before) and is_close(before, -coefficient)
            sums[product] = 0 if cancels else before + coefficient
        return cls({product: total for product, total in sums.items() if total != 0})

    @classmethod
    def of(cls, part: Quantity | Mark | Given | float) -> "Formula":
        match part:
            case Quantity():
                return cls({Product(part): 1})
            case Mark():
                return cls({Product(marks=frozenset([part])): 1})
            case Given():
                return cls({Product(factors=(part,)): 1})
        return cls.sum_of([(Product(), float(part))])

    @property
    def constant(self) -> float | None:
        is_constant = self.terms.keys() <= {Product()} and not self.is_exponential
        return self.terms.get(Product(), 0.0) if is_constant else None

    @property
    def quantities(self) -> set[Quantity]:
        return {product.quantity for product in self.terms if product.quantity}

    @property
    def marks(self) -> set[Mark]:
        return {mark for product in self.terms for mark in product.marks}

    @property
    def factors(self) -> list[Given]:
        return [factor for product in self.terms for factor in product.factors]

    @property
    def is_per_class(self) -> bool:
        return any(product.is_per_class for product in self.terms)

    def coefficient(self, quantity: Quantity | None, is_stopped: bool = False) -> "Formula":
        """Returns what the quantity is multiplied by."""
        own = (pair for pair in self.terms.items() if pair[0][:2] == (quantity, is_stopped))
        return Formula({Product(None, False, *product[2:]): number for product, number in own})

    def scaled(self, number: float) -> "Formula":
        return Formula.sum_of((product, number * own) for product, own in self.terms.items())

    def __add__(self, other: "Formula") -> "Formula":
        return Formula.sum_of([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Formula") -> "Formula":
        return self + other.scaled(-1)

    def times(self, other: "Formula") -> "Formula | None":
        """Returns None unless the result is linear in the quantities, or is a z-loss."""
        scales = [formula.coefficient(Quantity.MAXIMUM).constant for formula in (self, other)]
        if scales[0] and scales[1] and self.is_multiple(LOGSUMEXP) and other.is_multiple(LOGSUMEXP):
            return Formula.of(Quantity.SQUARE).scaled(scales[0] * scales[1])
        terms = []
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                if not (product := left.times(right)):
                    return None
                terms.append((product, a * b))
        return Formula.sum_of(terms)

    def is_multiple(self, other: "Formula") -> bool:
        product, number = next(iter(other.terms.items()))
        remainder = self - other.scaled(self.terms.get(product, 0) / number)
        return not remainder.terms and not self.is_exponential

    def exponential(self) -> "Formula":
        return Formula(self.terms, is_exponential=True)

    def stopped(self) -> "Formula | None":
        """The formula under a `stop_gradient`. None if that would stop another derivative too."""
        if self.factors or self.marks & {Mark.DENSE, Mark.MASS}:
            return None
        unaffected = (None, Quantity.MAXIMUM, Quantity.TOP)
        found = Formula.sum_of(
            (product._replace(is_stopped=product.quantity not in unaffected), number)
            for product, number in self.terms.items()
            if product.quantity is not Quantity.MAXIMUM_SLOPE
        )
        return Formula(found.terms, self.is_exponential)

    def _as_scaled_logits(self) -> "tuple[Product, float, Formula] | None":
        """Splits it into a positive multiple of LOG_P, and a shift that all classes share."""
        per_class = [pair for pair in self.terms.items() if pair[0].is_per_class]
        if len(per_class) != 1:
            return None
        ((product, number),) = per_class
        is_bare = product.quantity is Quantity.LOG_P and not product.marks and not product.factors
        shift = Formula({p: n for p, n in self.terms.items() if p != product})
        return (product, number, shift) if is_bare and 0 < number < math.inf else None

    def summed(self, classes: int) -> "Formula | None":
        """The sum over the classes."""
        if self.is_exponential:
            parts = self._as_scaled_logits()
            return parts[2].exponential() if parts and is_close(parts[1], 1) else None
        terms = []
        for product, number in self.terms.items():
            labels, marks = product.marks & _PER_CLASS, product.marks - _PER_CLASS
            if product.quantity is Quantity.LOG_P:
                quantity = Quantity.TERM if labels else Quantity.UNIFORM_TERM
                product, number = product._replace(quantity=quantity), -number
            elif labels:
                if Mark.MASS in marks:
                    return None
                marks |= {Mark.MASS if Mark.DENSE in labels else Mark.IS_VALID}
            terms.append((product._replace(marks=marks), number if labels else number * classes))
        return Formula.sum_of(terms)

    def largest(self) -> "Formula | None":
        """The maximum over the classes."""
        if self.constant is not None:
            return self
        if not (parts := self._as_scaled_logits()):
            return None
        product, number, shift = parts
        top: Formula | None = Formula.of(Quantity.MAXIMUM_SLOPE) - Formula.of(Quantity.LOGARITHM)
        top = top.stopped() if top and product.is_stopped else top
        return top and Formula((top.scaled(number) + shift).terms, self.is_exponential)

    def top_class(self) -> "Formula | None":
        """The argmax over the classes."""
        if self.constant is not None:
            return ZERO
        return Formula.of(Quantity.TOP) if self._as_scaled_logits() else None


ZERO, ONE = Formula.of(0), Formula.of(1)
LOGSUMEXP = Formula.of(Quantity.MAXIMUM) + Formula.of(Quantity.LOGARITHM)
LOGITS = Formula.of(Quantity.LOG_P) + LOGSUMEXP
