"""A cross entropy with the product that makes its logits, and the mean that follows it."""

import dataclasses
import functools
from collections.abc import Sequence, Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.sharding import vary_together
from .._ops.loss.head_api import parsed_head
from .._ops.loss.head_spec import HeadInputs, Precision
from .cross_entropy import LossSite
from .digits import Arrangement, Axes, Digit, counting, joined
from .graph import JaxprNode, JaxprValue
from .patterns import Match, either, label, matches
from .properties import Property
from .replay import Arrays, bind, conformed
from .sites import Operand, Site, described, is_view, nodes_between
from .views import Access, is_cast, is_float

Array = jax.Array


def _logits(hidden: Array, kernel: Array, bias: Array, *, cap: Array) -> Array:
    product = label("product", lax.dot_general(hidden, kernel, (((1,), (1,)), ((), ()))))
    logits = either(product, label("sum", product + bias))
    return either(logits, cap * jnp.tanh(logits / cap))


def _is_linear(node: JaxprNode, value: JaxprValue) -> bool:
    """In that operand, and 0 where it is 0."""
    if node.op == "select_n":
        return all(case is value or case.constant == 0 for case in node.inputs[1:])
    if node.op in ("neg", "reduce_sum", "slice", "mul"):
        return True
    return value is node.inputs[0] and (node.op == "div" or is_view(node))


def _mean_after(terms: JaxprValue) -> list[JaxprNode]:
    """The linear steps from the terms to one number, or none. Any masked or nested mean is such."""
    steps, value = [], terms
    while (node := value.sole_user) and _is_linear(node, value) and is_float(node.outputs[0]):
        others = [operand for operand in node.inputs if operand is not value]
        # A derivative by the weights is slow, and a scalar factor might be learned.
        if value.size == 1 and any(operand.constant is None for operand in others):
            break
        steps.append(node)
        (value,) = node.outputs
    return steps if value.size == 1 else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSite(Site):
    loss: LossSite
    product: JaxprNode
    hidden: Operand
    kernel: Operand
    bias: Operand | None
    soft_cap: float | None
    # Drops positions from the hidden states, where the program drops them from the logits.
    window: tuple[slice, ...]
    onto_terms: Arrangement
    mean: Sequence[JaxprNode]

    @property
    def width(self) -> int:
        return self.kernel.arrangement.shape[0]

    @property
    def title(self) -> str:
        logits = described(
            self.product.outputs[0], (*self.loss.terms.shape, self.loss.classes.size)
        )
        return f"matmul and cross entropy of {logits}"

    @property
    def replacement(self) -> str:
        return "jaxmps.linear_cross_entropy"

    def inputs(self) -> list[JaxprValue]:
        operands = (self.hidden, self.kernel, self.bias, self.loss.labels_operand())
        steps = {self.loss.root, *self.mean}
        factors = [
            value for node in self.mean for value in node.inputs if value.producer not in steps
        ]
        return [operand.value for operand in operands if operand] + factors

    @property
    def honoured(self) -> Set[Property]:
        return self.loss.honoured | {Property.RESHARDED}

    def properties(self) -> set[Property]:
        found = super().properties() | (self.loss.properties() & {Property.TOO_LONG})
        if not _is_known_precision(self.product.params["precision"]):
            found.add(Property.UNKNOWN_OPTION)
        if self.hidden.arrangement.target[-1] in self.hidden.split_axes():
            found.add(Property.SPLIT_REDUCTION)
        return found

    def keeps_splits(self, devices: int) -> bool:
        """The head gathers only a split width, for which XLA would all-reduce the logits."""
        return True

    def _apply_mean(self, arrays: Arrays, terms: Array) -> Array:
        """All in the terms' type, since half precision would spoil small weights.

        The terms already vary over every `shard_map` axis that the mean does. A cast to varying on
        the way would become, in the weights, a sum over the devices.
        """
        value = self.loss.terms
        for node in self.mean:
            if not is_cast(node) and node.op != "pvary":
                given = (terms if v is value else arrays[v] for v in node.inputs)
                pairs = zip(given, map(is_float, node.inputs), strict=True)
                operands = [jnp.asarray(a, terms.dtype) if f else a for a, f in pairs]
                (terms,) = bind(node, vary_together(operands))
            (value,) = node.outputs
        return terms

    def run(self, arrays: Arrays) -> Sequence[Array]:
        loss, dtype = self.loss, self.product.outputs[0].dtype
        call = loss.call("sum", len(loss.terms.shape), self.soft_cap)
        hidden = self.onto_terms(self.hidden(arrays)[self.window]).astype(dtype)
        indices, has_gradient, spoiled = loss.given_indices(arrays, call.spec.real)
        # A label out of range or a NaN in the hidden states spoils a term, which the program's mean
        # may or may not drop. The head itself skips every position whose weight is 0.
        nans = jnp.where(jnp.isnan(hidden), lax.stop_gradient(hidden), 0).sum(-1)
        like = loss.terms.type.update(
            dtype=call.spec.real, manual_axis_type=self.result.type.manual_axis_type
        )
        mean = functools.partial(self._apply_mean, arrays)
        nan_or_zero, pull_back = jax.vjp(mean, conformed(spoiled + nans, like))
        (weights,) = pull_back(jnp.full_like(nan_or_zero, loss.sign))
        if has_gradient is not None:
            weights = jnp.where(has_gradient, weights, 0)
        bias = self.bias(arrays) if self.bias else None
        inputs = HeadInputs(hidden, self.kernel(arrays).astype(dtype), bias, indices, weights, None)
        value = parsed_head(call, _for_all_matmuls(self.product.params["precision"]), inputs)
        return [value.reshape(nan_or_zero.shape) + nan_or_zero]


