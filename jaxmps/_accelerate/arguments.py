"""Passes a call's arguments into a trace, and its results and side effects back out."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from .._checks import Checker
from . import nnx_state
from .graph import Program
from .mutations import CallParts, Edit, Function, MutationWatcher, apply_edits, containers_in
from .snapshots import NotCacheableError, snapshot

_Tree = TypeVar("_Tree")


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.floating):
        return leaf.dtype.isnative and leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Static(Generic[_Tree]):
    """A pytree with its arrays removed. As a static argument, it is compared by `key` alone."""

    structure: jax.tree_util.PyTreeDef = dataclasses.field(compare=False)
    others: dict[int, object] = dataclasses.field(compare=False)  # non-array leaves, by index
    key: Hashable = dataclasses.field(default_factory=object)  # the default equals no other key

    @classmethod
    def split(cls, tree: _Tree) -> tuple["Static[_Tree]", list[jax.Array]]:
        leaves, structure = jax.tree.flatten(tree)
        others = {place: leaf for place, leaf in enumerate(leaves) if not _is_array(leaf)}
        return cls(structure, others), [x for i, x in enumerate(leaves) if i not in others]

    def with_key(self, more: Hashable) -> "Static[_Tree]":
        """Keys it by its contents. Raises NotCacheableError if a leaf cannot be compared."""
        contents = tuple((place, snapshot(leaf)) for place, leaf in self.others.items())
        return dataclasses.replace(self, key=(self.structure, contents, more))

    def with_arrays(self, arrays: Sequence[jax.Array]) -> _Tree:
        rest, places = iter(arrays), range(len(arrays) + len(self.others))
        leaves = [self.others[i] if i in self.others else next(rest) for i in places]
        return jax.tree.unflatten(self.structure, leaves)


# This lets a jitted function return a `Static`, which `jax.jit` caches with the program.
jax.tree_util.register_static(Static)


class CallResults(NamedTuple):
    """What a `PureCall` returns. `result` and `edits` have placeholders for nnx objects."""

    result: object
    edits: dict[int, Edit]
    changes: nnx_state.NnxChanges


class PureCall(NamedTuple):
    """A call as a pytree: its nnx objects are placeholders, and their state is in `state`."""

    # None unless the function has state, since JAX's caches would keep it and its closure alive.
    function: Function | None
    args: Sequence[object]
    kwargs: dict[str, object]
    state: nnx_state.SplitState

    def run(self, check: Checker, function: Function) -> CallResults:
        """Calls `self.function`, or `function` if that is None."""
        copies = nnx_state.NnxCopies(self.state)
        own, args, kwargs = call = nnx_state.reinsert(self[:3], copies.objects)
        watcher = MutationWatcher(check, function if own is None else None, call)
        result = (function if own is None else own)(*args, **kwargs)
        (result, edits), returned = nnx_state.extract((result, watcher.edits()))
        _refuse_opaque_results(check, (result, edits), self)
        return CallResults(result, edits, copies.changes(returned))


def _refuse_opaque_results(
    check: Checker, results: tuple[object, dict[int, Edit]], call: PureCall
) -> None:
    """An object that is not a pytree could hide a tracer, which would leak out of the trace."""
    passed = {*map(id, jax.tree.leaves(call))}
    for leaf in jax.tree.leaves(results):
        try:
            if not _is_array(leaf) and id(leaf) not in passed:
                snapshot(leaf)
        except NotCacheableError:
            raise check.type_error(
                f"the function returns an object of type {type(leaf).__name__}, which is neither "
                "a pytree nor a constant. Return a dict or a tuple, or register the class, as with "
                "jax.tree_util.register_dataclass."
            ) from None


class PackedCall:
    """The caller's side of one call. Create and use it within `nnx_state.update_context()`."""

    def __init__(
        self, function: Function, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        is_pytree = not jax.tree_util.all_leaves([function])
        self.has_function = is_pytree or nnx_state.has_nnx_state(function)
        self._given: CallParts = (function if self.has_function else None, args, kwargs)
        rest, self._objects = nnx_state.extract(self._given)
        self.static, self.arrays = Static.split(PureCall(*rest, nnx_state.split(self._objects)))

    def finish(self, results: CallResults) -> object:
        """Applies the function's mutations to the caller's objects, and returns its result."""
        result, edits = nnx_state.reinsert(results[:2], results.changes.apply(self._objects))
        if edits:
            apply_edits(containers_in(self._given), edits)
        return result


def trace(
    check: Checker, function: Function, static: Static[PureCall], arrays: Sequence[jax.Array]
) -> tuple[Program, Static[CallResults]]:
    """Returns the call's jaxpr, and the part of its results that is not arrays."""

    def traced(arrays: Sequence[jax.Array]) -> tuple[Static[CallResults], list[jax.Array]]:
        return Static.split(static.with_arrays(arrays).run(check, function))

    program, (results, _) = jax.make_jaxpr(traced, return_shape=True)(arrays)
    return program, results
