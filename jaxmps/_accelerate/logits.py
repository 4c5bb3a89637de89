"""Follows the logits forward through a program, and works out the formula of each value.

Nearly every loss of a classifier or a language model is a function of a few numbers for each
position: its cross entropy, log-sum-exp, mean logit and top class. The *outputs* are the values
where the formulas end. If they are all that the rest of the program needs, a kernel can compute
them, however they were spelled and whatever follows.
"""

import heapq
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jax import lax

from .formula_rules import OPERATIONS, applied
from .formulas import LOGITS, ONE, ZERO, Formula, Mark
from .graph import JaxprNode, JaxprValue, in_order
from .labels import identity_of, one_hot_formula, per_position, pick_at
from .rows import (
    CLASS,
    Cut,
    Cuts,
    Given,
    RowOrder,
    class_axis,
    has_classes,
    in_own_order,
    window_of,
    without_classes,
)
from .views import Access, Axes, Chain, chain, flat_index, is_float, is_view, viewed

# A value has two formulas: for the positions that a mask keeps, and for the rest. JAX's `where=`
# needs that. They are the same if there is no mask.
Cases = tuple[Formula, ...]

_REDUCTIONS: dict[str, Callable[[Formula], Formula | None]] = {
    "reduce_max": Formula.largest,
    "argmax": Formula.top_class,
}


class Known(NamedTuple):
    """A value of the program, and what it holds."""

    access: Access
    cuts: Cuts
    cases: Cases
    summed: Axes = ()  # the axes of positions over which it is a sum too

    @property
    def is_per_class(self) -> bool:
        return has_classes(self.access.digits)

    @property
    def rows(self) -> RowOrder:
        axes = self.access.axes
        if axes is None or (self.is_per_class and class_axis(self.access) is None):
            axes = (tuple(digit for digit in self.access.digits if digit.counter != CLASS),)
        return RowOrder(self.cuts, without_classes(axes) + self.summed)


class FoundLabels(NamedTuple):
    given: Given
    identity: Hashable
    node: JaxprNode  # the first that reads them
    channel_axis: int  # where the logits have their classes there
    is_dense: bool
    is_clamped: bool  # whether an index out of range stands for the nearest class

    @property
    def is_gathered(self) -> bool:
        return self.node.op == "gather"


def _each(rule: Callable[..., Formula | None], *operands: Cases) -> Cases | None:
    found = tuple(filter(None, map(rule, *operands)))
    return found if len(found) == len(operands[0]) else None


def _picked(formula: Formula, mode: lax.GatherScatterMode) -> Formula | None:
    """The formula at each position's label. A gather's mode says what a bad index gives."""
    if formula.marks:
        return None
    at_label = Formula(formula.terms).times(Formula.of(Mark.ONE_HOT))
    found = at_label and at_label.summed(1)
    if found and mode == lax.GatherScatterMode.FILL_OR_DROP:
        found += Formula.of(Mark.NAN_IF_INVALID)
    elif found:
        # The index is clamped, so every position has a class.
        found = Formula.sum_of((p._replace(marks=frozenset()), n) for p, n in found.terms.items())
        if mode != lax.GatherScatterMode.CLIP:
            # XLA clamps an index that breaks the promise to be in bounds, but drops its gradient.
            stopped = found.stopped()
            slope = stopped and (found - stopped).times(Formula.of(Mark.IS_VALID))
            found = stopped and slope and stopped + slope
    return found and Formula(found.terms, formula.is_exponential)


