"""Passes the state of flax.nnx objects into a trace, and writes their changes back afterwards.

This follows `nnx.jit`, with one difference: only what has changed is written back. A model that is
only read may therefore belong to an outer trace.
"""

import contextlib
import dataclasses
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import jax

from .._jax.arrays import Tree

if TYPE_CHECKING:
    from flax import nnx

NnxObject: TypeAlias = "nnx.Pytree | nnx.Variable"
# What `nnx.split` returns for a list of objects. It is empty if there are none.
SplitState: TypeAlias = "tuple[nnx.GraphDef, nnx.State] | tuple[()]"
_TAG = "jaxmps.accelerate"


def _nnx() -> types.ModuleType:
    """Never imports flax: a program that has nnx objects has already imported it."""
    return sys.modules["flax.nnx"]


def is_nnx_object(value: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(value, (_nnx().Pytree, _nnx().Variable))


def owner_of(value: object) -> object:
    """Returns the object of a bound method, or else the value itself."""
    return value.__self__ if inspect.ismethod(value) else value


def has_nnx_state(value: object) -> bool:
    return is_nnx_object(owner_of(value))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Marks where an nnx object, or a method of one, was in a pytree."""

    number: int
    method: Callable[..., object] | None


def extract(tree: Tree) -> tuple[Tree, list[NnxObject]]:
    """Returns the tree with a placeholder for each nnx object, and the objects."""
    objects: list[NnxObject] = []

    def replace(leaf: object) -> object:
        if not has_nnx_state(leaf):
            return leaf
        objects.append(cast(NnxObject, owner_of(leaf)))
        return _Placeholder(len(objects) - 1, leaf.__func__ if inspect.ismethod(leaf) else None)

    return jax.tree.map(replace, tree, is_leaf=is_nnx_object), objects


def reinsert(tree: Tree, objects: Sequence[NnxObject]) -> Tree:
    def restore(leaf: object) -> object:
        if not isinstance(leaf, _Placeholder):
            return leaf
        owner = objects[leaf.number]
        return types.MethodType(leaf.method, owner) if leaf.method else owner

    return jax.tree.map(restore, tree, is_leaf=lambda node: isinstance(node, _Placeholder))


def update_context() -> contextlib.AbstractContextManager[object]:
    """Within this context, nnx remembers which of the caller's objects each copy came from."""
    return _nnx().update_context(_TAG) if "flax.nnx" in sys.modules else contextlib.nullcontext()


def split(objects: Sequence[NnxObject]) -> SplitState:
    """Returns the objects' structure and state as a pytree. Shared variables stay shared."""
    if not objects:
        return ()
    with _nnx().split_context(_TAG) as context:
        return context.split([*objects])


def _merge(state: SplitState, is_inner: bool) -> list[NnxObject]:
    with _nnx().merge_context(_TAG, is_inner) as context:
        return context.merge(*state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NnxChanges:
    variables: "nnx.State | None" = None  # the new values, if only variables changed
    everything: SplitState = ()  # otherwise all the objects of the arguments and the result

    def apply(self, objects: Sequence[NnxObject]) -> list[NnxObject]:
        """Writes the changes to the caller's objects. Returns the nnx objects of the result."""
        if self.everything:
            return _merge(self.everything, is_inner=False)[len(objects) :]
        if self.variables:
            _nnx().update([*objects], self.variables)
        return []


class NnxCopies:
    """The copies of the caller's nnx objects that the function is traced with."""

    def __init__(self, state: SplitState) -> None:
        self.objects = _merge(state, is_inner=True) if state else []
        self._before = self._contents() if state else None

    def _contents(self) -> tuple["nnx.GraphDef", list[NnxObject], dict[Hashable, list[object]]]:
        """Returns the structure, the objects in it, and each variable followed by its arrays."""
        structure, state = _nnx().split(self.objects)
        nodes = [node for _, node in _nnx().iter_graph(self.objects) if is_nnx_object(node)]
        flat = _nnx().to_flat_state(state)
        return structure, nodes, {path: [v, *jax.tree.leaves(v)] for path, v in flat}

    def changes(self, returned: Sequence[NnxObject]) -> NnxChanges:
        if returned:
            return NnxChanges(everything=split([*self.objects, *returned]))
        if not self._before:
            return NnxChanges()
        (structure, nodes, old), (new_structure, new_nodes, new) = self._before, self._contents()
        if structure != new_structure or not are_identical(nodes, new_nodes):
            return NnxChanges(everything=split(self.objects))
        changed = {
            path: own[0] for path, own in new.items() if not are_identical(own[1:], old[path][1:])
        }
        return NnxChanges(variables=_nnx().from_flat_state(changed))


def are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return [*map(id, first)] == [*map(id, second)]