def _is_known_precision(precision: object) -> bool:
    """The gradients are summed in float32, which an algorithm must allow."""
    if isinstance(precision, lax.DotAlgorithmPreset):
        return precision.accumulation_type in (None, np.float32)
    return precision is None or type(precision) is tuple


def _for_all_matmuls(precision: tuple[lax.Precision, ...] | Precision) -> Precision:
    """Of the two operands' precisions, the higher serves for both."""
    if isinstance(precision, tuple):
        return max(precision, key=lambda one: one.value)
    return precision or lax.Precision.DEFAULT


def _before_slice(
    logits: Access, classes: Digit
) -> tuple[Access, Axes, Axes, tuple[slice, ...]] | None:
    """For `logits[:, :-1]`: all the logits, their positions, those that remain, and the window."""
    node, axes = logits.value.producer, logits.axes
    if node is None or node.op != "slice" or axes is None or (classes,) not in axes:
        return None
    (whole,), place, params = node.inputs, axes.index((classes,)), node.params
    if whole.shape[place] != classes.size:
        return None
    others = [axis for axis in range(len(axes)) if axis != place]
    positions = counting([whole.shape[axis] for axis in others])
    ends = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(axes)
    window = tuple(slice(*(end[axis] for end in ends)) for axis in others)
    digits = joined([*positions[:place], (classes,), *positions[place:]])
    return Access(whole, digits), positions, tuple(axes[axis] for axis in others), window


def _head(
    loss: LossSite, match: Match, positions: Axes, left: Axes, window: tuple[slice, ...]
) -> HeadSite | str | None:
    hidden_use, kernel_use = match.all("hidden")[0], match.all("kernel")[0]
    product = match.all("product")[0].chain[-1].value
    assert hidden_use.reduction and product.producer
    width = counting([hidden_use.reduction.count], hidden_use.reduction.counter)
    classes, terms = ((loss.classes,),), counting(loss.terms.shape)
    hidden = Operand.best_of(hidden_use.chain, positions + width)
    kernel = Operand.best_of(kernel_use.chain, width + classes)
    bias = Operand.best_of(match.all("bias")[0].chain, classes) if match.all("bias") else None
    onto_terms = Arrangement.of(joined(left + width), terms + width)
    if not hidden or not kernel or not onto_terms or (match.all("bias") and not bias):
        return None
    operands = [operand for operand in (hidden, kernel, bias) if operand]
    if not all(operand.is_whole for operand in operands):
        return None
    cap = match.number("cap") if match.all("cap") else None
    if cap is not None and not 1e-30 < cap < 1e30:
        return None
    sums = [use.chain[-1].value for use in match.all("sum")]
    if any(value.dtype != product.dtype for value in (*product.producer.inputs, *sums)):
        return "the logits have a wider dtype than the matmul's operands"
    if not (mean := _mean_after(loss.terms)):
        return "no mean or sum follows, or something else uses the unreduced losses"
    ends = [use.chain for name in ("hidden", "kernel", "bias") for use in match.all(name)]
    views = nodes_between(loss.terms, [*ends, loss.labels])
    head = HeadSite(
        origin=loss.origin,
        result=mean[-1].outputs[0],
        nodes=views | {*mean},
        loss=loss,
        product=product.producer,
        hidden=hidden,
        kernel=kernel,
        bias=bias,
        soft_cap=cap,
        window=window,
        onto_terms=onto_terms,
        mean=mean,
    )
    if head.shares_a_value():
        return "something else uses the logits"
    return head.obstacle() or head


def head_around(loss: LossSite) -> HeadSite | str | None:
    """None if no product makes the logits, and a reason if one does but must stay."""
    logits, positions = loss.logits[-1], counting(loss.terms.shape)
    unsliced = logits, positions, positions, ()
    logits, positions, left, window = _before_slice(logits, loss.classes) or unsliced
    for match in matches(_logits, logits):
        if found := _head(loss, match, positions, left, window):
            return "the labels are dense" if loss.is_dense else found
    return None
