"""The site of a softmax cross entropy: one call that gives every output of a `Reading`."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._backends.choice import Request, requested_backend
from .._jax.arrays import required, total
from .._jax.derivatives import apply
from .._jax.sharding import reshaped, sharded_like, spec_of
from .._ops.loss.api import ClassLoss
from .._ops.loss.arguments import as_int32
from .._ops.loss.class_shards import keeps_any_split
from .._ops.loss.spec import SOFTMAX, Inputs, LossInputs, LossSpec, Outputs
from .formulas import LOGITS, LOGSUMEXP, ONE, Formula, Mark, Quantity, is_close
from .graph import Arrays, JaxprNode, JaxprValue
from .logits import Cases, FoundLabels, Known, Reading
from .logits_source import ANNOTATIONS
from .rows import Given, RowOrder, shared_cuts
from .sites import Property, Site, arithmetic_type, described
from .views import chain

# One array for each quantity and mark that the formulas have, in the layout of the kernel's terms.
Numbers = Mapping[Quantity | Mark, Array]

_SMOOTHED_PARTS = Quantity.TERM, Quantity.UNIFORM_TERM


def _smoothing_of(formulas: Sequence[Formula]) -> float | None:
    """Returns the label smoothing with which they all use the labels, if there is one."""
    shares = []
    for terms in (formula.terms for formula in formulas):
        for product in (product for product in terms if product.quantity in _SMOOTHED_PARTS):
            own, uniform = (terms.get(product._replace(quantity=q), 0) for q in _SMOOTHED_PARTS)
            shares.append(uniform / (own + uniform) if own + uniform else math.nan)
    return shares[0] if all(is_close(share, shares[0]) for share in shares) else None


def _smoothed(formula: Formula) -> Formula:
    """Rewrites the formula for a TERM that has the smoothing in it."""
    terms = (
        (p._replace(quantity=Quantity.TERM) if p.quantity in _SMOOTHED_PARTS else p, number)
        for p, number in formula.terms.items()
    )
    return Formula(Formula.sum_of(terms).terms, formula.is_exponential)


def _without_slope(formula: Formula) -> Formula:
    """Drops the derivative of a maximum that cancels wherever the class index is in range.

    That is the case in `z - z.max()` without a `stop_gradient`.
    """
    coefficient = formula.coefficient(Quantity.MAXIMUM_SLOPE)
    if not coefficient.is_multiple(ONE - Formula.of(Mark.IS_VALID)):
        return formula
    terms = {p: n for p, n in formula.terms.items() if p.quantity is not Quantity.MAXIMUM_SLOPE}
    return Formula(terms, formula.is_exponential)


def _with_any_index(formula: Formula) -> Formula | None:
    """Rewrites the formula for a TERM that has the log-sum-exp's gradient at a bad index.

    optax's loss does. The kernels then need no cotangent for the log-sum-exp, which is faster.
    """
    at_bad_index = (ONE - Formula.of(Mark.IS_VALID)).times(LOGSUMEXP)
    taken_in = at_bad_index and formula.coefficient(Quantity.TERM).times(at_bad_index)
    if not taken_in or (Quantity.TERM in formula.quantities) != (
        Mark.NAN_IF_INVALID in formula.marks
    ):
        return None
    found = Formula((formula - taken_in).terms, formula.is_exponential)
    return found if found.quantities <= {Quantity.TERM, Quantity.TOP} else None


def _sharded_alike(arrays: list[Array]) -> list[Array]:
    return sharded_like(arrays, max(arrays, key=lambda array: any(spec_of(array))))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cross_entropy(spec: LossSpec, backend: Request, inputs: Inputs) -> Outputs:
    return apply(ClassLoss(spec), inputs, backend)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSite(Site):
    supported = frozenset({Property.FLOAT64, Property.MORE_VARYING})
    _function, _what_is_shared = "cross_entropy", "the probabilities of all classes"

    reading: Reading
    labels: FoundLabels
    # Whether a value that the function returns may be one that its caller drops.
    may_drop_results: bool

    @classmethod
    def of(cls, reading: Reading, may_drop_results: bool) -> "LossSite | None":
        """Returns None unless an output depends on the logits at some labels."""
        outputs = reading.outputs
        if not reading.labels or not any(Quantity.TERM in k.cases[0].quantities for k in outputs):
            return None
        return cls(
            origin=reading.labels.node,
            result=outputs[-1].access.value,
            nodes=frozenset(reading.nodes),
            own_nodes=frozenset(node for node in reading.nodes if node.op in ANNOTATIONS),
            reading=reading,
            labels=reading.labels,
            may_drop_results=may_drop_results,
        )

    # The formulas, and the options of the kernel that they need.

    @functools.cached_property
    def outputs(self) -> list[Known]:
        outputs = self.reading.outputs
        if not self.labels.is_gathered:
            return outputs
        return [known._replace(cases=(*map(_without_slope, known.cases),)) for known in outputs]

    @property
    def _as_read(self) -> list[Formula]:
        return [case for output in self.outputs for case in output.cases]

    @property
    def has_mean_logits(self) -> bool:
        """Whether `numbers` gives UNIFORM_TERM."""
        return False

    @functools.cached_property
    def smoothing(self) -> float:
        return 0.0 if self.has_mean_logits else _smoothing_of(self._as_read) or 0.0

    @functools.cached_property
    def allows_any_index(self) -> bool:
        return not self.labels.is_clamped and all(map(_with_any_index, self._as_read))

    def cases_of(self, output: Known) -> Cases:
        if self.allows_any_index:
            return (*filter(None, map(_with_any_index, output.cases)),)
        return (*map(_smoothed, output.cases),) if self.smoothing else output.cases

    @functools.cached_property
    def formulas(self) -> list[Formula]:
        return [case for output in self.outputs for case in self.cases_of(output)]

    @functools.cached_property
    def quantities(self) -> set[Quantity]:
        return {quantity for formula in self.formulas for quantity in formula.quantities}

    def spec(self, channel_axis: int) -> LossSpec:
        """Has the original's conventions, where our functions' differ."""
        is_smoothed_index = self.smoothing and not self.labels.is_dense
        return LossSpec(
            kind=SOFTMAX,
            real=arithmetic_type(self.nodes),
            summed=False,
            counts=None,
            channel_axis=channel_axis,
            smoothing=self.smoothing,
            ignore_index=None,
            returns_logsumexp=bool(self.quantities - {Quantity.TERM, Quantity.TOP}),
            returns_argmax=Quantity.TOP in self.quantities,
            # As in a shard of the classes, a bad index then has only the smoothing for a label.
            all_classes=self.classes if is_smoothed_index else None,
            caps_minus_infinity=True,
            allows_any_index=self.allows_any_index,
            rounds_logsumexp=True,
        )

    # The layouts.

    @property
    def classes(self) -> int:
        return self.reading.classes.size

    @functools.cached_property
    def rows(self) -> RowOrder:
        """The layout of the kernel's terms. It lacks the positions that every use cuts off."""
        own = self.labels.given.rows
        cuts = shared_cuts([own.cuts, *(output.cuts for output in self.outputs)])
        return own if own.cuts == cuts else RowOrder(cuts, own.cuts[len(cuts)].axes)

    @property
    def positions(self) -> int:
        return math.prod(self.rows.shape)

    @property
    def start_rows(self) -> RowOrder:
        """The layout in which to read the logits or the hidden states."""
        return RowOrder((), self.rows.cuts[0].axes if self.rows.cuts else self.rows.axes)

    @property
    def channel_axis(self) -> int:
        is_as_read = self.rows == self.labels.given.rows
        return self.labels.channel_axis if is_as_read else len(self.rows.axes)

    @functools.cached_property
    def source(self) -> Given | None:
        """The array from which the kernel's logits come."""
        start, classes = chain(self.reading.start, exact=True), ((self.reading.classes,),)
        found = Given.of(start, self.start_rows, classes)
        return found if found and found.operand.is_whole else None

    def _factors(self, output: Known) -> list[Given]:
        first, second = output.cases
        mask = [self.reading.mask] if self.reading.mask and first != second else []
        return [*mask, *first.factors, *second.factors]

    def inputs(self) -> list[JaxprValue]:
        factors = [factor for output in self.outputs for factor in self._factors(output)]
        every = self.source, self.labels.given, *factors
        return [given.operand.value for given in every if given]

    @property
    def by_products(self) -> Sequence[JaxprValue]:
        return [output.access.value for output in self.outputs[:-1]]

    # Whether it can be replaced.

    @property
    def title(self) -> str:
        shape = [*self.rows.shape]
        shape.insert(self.channel_axis, self.classes)
        return f"cross entropy of {described(self.reading.start.value, shape)}"

    @property
    def replacement(self) -> str:
        return f"jaxmps.{self._function}" + " + argmax" * (Quantity.TOP in self.quantities)

    def properties(self) -> set[Property]:
        found = super().properties()
        if self.classes >= np.iinfo(np.int32).max:
            found.add(Property.TOO_LONG)
        # Under shard_map, every result of a kernel varies over every axis that any operand does.
        varying = [value.type.manual_axis_type.varying for value in self.inputs()]
        results = self.result, *self.by_products
        if not all(v.type.manual_axis_type.varying.issuperset(a) for v in results for a in varying):
            found.add(Property.LESS_VARYING)
        return found

    def keeps_splits(self, devices: int) -> bool:
        shape = (*self.rows.shape, self.classes)
        return self.channel_axis == len(self.rows.axes) and keeps_any_split(shape, devices)

    def _is_kept(self, known: Known) -> bool:
        """Whether the value is stored in any case, since it is the kernel's own operand."""
        return known.cases[0] in (LOGITS, LOGITS.stopped())

    def other_users(self, are_kept: bool = False) -> Iterator[tuple[Known, JaxprNode]]:
        """Yields the uses of values for each class that are not part of the site."""
        for known in self.reading.known.values():
            if known.is_per_class and self._is_kept(known) == are_kept:
                yield from ((known, user) for user in self.reading.other_users(known.access.value))

    def per_class_values(self) -> list[JaxprValue]:
        known = self.reading.known.values()
        return [k.access.value for k in known if k.is_per_class and not self._is_kept(k)]

    def shares_a_value(self) -> bool:
        """If the caller does use a value that is returned, the original code computes it."""
        return any(
            value.is_result and not self.may_drop_results for value in self.per_class_values()
        )

    def _has_layouts(self) -> bool:
        if not self.source or not self.source.rows.route(self.rows, self.source.last):
            return False
        is_sharded = any(any(spec_of(value.type)) for value in self.inputs())
        routes = [self.rows.route(output.rows) for output in self.outputs]
        pairs = [(self.labels.given, self.rows)]
        pairs += [(f, output.rows) for output in self.outputs for f in self._factors(output)]
        has_routes = all(route and (route.takes_shards or not is_sharded) for route in routes)
        return has_routes and all(given.can_reach(rows) for given, rows in pairs)

    def _why_not_computable(self) -> str | None:
        for formula in self.formulas:
            used = formula.quantities
            is_bare_maximum = Quantity.MAXIMUM in used and Quantity.LOGARITHM not in used
            if is_bare_maximum or Quantity.MAXIMUM_SLOPE in used:
                return "something else uses the largest logit"
            if not all(math.isfinite(n) or not any(p) for p, n in formula.terms.items()):
                return "it multiplies by a constant that is not finite"
        if Quantity.UNIFORM_TERM in self.quantities and not self.has_mean_logits:
            return "it uses the mean logit, and not only to smooth the labels"
        if self.reading.masks_labels and self.reading.dense_reads > 1:
            return "it masks its labels in only some of their uses"
        if any(k.access.value.dtype == bool for k in self.outputs):
            return "something else tests the largest logit"
        return None

    def obstacle(self) -> str | None:
        if users := [user for _, user in self.other_users()]:
            if self.reading.has_other_labels:
                return "it takes the same logits with two sets of labels"
            return f"something else ({users[0].op}) uses {self._what_is_shared}"
        if not self._has_layouts():
            return "no kernel supports its axes"
        if self.shares_a_value():
            return f"a loop or a call returns {self._what_is_shared}"
        return self._why_not_computable() or self.why_unsupported()

    # The replacement.

    def label_arrays(self, arrays: Arrays, real: np.dtype) -> tuple[Array, Numbers]:
        """Returns labels that are safe for the kernels, and the marks that correct for that."""
        labels = self.labels.given.onto(self.rows, arrays)
        if self.labels.is_dense:
            labels = _masking_zeros(labels) if self.reading.masks_labels else labels
            return labels, {Mark.MASS: labels.sum(-1, real)}
        labels = as_int32(labels)
        is_valid = (labels >= 0) & (labels < self.classes)
        # The NaN comes from sqrt(-1). A constant NaN would stop a healthy program under
        # `jax.debug_nans`, and jaxlib 0.10.2 folds 0 / 0 to 0 inside small sums on the CPU.
        nans = jnp.sqrt(is_valid.astype(real) - 1)
        marks: Numbers = {Mark.IS_VALID: is_valid.astype(real), Mark.NAN_IF_INVALID: nans}
        if self.labels.is_clamped:
            return labels.clip(0, self.classes - 1), marks
        return jnp.where(
            is_valid, labels, -1 if self.allows_any_index or self.smoothing else 0
        ), marks

    def numbers_from(self, found: Outputs, marks: Numbers) -> dict[Quantity | Mark, Array]:
        """`found.value` has the unweighted terms."""
        numbers = {**marks, Quantity.TERM: found.value}
        is_exact = self.allows_any_index or self.smoothing or self.labels.is_clamped
        if Mark.IS_VALID in marks and not is_exact:
            numbers[Quantity.TERM] = jnp.where(marks[Mark.IS_VALID] != 0, found.value, 0)
        if found.tops is not None:
            numbers[Quantity.TOP] = found.tops
        if found.maxima is not None:
            maxima, logarithms = found.maxima, required(found.logarithms)
            numbers |= {Quantity.MAXIMUM: maxima, Quantity.LOGARITHM: logarithms}
            numbers[Quantity.SQUARE] = jnp.square(maxima + logarithms)
        return numbers

    def value_of(self, output: Known, numbers: Numbers, arrays: Arrays) -> Array:
        """Evaluates an output's formula, in the arithmetic's type."""
        rows, real = output.rows, numbers[Quantity.TERM].dtype
        route = self.rows.route(rows)
        assert route

        def product_of(parts: list[Array]) -> Array:
            return functools.reduce(jnp.multiply, _sharded_alike(parts))

        def evaluated(formula: Formula) -> Array:
            # Each quantity appears once, so that coefficients cancel before they multiply it.
            sums: list[Array] = []
            for quantity, is_stopped in dict.fromkeys(product[:2] for product in formula.terms):
                coefficients = [
                    product_of(
                        [
                            jnp.full(
                                rows.shape, number, "int32" if quantity is Quantity.TOP else real
                            )
                        ]
                        + [route(numbers[mark]) for mark in Mark if mark in product.marks]
                        + [factor.onto(rows, arrays).astype(real) for factor in product.factors]
                    )
                    for product, number in formula.coefficient(quantity, is_stopped).terms.items()
                ]
                own = [route(numbers[quantity])] if quantity else []
                own = lax.stop_gradient(own) if is_stopped else own
                sums.append(product_of([*own, total(coefficients)]))
            found = total(sums) if sums else jnp.zeros(rows.shape, output.access.value.dtype)
            return jnp.exp(found) if formula.is_exponential else found

        kept, others = self.cases_of(output)
        found = evaluated(kept)
        if self.reading.mask and output.cases[0] != output.cases[1]:
            parts = [self.reading.mask.onto(rows, arrays), found, evaluated(others)]
            mask, if_kept, otherwise = _sharded_alike(parts)
            found = jnp.where(mask, if_kept, otherwise)
        summed = range(found.ndim - len(output.summed), found.ndim)
        value = output.access.value
        return reshaped(found.sum(summed, found.dtype), value.shape, spec_of(value.type))

    def run(self, arrays: Arrays) -> Sequence[Array]:
        assert self.source
        spec = self.spec(self.channel_axis)
        labels, marks = self.label_arrays(arrays, spec.real)
        logits = jnp.moveaxis(self.source.onto(self.rows, arrays), -1, self.channel_axis)
        if self.labels.is_dense:
            labels = jnp.moveaxis(labels, -1, self.channel_axis)
        backend = requested_backend("accelerate", None)
        numbers = self.numbers_from(
            _cross_entropy(spec, backend, LossInputs(logits, labels)), marks
        )
        *others, last = (self.value_of(output, numbers, arrays) for output in self.outputs)
        return [last, *others]


@jax.custom_jvp
def _masking_zeros(labels: Array) -> Array:
    """`where(labels != 0, labels, 0)`, which costs nothing unless the labels are differentiated."""
    return labels


@_masking_zeros.defjvp
def _masking_zeros_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _masking_zeros(*primals), jnp.where(primals[0] != 0, tangents[0], 0)
