"""Walks back from the sum of a softmax to its logits, and from those to the matmul of a head."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.sharding import replicated, sharded_like
from .formulas import is_close
from .graph import Arrays, JaxprNode, JaxprValue, reachable
from .labels import per_position
from .replay import bodies_of
from .rows import CLASS, Given, RowOrder, class_axis, has_classes, in_own_order, window_of
from .sites import Operand, nodes_between
from .terms import ELEMENTWISE, terms
from .views import Access, Chain, Digit, chain, is_float, is_view, rounds, row_major, viewed

# These leave the values as they are.
ANNOTATIONS = ("name", "sharding_constraint")
_SMALLEST, _LARGEST = 1e-30, 1e30
_LOOKBACK = 16


def _operands(access: Access, *ops: str) -> list[Access]:
    """Returns the operands of its producer, or [] if that is none of these elementwise ones."""
    node = access.value.made_by(*ops)
    found = [*filter(None, map(access.of_operand, node.inputs))] if node else []
    return found if node and len(found) == len(node.inputs) else []


def _is_whole(access: Access, like: Access) -> bool:
    """Whether it has an element for each of `like`'s, and is not a broadcast."""
    value = chain(access)[-1].value
    return value.size == like.value.size and value.constant is None


def _with_others(access: Access, *ops: str) -> Iterator[tuple[Access, list[Access], int]]:
    """Yields the whole operand of an elementwise operation, if it has just one.

    With it come the other operands, and its place among them.
    """
    operands = _operands(access, *ops)
    whole = [i for i, operand in enumerate(operands) if _is_whole(operand, access)]
    if len(whole) == 1 and (whole[0] == 0 or access.value.op not in ("sub", "div")):
        yield operands.pop(whole[0]), operands, whole[0]


def _unmasked(access: Access) -> Access | None:
    """Looks through `where(mask, x, constant)`, for a mask of the positions."""
    for x, (flags, fill, *_), place in _with_others(access, "select_n"):
        if place and per_position(flags) and fill.value.constant is not None:
            return x
    return None


def _unscaled(access: Access) -> tuple[Access, float] | None:
    for x, (other,), _ in _with_others(access, "mul", "div"):
        if (number := other.value.constant) and _SMALLEST < number < _LARGEST:
            return x, number if access.value.op == "mul" else 1 / number
    return None


def _uncut(access: Access) -> Access | None:
    node, along = access.value.made_by("slice"), class_axis(access)
    if node is None or along is None or node.inputs[0].shape[along] != access.value.shape[along]:
        return None
    return Access(node.inputs[0], in_own_order(node.inputs[0].shape, along))


def exponents_at(node: JaxprNode) -> Access | None:
    """If the node sums exponentials, returns their exponents, with the classes numbered."""
    if node.op != "reduce_sum" or not is_float(node.outputs[0]):
        return None
    for term in terms(Access.whole(node.outputs[0])):
        value, digits = term.operands[0]
        renamed = tuple(d._replace(counter=CLASS) if d.counter else d for d in digits)
        access = chain(Access(value, renamed))[-1]
        masked = [chain(case)[-1] for case in _operands(access, "select_n")[1:]]
        for summand in [access, *masked]:
            is_one_axis = sum(digit.counter == CLASS for digit in summand.digits) == 1
            if is_one_axis and summand.value.size == value.size and summand.value.op == "exp":
                return _operands(summand, "exp")[0]
    return None


def logits_behind(access: Access, is_for_head: bool) -> tuple[Access, float]:
    """Returns the earliest value that holds the exponents, and the factor that they have on it.

    Shifts and masks of whole positions make no difference to a softmax. A head also takes in the
    steps that would give the kernel of a loss alone more to read or to compute.
    """
    scale = 1.0
    while node := access.value.producer:
        inner = viewed(access) or _unmasked(access)
        for x, (shift,), _ in _with_others(access, "sub"):
            inner = x if per_position(shift) else inner
        if not is_for_head:
            inner = None if rounds(node) or node.op == "reshard" else inner
        elif scaled := _unscaled(access):
            inner, scale = scaled[0], scale * scaled[1]
        else:
            inner = inner or _uncut(access) or next(iter(_operands(access, *ANNOTATIONS)), None)
        if not inner or inner.value.size < access.value.size:
            break
        access = inner
    return access, scale