class Reading:
    """All that can be known from `start`, which holds the logits divided by `scale`.

    Without `reads_means`, one-hot labels are taken as dense and a plain sum is not followed.
    """

    def __init__(
        self, start: Access, scale: float, reads_means: bool = True, reads_argmax: bool = True
    ) -> None:
        self.start, self.scale = start, scale
        self.classes = next(digit for digit in start.digits if digit.counter == CLASS)
        self._reads_means, self._reads_argmax = reads_means, reads_argmax
        self.known = {start.value: Known(start, (), (LOGITS.scaled(1 / scale),) * 2)}
        self.nodes: set[JaxprNode] = set()
        self.labels: FoundLabels | None = None
        self.has_other_labels = False
        self.mask: Given | None = None
        self._mask_identity: Hashable = None
        # How many operations read the dense labels, and whether one gives their zeros no gradient.
        self.dense_reads, self.masks_labels = 0, False
        self._follow_users()

    def _follow_users(self) -> None:
        waiting = {user.position: user for user in self.start.value.users}
        order = sorted(waiting)
        while order:
            node = waiting[heapq.heappop(order)]
            before = self.labels, self.mask, self._mask_identity, self.dense_reads
            if not (found := self._result_of(node)):
                self.labels, self.mask, self._mask_identity, self.dense_reads = before
                continue
            self.known[node.outputs[0]] = found
            self.nodes.add(node)
            for user in () if found.summed else node.users:
                if user.position not in waiting:
                    waiting[user.position] = user
                    heapq.heappush(order, user.position)
        # A broadcast of a known value belongs here too, if only the nodes here use it.
        views = {user for user in waiting.values() if user not in self.nodes and is_view(user)}
        for view in in_order(views)[::-1]:
            if not view.outputs[0].is_result and self.nodes.issuperset(view.users):
                self.nodes.add(view)

    def other_users(self, value: JaxprValue) -> list[JaxprNode]:
        return [user for user in value.users if user not in self.nodes]

    @property
    def outputs(self) -> list[Known]:
        """The values for each position that the rest of the program needs, in its order."""
        known = (found for found in self.known.values() if not found.is_per_class)
        return [k for k in known if k.access.value.is_result or self.other_users(k.access.value)]

    def _result_of(self, node: JaxprNode) -> Known | None:
        if len(node.outputs) != 1 or not node.outputs[0].size:
            return None
        (result,) = node.outputs
        known = (self.known[value] for value in node.inputs if value in self.known)
        lead = max(known, key=lambda found: found.access.value.size)
        if lead.summed:
            return None
        if node.op in OPERATIONS:
            if lead.access.value.shape != result.shape:
                return None
            access = Access(result, lead.access.digits)
            cases = self._elementwise(node, lead._replace(access=access))
            return Known(access, lead.cuts, cases) if cases else None
        if node.op == "dot_general":
            return self._contracted(node, lead)
        if lead.access.value is not node.inputs[0]:
            return None
        if node.op == "slice":
            return self._cut(node, lead)
        if is_view(node):
            return self._moved(node, lead)
        if node.op == "gather":
            return self._gathered(node, lead) if lead.is_per_class else None
        if node.op == "reduce_sum" or node.op in _REDUCTIONS:
            return self._reduced(node, lead, node.params["axes"])
        return None

    def _moved(self, node: JaxprNode, of: Known) -> Known | None:
        (result,), digits = node.outputs, of.access.digits
        if node.op == "transpose":
            if (axes := of.access.axes) is None:
                return None
            digits = flat_index(axes[place] for place in node.params["permutation"])
        access = Access(result, digits)
        is_same = result.size == of.access.value.size and viewed(access) == of.access
        return of._replace(access=access) if is_same else None

    def _cut(self, node: JaxprNode, of: Known) -> Known | None:
        (result,), window, along = node.outputs, window_of(node), class_axis(of.access)
        if of.access.axes is None or (of.is_per_class and along is None):
            return None
        digits = Access.whole(result).digits
        if along is not None:
            if len(window.pop(along)) != self.classes.size:
                return None
            digits = in_own_order(result.shape, along)
        return Known(Access(result, digits), (*of.cuts, Cut(of.rows.axes, (*window,))), of.cases)

    def _labelled(
        self, found: Chain, node: JaxprNode, at: Known, is_dense: bool, is_clamped: bool = False
    ) -> bool:
        """Records the labels. Returns False if there are other labels already."""
        given = Given.of(found, at.rows, ((self.classes,),) * is_dense)
        along, identity = class_axis(at.access), (identity_of(found[0]), at.cuts, is_clamped)
        if not given or along is None:
            return False
        self.labels = self.labels or FoundLabels(given, identity, node, along, is_dense, is_clamped)
        self.dense_reads += is_dense
        self.has_other_labels |= self.labels.identity != identity
        return self.labels.identity == identity

    def _operand(self, access: Access | None, node: JaxprNode, at: Known) -> Cases | None:
        """`at` has the layout of the node's elements."""
        if access is None:
            return None
        for step in chain(access):
            if found := self.known.get(step.value):
                is_aligned = found.access == step and found.cuts == at.cuts and not found.summed
                return found.cases if is_aligned else None
            if step.value.constant is not None:
                return (Formula.of(step.value.constant),) * 2
        # Arithmetic with anything else for each position is left to the program.
        if not at.is_per_class:
            return None
        indices: list[Chain] = []
        formula = one_hot_formula(access, at.rows, indices)
        is_one_hot = self._reads_means and len({identity_of(found[0]) for found in indices}) == 1
        if formula and (not indices or is_one_hot):
            is_usable = all(self._labelled(found, node, at, False) for found in indices[:1])
            return (formula, formula) if is_usable else None
        is_factor = node.op in ("mul", "dot_general") and is_float(access.value)
        if is_factor and self._labelled(chain(access, exact=True), node, at, True):
            return (Formula.of(Mark.DENSE),) * 2
        return None

    def _is_mask(self, flags: Access, at: Known) -> bool:
        """Whether the flags are the mask of the positions. The first such flags become it."""
        identity = identity_of(flags), at.cuts
        shared = per_position(flags) if at.is_per_class and not self.mask else ()
        if shared and not any(step.value in self.known for step in shared):
            self.mask, self._mask_identity = Given.of(shared, at.rows), identity
        return bool(self.mask) and identity == self._mask_identity

    def _without_zeros(self, node: JaxprNode, operands: Sequence[Access]) -> Cases | None:
        """Reads `where(labels != 0, labels * x, 0)` as `labels * x`."""
        flags, zero, product = (chain(operand)[-1] for operand in operands)
        test, multiply = flags.value.made_by("ne"), product.value.made_by("mul")
        if not test or not multiply or (test.inputs[1].constant, zero.value.constant) != (0, 0):
            return None
        tested, *factors = (
            flags.of_operand(test.inputs[0]),
            *map(product.of_operand, multiply.inputs),
        )
        found = self.known.get(product.value)
        sources = {chain(factor)[-1] for factor in factors if factor}
        if not tested or not found or found.access != product or chain(tested)[-1] not in sources:
            return None
        if any(step.value in self.known for step in chain(tested)):
            return None
        # optax has this mask too, but its custom derivative rule ignores the mask.
        if all(call.op != "transparent" for call in node.calls):
            if found.cases[0].factors:
                return None
            self.masks_labels = True
        return found.cases

    def _elementwise(self, node: JaxprNode, at: Known) -> Cases | None:
        accesses = [*filter(None, map(at.access.of_operand, node.inputs))]
        if len(accesses) < len(node.inputs):
            return None
        operands: list[Cases | None] = []
        if node.op == "select_n" and len(accesses) == 3 and node.inputs[0].constant is None:
            if at.is_per_class and (cases := self._without_zeros(node, accesses)):
                return cases
            if self._is_mask(accesses[0], at):
                operands = [(ONE, ZERO)]
        operands += [self._operand(access, node, at) for access in accesses[len(operands) :]]
        if not all(operands):
            return None
        return _each(lambda *formulas: applied(node, formulas), *filter(None, operands))

    def _gathered(self, node: JaxprNode, of: Known) -> Known | None:
        if not (pick := pick_at(node, of.access)):
            return None
        is_clamped = pick.mode != lax.GatherScatterMode.FILL_OR_DROP
        if not self._labelled(chain(pick.indices), node, of, False, is_clamped):
            return None
        cases = _each(lambda formula: _picked(formula, pick.mode), of.cases)
        return Known(Access(node.outputs[0], pick.digits), of.cuts, cases) if cases else None

    def _contracted(self, node: JaxprNode, of: Known) -> Known | None:
        """An einsum with labels is a product and then a sum."""
        side = node.inputs.index(of.access.value)
        contracted, batch = node.params["dimension_numbers"]
        own, theirs = ([*batch[i], *contracted[i]] for i in (side, 1 - side))
        axes, other = of.access.axes, node.inputs[1 - side]
        if axes is None or not len(own) == len(axes) == len(other.shape):
            return None
        digits = flat_index(axes[own[theirs.index(place)]] for place in range(len(axes)))
        labels = self._operand(Access(other, digits), node, of)
        if not labels or any(case.is_exponential for case in (*of.cases, *labels)):
            return None
        if not (products := _each(Formula.times, of.cases, labels)):
            return None
        return self._reduced(node, of._replace(cases=products), contracted[side], batch[side])

    def _reduced(
        self, node: JaxprNode, of: Known, places: Sequence[int], kept: Sequence[int] | None = None
    ) -> Known | None:
        """Reduces the axes at `places`. The others stay in their order, or in that of `kept`."""
        axes, along = of.access.axes, class_axis(of.access)
        if axes is None or (of.is_per_class and along not in places):
            return None
        if kept is None:
            kept = [place for place in range(len(axes)) if place not in places]
        access = Access(node.outputs[0], flat_index(axes[place] for place in kept))
        summed = tuple(axes[place] for place in places if place != along and axes[place])
        if along is None:
            is_squeeze = not summed and node.op == "reduce_sum"
            return of._replace(access=access) if is_squeeze else None
        if node.op in _REDUCTIONS:
            is_read = not summed and (self._reads_argmax or node.op != "argmax")
            cases = _each(_REDUCTIONS[node.op], of.cases) if is_read else None
        elif self._reads_means or of.cases[0].is_exponential or of.cases[0].marks:
            cases = _each(lambda formula: formula.summed(self.classes.size), of.cases)
        else:
            cases = None
        if not cases or (summed and any(case.is_exponential for case in cases)):
            return None
        return Known(access, of.cuts, cases, summed)
