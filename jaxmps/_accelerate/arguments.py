"""Carries a call's arguments, results and side effects across a trace."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from .._checks import Checker
from . import nnx_state
from .mutations import Edit, Watch, apply_edits, containers_in
from .snapshots import CanChange, snapshot

_Tree = TypeVar("_Tree")

Function = Callable[..., object]


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.floating):
        return leaf.dtype.isnative and leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Static(Generic[_Tree]):
    """All of a pytree but its arrays. `jax.jit` compares only the key."""

    structure: jax.tree_util.PyTreeDef = dataclasses.field(compare=False)
    others: dict[int, object] = dataclasses.field(compare=False)  # the leaves, by their places
    key: Hashable = dataclasses.field(default_factory=object)  # by default it equals no other

    @classmethod
    def split(cls, tree: _Tree) -> tuple["Static[_Tree]", list[jax.Array]]:
        leaves, structure = jax.tree.flatten(tree)
        others = {place: leaf for place, leaf in enumerate(leaves) if not _is_array(leaf)}
        return cls(structure, others), [x for i, x in enumerate(leaves) if i not in others]

    def with_key(self, more: Hashable) -> "Static[_Tree]":
        """Raises CanChange if a leaf's contents cannot be read."""
        contents = tuple((place, snapshot(leaf)) for place, leaf in self.others.items())
        return dataclasses.replace(self, key=(self.structure, contents, more))

    def joined(self, arrays: Sequence[jax.Array]) -> _Tree:
        rest, places = iter(arrays), range(len(arrays) + len(self.others))
        leaves = [self.others[i] if i in self.others else next(rest) for i in places]
        return jax.tree.unflatten(self.structure, leaves)


# `jax.jit` keeps the one that the function returned when it was traced.
jax.tree_util.register_static(Static)


class CallResults(NamedTuple):
    """A pure call's results. The first two have stand-ins for their nnx objects."""

    result: object
    edits: dict[int, Edit]
    changes: nnx_state.Changes


class PureCall(NamedTuple):
    """A call whose nnx objects are replaced by stand-ins, with their state held in `state`."""

    # None unless it has state, since JAX's caches would keep it, and its closure, alive.
    function: Function | None
    args: Sequence[object]
    kwargs: dict[str, object]
    state: tuple[object, ...]

    def run(self, check: Checker, function: Function) -> CallResults:
        """`function` serves if the call has none."""
        copies = nnx_state.Copies(self.state)
        own, args, kwargs = call = nnx_state.put_back(self[:3], copies.objects)
        watch = Watch(check, function if own is None else None, call)
        result = (function if own is None else own)(*args, **kwargs)
        (result, edits), returned = nnx_state.taken_out((result, watch.edits()))
        _refuse_opaque_results(check, (result, edits), self)
        return CallResults(result, edits, copies.changes(returned))


def _refuse_opaque_results(check: Checker, results: object, call: PureCall) -> None:
    """An object that is no pytree could hold an array of the trace, which ends with the call."""
    passed = {*map(id, jax.tree.leaves(call))}
    for leaf in jax.tree.leaves(results):
        try:
            if not _is_array(leaf) and id(leaf) not in passed:
                snapshot(leaf)
        except CanChange:
            raise check.type_error(
                f"the function returns an object of type {type(leaf).__name__}, which is neither "
                "a pytree nor a constant. Return a dict or a tuple, or register the class, as with "
                "jax.tree_util.register_dataclass."
            ) from None


class Crossing:
    """The caller's side of one call. Make and use it within `nnx_state.update_context()`."""

    def __init__(
        self, function: Function, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        is_pytree = not jax.tree_util.all_leaves([function])
        self.has_function = is_pytree or nnx_state.has_nnx_state(function)
        self._given = (function if self.has_function else None, args, kwargs)
        rest, self._objects = nnx_state.taken_out(self._given)
        self.static, self.arrays = Static.split(PureCall(*rest, nnx_state.split(self._objects)))

    def finish(self, outcome: CallResults) -> object:
        """Makes the function's changes in the caller's objects, and gives its result."""
        result, edits = nnx_state.put_back(outcome[:2], outcome.changes.apply(self._objects))
        if edits:
            apply_edits(containers_in(self._given), edits)
        return result