class Linear(NamedTuple):
    """The arrays of `scale * (hidden @ weights) + bias`."""

    hidden: jax.Array
    weights: jax.Array
    bias: jax.Array | None = None
    scale: float = 1.0

    def plus(self, bias: jax.Array) -> "Linear":
        bias = jnp.broadcast_to(bias, self.weights.shape[1:])
        return self._replace(bias=bias if self.bias is None else self.bias + bias)

    def times(self, number: float) -> "Linear":
        bias = None if self.bias is None else self.bias * number
        return self._replace(bias=bias, scale=self.scale * number)

    def times_array(self, factor: jax.Array) -> "Linear":
        bias = None if self.bias is None else self.bias * factor
        return self._replace(hidden=(self.hidden * factor).astype(self.hidden.dtype), bias=bias)

    def over(self, factor: jax.Array) -> "Linear":
        return self.times_array(1 / factor)

    def masked(self, is_kept: jax.Array, fill: float) -> "Linear":
        bias = jnp.where(is_kept, 0 if self.bias is None else self.bias, fill)
        weights = sharded_like(jnp.where(is_kept[None], self.weights, 0), self.weights)
        return self._replace(weights=weights, bias=None).plus(bias)

    def sliced(self, kept: range) -> "Linear":
        window = slice(kept.start, kept.stop, kept.step)
        bias = None if self.bias is None else self.bias[window]
        return self._replace(weights=self.weights[:, window], bias=bias)

    def mean_logits(self, real: jnp.dtype) -> jax.Array:
        """The mean is linear, so it needs none of the logits."""
        weights = replicated(self.weights.mean(1, real))
        weights = lax.expand_dims(weights, range(self.hidden.ndim - 1))
        mean = (self.hidden.astype(real) * weights).sum(-1) * self.scale
        return mean if self.bias is None else mean + self.bias.mean(dtype=real)


class _LayerStep(NamedTuple):
    """One step between the matmul and the logits. `apply` also takes the operand's array."""

    apply: Callable[..., Linear]
    operand: Operand | None = None
    constants: tuple[float | range, ...] = ()


def _per_class(access: Access, classes: Digit) -> Operand | None:
    return Operand.best_of(chain(access, exact=True), ((classes,),))


def _step_at(access: Access) -> tuple[Access, _LayerStep] | None:
    """Returns the step that computes this value, and the value before it."""
    classes = next(digit for digit in access.digits if digit.counter == CLASS)
    if scaled := _unscaled(access):
        return scaled[0], _LayerStep(Linear.times, None, (scaled[1],))
    for x, (other,), _ in _with_others(access, "mul", "div"):
        if factor := Operand.best_of(chain(other, exact=True), ()):
            return x, _LayerStep(
                Linear.times_array if access.value.op == "mul" else Linear.over, factor
            )
    for x, (other,), _ in _with_others(access, "add"):
        if bias := _per_class(other, classes):
            return x, _LayerStep(Linear.plus, bias)
    for x, (flags, fill, *more), place in _with_others(access, "select_n"):
        mask, number = _per_class(flags, classes), fill.value.constant
        if place and mask and mask.value.dtype == bool and number is not None and not more:

            def masked(linear: Linear, flags: jax.Array, fill: float, place: int = place) -> Linear:
                return linear.masked(flags if place == 2 else ~flags, fill)

            return x, _LayerStep(masked, mask, (number,))
    node, along = access.value.made_by("slice"), class_axis(access)
    if node and along is not None and (axes := access.axes):
        (whole,), kept = node.inputs, window_of(node)[along]
        if whole.size // whole.shape[along] == access.value.size // len(kept):
            wider = (*axes[:along], (Digit(CLASS, 1, whole.shape[along]),), *axes[along + 1 :])
            return Access(whole, sum(wider, ())), _LayerStep(Linear.sliced, None, (kept,))
    return None


