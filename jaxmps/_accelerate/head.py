"""The site of a *head*: a cross entropy together with the matmul that computes its logits."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from .._backends.choice import Request, requested_backend
from .._jax.arrays import required
from .._jax.derivatives import apply
from .._jax.pointwise import known_as
from .._jax.sharding import sharded_like, vary_over
from .._ops.loss.head import HeadOperation
from .._ops.loss.spec import HeadInputs, HeadMatmul, HeadSpec, LossOutputs, Outputs, Precision
from .cross_entropy import LossSite, Numbers
from .formulas import Mark, Quantity
from .graph import Arrays, JaxprValue, in_order
from .logits import Known
from .logits_source import ANNOTATIONS, Linear, OutputLayer, layer_behind
from .rows import Given, class_axis
from .sites import Property, described
from .totals import Total, total_of
from .views import is_float


@functools.partial(jax.jit, static_argnums=(0, 1))
def _head(spec: HeadSpec, backend: Request, inputs: HeadInputs) -> Outputs:
    return apply(HeadOperation(spec), inputs, backend)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSite(LossSite):
    supported = LossSite.supported | {Property.RESHARDED}
    _function, _what_is_shared = "linear_cross_entropy", "the logits"

    layer: OutputLayer
    total: Total | None = None

    @property
    def has_mean_logits(self) -> bool:
        return self.layer.soft_cap is None

    @functools.cached_property
    def source(self) -> Given | None:
        return self.layer.hidden_in(self.start_rows)

    @property
    def width(self) -> int:
        return self.layer.width.size if self.layer.width else 1

    @property
    def _own_outputs(self) -> list[Known]:
        """The outputs that something needs beside the total."""
        return [
            k for k in self.outputs if not self.total or not self.total.takes_in(k.access.value)
        ]

    @property
    def by_products(self) -> Sequence[JaxprValue]:
        return [k.access.value for k in self._own_outputs if k.access.value is not self.result]

    def inputs(self) -> list[JaxprValue]:
        own = [operand.value for operand in self.layer.operands]
        return super().inputs() + own + (self.total.factors if self.total else [])

    @property
    def title(self) -> str:
        shape = (*self.rows.shape, self.classes)
        return f"matmul and cross entropy of {described(self.layer.matmul.outputs[0], shape)}"

    @property
    def replacement(self) -> str:
        parts = [super().replacement]
        if not self.total:
            parts.append("with a fourth matmul, since the loss is no weighted sum of its terms")
        if any(value.is_result for value in self.per_class_values()):
            parts.append("and one more matmul if the caller uses the logits that are returned")
        return ", ".join(parts)

    def _is_kept(self, known: Known) -> bool:
        return False

    def per_class_values(self) -> list[JaxprValue]:
        return [*super().per_class_values(), *self.layer.values]

    def obstacle(self) -> str | None:
        if self.labels.is_dense:
            return "the labels are dense"
        users = (user for value in self.layer.values for user in value.users)
        other = next((user for user in users if user not in self.nodes), None)
        if other and not self.reading.has_other_labels:
            return f"something else ({other.op}) uses the logits"
        return super().obstacle()

    def properties(self) -> set[Property]:
        found = super().properties()
        if not _is_known_precision(self.layer.matmul.params["precision"]):
            found.add(Property.UNKNOWN_OPTION)
        if self.source and (self.layer.width,) in self.source.operand.split_axes():
            found.add(Property.SPLIT_REDUCTION)
        # The weights of the terms vary over the same axes of a shard_map as their total.
        varying = self.total.value.type.manual_axis_type.varying if self.total else frozenset()
        if not all(varying <= v.type.manual_axis_type.varying for v in self.by_products):
            found.add(Property.LESS_VARYING)
        return found

    def keeps_splits(self, devices: int) -> bool:
        """The head gathers only a sharded width, for which XLA would all-reduce the logits."""
        return True

    @property
    def logits_dtype(self) -> np.dtype:
        """A bias or a mask is applied in the type that the program applies it in."""
        sums = [value for value in self.layer.values if value.op in ("add", "select_n")]
        return _widest(self._matmul_dtype, *(value.dtype for value in sums))

    @property
    def _matmul_dtype(self) -> np.dtype:
        matmul = self.layer.matmul
        return _widest(*(value.dtype for value in (*matmul.inputs, *matmul.outputs)))

    def _constrained(self, linear: Linear) -> Linear:
        """A sharding constraint on the logits passes to the arrays that they come from."""
        for node in in_order(self.own_nodes):
            sharding, known = node.params.get("sharding"), self.reading.known.get(node.inputs[0])
            rank = linear.hidden.ndim
            is_last = class_axis(known.access) == rank - 1 if known else True
            if isinstance(sharding, NamedSharding) and node.inputs[0].type.ndim == rank and is_last:
                *rows, classes = [*sharding.spec, *[None] * rank][:rank]
                free = PartitionSpec.UNCONSTRAINED
                hidden, weights = (
                    lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec(*spec)))
                    for x, spec in zip(linear[:2], ([*rows, free], [free, classes]), strict=True)
                )
                linear = linear._replace(hidden=hidden, weights=weights)
        return linear

    def _weights(
        self, total: Total, known: Numbers, arrays: Arrays, real: np.dtype
    ) -> Sequence[Array]:
        """Returns the total's gradients by each position's term, logarithm and square."""
        like = jax.ShapeDtypeStruct(self.rows.shape, real)
        zeros = sharded_like(jnp.zeros_like(like), known[Mark.IS_VALID])
        zeros = vary_over(zeros, total.value.type.manual_axis_type.varying)

        def total_at(terms: Array, logarithms: Array, squares: Array) -> Array:
            tops = zeros.astype("int32")
            numbers = self.numbers_from(LossOutputs(terms, None, zeros, logarithms, tops), known)
            return self._total(total, numbers | {Quantity.SQUARE: squares}, arrays)

        value, pull_back = jax.vjp(total_at, zeros, zeros, zeros)
        return lax.stop_gradient(pull_back(jnp.ones_like(value)))

    def _total(self, total: Total, numbers: Numbers, arrays: Arrays) -> Array:
        used = (output for output in self.outputs if output.access.value in total.outputs)
        values = {k.access.value: self.value_of(k, numbers, arrays) for k in used}
        real = numbers[Quantity.TERM].dtype
        values = {v: sharded_like(x.astype(real), v.type) for v, x in values.items()}
        return total.evaluated(arrays | values, real)

    def numbers_from(self, found: Outputs, marks: Numbers) -> dict[Quantity | Mark, Array]:
        """`marks` has the negated mean logit in the place of UNIFORM_TERM."""
        numbers = super().numbers_from(found, marks)
        if Quantity.UNIFORM_TERM in marks:
            below_maximum = required(found.maxima) + marks[Quantity.UNIFORM_TERM]
            numbers[Quantity.UNIFORM_TERM] = below_maximum + required(found.logarithms)
        return numbers

    def run(self, arrays: Arrays) -> Sequence[Array]:
        assert self.source
        loss, total = self.spec(len(self.rows.axes)), self.total
        loss = dataclasses.replace(loss, soft_cap=self.layer.soft_cap)
        hidden = self.source.onto(self.rows, arrays)
        # A factor that is not a constant multiplies the hidden states, in the logits' type.
        hidden = hidden.astype(self._matmul_dtype) if self.layer.scales_hidden else hidden
        linear = self._constrained(self.layer.linear(hidden, arrays, loss.real))
        labels, marks = self.label_arrays(arrays, loss.real)
        labels, marks = (
            sharded_like(labels, hidden),
            {k: sharded_like(marks[k], hidden) for k in marks},
        )
        if Quantity.UNIFORM_TERM in self.quantities:
            marks = {**marks, Quantity.UNIFORM_TERM: -linear.mean_logits(loss.real)}

        inputs = HeadInputs(*linear[:3], labels, None, None)
        if total:
            weights, of_logarithms, of_squares = self._weights(total, marks, arrays, loss.real)
            inputs = inputs._replace(
                weights=weights,
                logarithm_weights=of_logarithms if loss.returns_logsumexp else None,
                square_weights=of_squares if Quantity.SQUARE in self.quantities else None,
            )
        precision = _for_all_matmuls(self.layer.matmul.params["precision"])
        dtypes = self.logits_dtype, self._matmul_dtype
        matmul = HeadMatmul(precision, *dtypes, linear.scale, self.layer.is_tied)
        spec = HeadSpec(loss, 0 if total else labels.ndim, matmul, returns_terms=bool(total))
        found = _head(spec, requested_backend("accelerate", None), inputs)

        per_position = found._replace(value=required(found.terms)) if total else found
        numbers = self.numbers_from(per_position, marks)
        values = {k.access.value: self.value_of(k, numbers, arrays) for k in self._own_outputs}
        if total:
            # The program's own steps give the value, with its NaNs, and the derivatives by their
            # other operands. The head's sum adds those by the logits.
            numbers = self.numbers_from(lax.stop_gradient(per_position), marks)
            own = self._total(total, numbers, arrays)
            values[total.value] = known_as(own, own + found.value)
        return [values[value] for value in (self.result, *self.by_products)]


def _widest(*dtypes: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def _is_known_precision(precision: object) -> bool:
    """The head accumulates gradients in float32, so a dot algorithm must allow that."""
    if isinstance(precision, lax.DotAlgorithmPreset):
        return precision.accumulation_type in (None, np.float32)
    return precision is None or type(precision) is tuple


def _for_all_matmuls(precision: tuple[lax.Precision, ...] | Precision) -> Precision:
    """Uses the higher of the two operands' precisions for both."""
    if isinstance(precision, tuple):
        return max(precision, key=lambda one: one.value)
    return precision or lax.Precision.DEFAULT


def heads_around(loss: LossSite, result: JaxprValue) -> list[HeadSite] | str | None:
    """Returns the ways to fuse the loss with its matmul, best first.

    Otherwise it returns the reason against that, or None if no matmul is in sight. `result` is the
    program's first result.
    """
    layer = layer_behind(loss.reading.start, loss.reading.scale)
    if not isinstance(layer, OutputLayer):
        return layer
    fields = {field.name: getattr(loss, field.name) for field in dataclasses.fields(loss)}
    nodes = loss.nodes | layer.nodes
    annotations = frozenset(node for node in nodes if node.op in ANNOTATIONS)
    head = dataclasses.replace(HeadSite(**fields, layer=layer), nodes=nodes, own_nodes=annotations)
    floats = [output for output in loss.outputs if is_float(output.access.value)]
    linear = [k.access.value for k in floats if not any(case.is_exponential for case in k.cases)]
    if not (total := total_of(linear, [k.access.value for k in loss.outputs], result)):
        return [head]
    return [
        dataclasses.replace(head, total=total, nodes=nodes | {*total.nodes}, result=total.value),
        head,
    ]
