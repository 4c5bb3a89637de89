"""flax.nnx's objects change in place, so their state crosses the trace apart from other arguments.

This follows `nnx.jit`, with one difference: only what has changed is written back. A model that is
only read may therefore belong to an outer trace.
"""

import contextlib
import dataclasses
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

_Tree = TypeVar("_Tree")
_TAG = "jaxmps.accelerate"


def _nnx() -> types.ModuleType:
    """A program that has such objects has imported it."""
    return sys.modules["flax.nnx"]


def is_nnx_object(value: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(value, (_nnx().Pytree, _nnx().Variable))


def has_nnx_state(value: object) -> bool:
    """Whether it is such an object, or a method of one."""
    return is_nnx_object(value.__self__ if inspect.ismethod(value) else value)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands in a pytree for one of the objects, or for its method."""

    number: int
    method: Callable[..., object] | None


def taken_out(tree: _Tree) -> tuple[_Tree, list[object]]:
    """The tree with a stand-in for each object, and the objects."""
    objects: list[object] = []

    def replace(leaf: object) -> object:
        if not has_nnx_state(leaf):
            return leaf
        objects.append(leaf.__self__ if inspect.ismethod(leaf) else leaf)
        return _Place(len(objects) - 1, leaf.__func__ if inspect.ismethod(leaf) else None)

    return jax.tree.map(replace, tree, is_leaf=is_nnx_object), objects


def put_back(tree: _Tree, objects: Sequence[object]) -> _Tree:
    def restore(leaf: object) -> object:
        if not isinstance(leaf, _Place):
            return leaf
        owner = objects[leaf.number]
        return types.MethodType(leaf.method, owner) if leaf.method else owner

    return jax.tree.map(restore, tree, is_leaf=lambda node: isinstance(node, _Place))


def update_context() -> contextlib.AbstractContextManager[object]:
    """Within this, nnx remembers which object of the trace stands for which of the caller's."""
    return _nnx().update_context(_TAG) if "flax.nnx" in sys.modules else contextlib.nullcontext()


def split(objects: Sequence[object]) -> tuple[object, ...]:
    """Their structure and their state, as a pytree. Shared variables stay shared."""
    if not objects:
        return ()
    with _nnx().split_context(_TAG) as context:
        return context.split([*objects])


def _merge(state: tuple[object, ...], is_inner: bool) -> list[object]:
    with _nnx().merge_context(_TAG, is_inner) as context:
        return context.merge(*state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    variables: object = None  # those that have new values, if nothing else has changed
    everything: tuple[object, ...] = ()  # or else the arguments' objects, and the result's

    def apply(self, objects: Sequence[object]) -> list[object]:
        """Writes them to the caller's objects, and gives the objects of the result."""
        if self.everything:
            return _merge(self.everything, is_inner=False)[len(objects) :]
        if self.variables:
            _nnx().update([*objects], self.variables)
        return []


class Copies:
    """The objects that a function is traced with."""

    def __init__(self, state: tuple[object, ...]) -> None:
        self.objects = _merge(state, is_inner=True) if state else []
        self._before = self._contents() if state else None

    def _contents(self) -> tuple[object, list[object], dict[object, list[object]]]:
        """The structure, the objects in it, and each variable followed by its arrays."""
        structure, state = _nnx().split(self.objects)
        nodes = [node for _, node in _nnx().iter_graph(self.objects) if is_nnx_object(node)]
        flat = _nnx().to_flat_state(state)
        return structure, nodes, {path: [v, *jax.tree.leaves(v)] for path, v in flat}

    def changes(self, returned: Sequence[object]) -> Changes:
        if returned:
            return Changes(everything=split([*self.objects, *returned]))
        if not self._before:
            return Changes()
        (structure, nodes, old), (new_structure, new_nodes, new) = self._before, self._contents()
        if structure != new_structure or not are_identical(nodes, new_nodes):
            return Changes(everything=split(self.objects))
        changed = {
            path: own[0] for path, own in new.items() if not are_identical(own[1:], old[path][1:])
        }
        return Changes(variables=_nnx().from_flat_state(changed))


def are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return [*map(id, first)] == [*map(id, second)]