@dataclasses.dataclass(frozen=True)
class OutputLayer:
    """The matmul that computes the logits, and the steps after it."""

    matmul: JaxprNode
    hidden: Chain
    weights: Operand
    is_tied: bool  # whether the weights are stored with their classes first, as an embedding's are
    width: Digit | None  # None for a width of 1
    steps: Sequence[_LayerStep]  # in the program's order
    soft_cap: float | None
    nodes: frozenset[JaxprNode]
    values: Sequence[JaxprValue]  # those of the nodes' results that have the logits' size

    def hidden_in(self, rows: RowOrder) -> Given | None:
        found = Given.of(self.hidden, rows, ((self.width,) if self.width else (),))
        return found if found and found.operand.is_whole else None

    @property
    def operands(self) -> list[Operand]:
        """All but the hidden states."""
        return [self.weights, *(step.operand for step in self.steps if step.operand)]

    @property
    def scales_hidden(self) -> bool:
        return any(step.apply in (Linear.times_array, Linear.over) for step in self.steps)

    def linear(self, hidden: jax.Array, arrays: Arrays, real: jnp.dtype) -> Linear:
        linear = Linear(hidden, self.weights(arrays))
        for apply, operand, constants in self.steps:
            given = [operand(arrays)] if operand else []
            given = [x if x.dtype == bool else x.astype(real) for x in given]
            linear = apply(linear, *given, *constants)
        return linear._replace(scale=1.0) if is_close(linear.scale, 1) else linear


def _why_hidden(logits: JaxprValue) -> str | None:
    """If a matmul may lie a little further back, says what is in the way."""
    if not (last := logits.producer):
        return None
    if bodies_of(last) or last.op in ("custom_jvp_call", "custom_vjp_call"):
        return f"the logits come out of a loop or a call ({last.op})"

    def earlier(node: JaxprNode) -> list[JaxprNode]:
        whole = (value for value in node.inputs if value.size == logits.size)
        is_light = node.op in ELEMENTWISE or is_view(node)
        return [value.producer for value in whole if value.producer and is_light]

    nodes = itertools.islice(reachable([last], earlier), _LOOKBACK)
    is_near = any(node.op == "dot_general" for node in nodes)
    return f"it cannot fuse a step ({last.op}) after the matmul" if is_near else None


def layer_behind(access: Access, scale: float) -> OutputLayer | str | None:
    """Returns the layer that computes `access`, which holds the logits divided by `scale`.

    If a step of it cannot be fused, returns the reason. Returns None if no matmul is in sight.
    """
    result, soft_cap, values = access.value, None, []
    steps = [_LayerStep(Linear.times, None, (scale,))]
    while True:
        values += [view.value for view in chain(access)]
        if not _is_whole(access, access):
            return None
        access = chain(access)[-1]
        if inner := _operands(access, *ANNOTATIONS):
            (access,) = inner
        elif found := _step_at(access):
            access, steps = found[0], [found[1], *steps]
        elif (inner := _operands(access, "tanh")) and soft_cap is None:
            if any(step.apply is not Linear.times for step in steps):
                break
            # c * tanh(x) is the soft cap c of the logits c * x, so the steps so far still apply.
            (access,), soft_cap = inner, math.prod(step.constants[0] for step in steps)  # type: ignore[misc]
        else:
            break
    matmul = access.value.made_by("dot_general")
    term = next((term for term in terms(access) if term.op == "dot"), None)
    if not matmul or not term or not term.reduction:
        return _why_hidden(access.value)
    hidden, weights = sorted(map(chain, term.operands), key=lambda c: has_classes(c[0].digits))
    (width,) = row_major([term.reduction.count], term.reduction.counter)
    classes = tuple(digit for digit in access.digits if digit.counter == CLASS)
    operand = Operand.best_of(chain(weights[0], exact=True), (width, classes))
    if not operand or not operand.is_whole:
        return None  # the weights differ by position, as those of a resize do
    if not all(map(is_float, matmul.inputs)):
        return "its matmul has operands that are not floats"
    ends = [(Access.whole(value),) for value in matmul.inputs]
    ends += [(Access.whole(step.operand.value),) for step in steps if step.operand]
    nodes, hidden = nodes_between(result, ends), chain(hidden[0], exact=True)
    is_tied = has_classes(weights[-1].digits[:1])
    return OutputLayer(
        matmul, hidden, operand, is_tied, next(iter(width), None), steps, soft_cap, nodes, values
    )
