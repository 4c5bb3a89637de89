"""Fuses a *head*: the matmul that computes logits, their cross entropy, and the mean after it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jax.sharding import vary_together
from .._ops.loss.head import parsed_head
from .._ops.loss.spec import HeadInputs, Precision
from .cross_entropy import LossSite
from .graph import Arrays, JaxprNode, JaxprValue
from .patterns import Match, either, label, matches
from .replay import bind, cast_like
from .sites import Operand, Property, Site, described, nodes_between
from .views import (
    Access,
    Arrangement,
    Axes,
    Digit,
    flat_index,
    is_cast,
    is_float,
    is_view,
    row_major,
)


def _logits(hidden: Array, weights: Array, bias: Array, *, cap: Array) -> Array:
    matmul = label("matmul", lax.dot_general(hidden, weights, (((1,), (1,)), ((), ()))))
    logits = either(matmul, label("sum", matmul + bias))
    return either(logits, cap * jnp.tanh(logits / cap))


def _is_linear(node: JaxprNode, value: JaxprValue) -> bool:
    """Whether the node is linear in that operand."""
    if node.op == "select_n":
        return all(case is value or case.constant == 0 for case in node.inputs[1:])
    if node.op in ("neg", "reduce_sum", "slice", "mul"):
        return True
    return value is node.inputs[0] and (node.op == "div" or is_view(node))


def _mean_after(losses: JaxprValue) -> list[JaxprNode]:
    """Returns the linear operations that reduce the losses to one number, or else []."""
    steps, value = [], losses
    while (node := value.sole_user) and _is_linear(node, value) and is_float(node.outputs[0]):
        others = [operand for operand in node.inputs if operand is not value]
        # A scalar factor might be learned, and differentiating the head with respect to its
        # position weights is slow.
        if value.size == 1 and any(operand.constant is None for operand in others):
            break
        steps.append(node)
        (value,) = node.outputs
    return steps if value.size == 1 else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSite(Site):
    replacement = "jaxmps.linear_cross_entropy"
    supported = LossSite.supported | {Property.RESHARDED}

    loss: LossSite
    matmul: JaxprNode
    hidden: Operand
    weights: Operand
    bias: Operand | None
    soft_cap: float | None
    # Where the program slices positions off the logits, we slice them off the hidden states.
    window: tuple[slice, ...]
    onto_losses: Arrangement
    mean: Sequence[JaxprNode]

    @property
    def width(self) -> int:
        return self.weights.arrangement.shape[0]

    @property
    def title(self) -> str:
        shape = (*self.loss.losses.shape, self.loss.classes.size)
        return f"matmul and cross entropy of {described(self.matmul.outputs[0], shape)}"

    def inputs(self) -> list[JaxprValue]:
        operands = (self.hidden, self.weights, self.bias, self.loss.labels_operand())
        steps = {self.loss.root, *self.mean}
        factors = [
            value for node in self.mean for value in node.inputs if value.producer not in steps
        ]
        return [operand.value for operand in operands if operand] + factors

    def properties(self) -> set[Property]:
        found = super().properties() | (self.loss.properties() & {Property.TOO_LONG})
        if not _is_known_precision(self.matmul.params["precision"]):
            found.add(Property.UNKNOWN_OPTION)
        if self.hidden.arrangement.target[-1] in self.hidden.split_axes():
            found.add(Property.SPLIT_REDUCTION)
        return found

    def keeps_splits(self, devices: int) -> bool:
        """The head gathers only a sharded width, for which XLA would all-reduce the logits."""
        return True

    def _apply_mean(self, arrays: Arrays, losses: Array) -> Array:
        """Replays the mean in the losses' dtype, since half precision would spoil small weights.

        It skips `pvary`, since the losses already vary over every `shard_map` axis that the mean
        does. Its transpose would wrongly sum the position weights over the devices.
        """
        value = self.loss.losses
        for node in self.mean:
            if not is_cast(node) and node.op != "pvary":
                given = (losses if v is value else arrays[v] for v in node.inputs)
                pairs = zip(given, map(is_float, node.inputs), strict=True)
                operands = [jnp.asarray(a, losses.dtype) if f else a for a, f in pairs]
                (losses,) = bind(node, vary_together(operands))
            (value,) = node.outputs
        return losses

    def run(self, arrays: Arrays) -> Sequence[Array]:
        loss, dtype = self.loss, self.matmul.outputs[0].dtype
        call = loss.call("sum", len(loss.losses.shape), self.soft_cap)
        hidden = self.onto_losses(self.hidden(arrays)[self.window]).astype(dtype)
        indices, has_gradient, index_nans = loss.given_indices(arrays, call.spec.real)
        # A label out of range or a NaN in the hidden states makes a loss NaN, which the program's
        # mean may or may not mask. The head itself skips every position whose weight is 0.
        nans = jnp.where(jnp.isnan(hidden), lax.stop_gradient(hidden), 0).sum(-1)
        like = loss.losses.type.update(
            dtype=call.spec.real, manual_axis_type=self.result.type.manual_axis_type
        )
        mean = functools.partial(self._apply_mean, arrays)
        nan_or_zero, pull_back = jax.vjp(mean, cast_like(index_nans + nans, like))
        # The mean is linear, so its gradient is the weight that it gives each position.
        (position_weights,) = pull_back(jnp.full_like(nan_or_zero, loss.sign))
        if has_gradient is not None:
            position_weights = jnp.where(has_gradient, position_weights, 0)
        bias = self.bias(arrays) if self.bias else None
        weights = self.weights(arrays).astype(dtype)
        inputs = HeadInputs(hidden, weights, bias, indices, position_weights, None)
        value = parsed_head(call, _for_all_matmuls(self.matmul.params["precision"]), inputs)
        return [value.reshape(nan_or_zero.shape) + nan_or_zero]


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


def _before_slice(
    logits: Access, classes: Digit
) -> tuple[Access, Axes, Axes, tuple[slice, ...]] | None:
    """Looks through a slice of the positions, such as `logits[:, :-1]`.

    Returns the unsliced logits, the position axes before and after slicing, and the slice.
    """
    node, axes = logits.value.made_by("slice"), logits.axes
    if node is None or axes is None or (classes,) not in axes:
        return None
    (whole,), place, params = node.inputs, axes.index((classes,)), node.params
    if whole.shape[place] != classes.size:
        return None
    others = [axis for axis in range(len(axes)) if axis != place]
    positions = row_major([whole.shape[axis] for axis in others])
    ends = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(axes)
    window = tuple(slice(*(end[axis] for end in ends)) for axis in others)
    digits = flat_index([*positions[:place], (classes,), *positions[place:]])
    return Access(whole, digits), positions, tuple(axes[axis] for axis in others), window


def _head(
    loss: LossSite, match: Match, positions: Axes, remaining: Axes, window: tuple[slice, ...]
) -> HeadSite | str | None:
    hidden_use, weights_use = match.all("hidden")[0], match.all("weights")[0]
    matmul = match.all("matmul")[0].chain[-1].value
    assert hidden_use.reduction and matmul.producer
    width = row_major([hidden_use.reduction.count], hidden_use.reduction.counter)
    classes, losses = ((loss.classes,),), row_major(loss.losses.shape)
    hidden = Operand.best_of(hidden_use.chain, positions + width)
    weights = Operand.best_of(weights_use.chain, width + classes)
    bias = Operand.best_of(match.all("bias")[0].chain, classes) if match.all("bias") else None
    onto_losses = Arrangement.of(flat_index(remaining + width), losses + width)
    if not hidden or not weights or not onto_losses or (match.all("bias") and not bias):
        return None
    operands = [operand for operand in (hidden, weights, bias) if operand]
    if not all(operand.is_whole for operand in operands):
        return None
    cap = match.number("cap") if match.all("cap") else None
    if cap is not None and not 1e-30 < cap < 1e30:
        return None
    sums = [use.chain[-1].value for use in match.all("sum")]
    if any(value.dtype != matmul.dtype for value in (*matmul.producer.inputs, *sums)):
        return "the logits have a wider dtype than the matmul's operands"
    if not (mean := _mean_after(loss.losses)):
        return "no mean or sum follows, or something else uses the unreduced losses"
    ends = [use.chain for name in ("hidden", "weights", "bias") for use in match.all(name)]
    views = nodes_between(loss.losses, [*ends, loss.labels])
    head = HeadSite(
        origin=loss.origin,
        result=mean[-1].outputs[0],
        nodes=views | {*mean},
        loss=loss,
        matmul=matmul.producer,
        hidden=hidden,
        weights=weights,
        bias=bias,
        soft_cap=cap,
        window=window,
        onto_losses=onto_losses,
        mean=mean,
    )
    if head.shares_a_value():
        return "something else uses the logits"
    return head.obstacle() or head


def head_around(loss: LossSite) -> HeadSite | str | None:
    """Returns the head, or why its matmul cannot be fused, or None if there is no matmul."""
    logits, positions = loss.logits[-1], row_major(loss.losses.shape)
    unsliced = logits, positions, positions, ()
    logits, positions, remaining, window = _before_slice(logits, loss.classes) or unsliced
    for match in matches(_logits, logits):
        if found := _head(loss, match, positions, remaining, window):
            return "the labels are dense" if loss.is_dense else found
    return None
