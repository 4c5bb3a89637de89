"""Carries a call's arguments and results, arrays and others alike, across `jax.jit`."""

import dataclasses
import enum
import inspect
import numbers
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Generic, TypeVar

import jax
import numpy as np

_Tree = TypeVar("_Tree")


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.floating):
        return leaf.dtype.isnative and leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


def _cannot_change(leaf: object) -> bool:
    """Functions count, as they do for `jit`."""
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        fields = (getattr(leaf, field.name) for field in dataclasses.fields(leaf))
        is_hashed_by_value = type(leaf).__hash__ not in (None, object.__hash__)
        return is_hashed_by_value and all(map(_cannot_change, fields))
    if isinstance(leaf, tuple):
        return all(map(_cannot_change, leaf))
    kinds = (type(None), numbers.Number, np.generic, str, bytes, np.dtype, enum.Enum)
    return isinstance(leaf, kinds) or (callable(leaf) and bool(type(leaf).__hash__))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Generic[_Tree]):
    """A pytree whose only leaves are the arrays of another."""

    arrays: Sequence[jax.Array | None]
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata=dict(static=True))
    # With their types, since 1 == 1.0 == True.
    others: tuple[tuple[type, object] | None, ...] = dataclasses.field(metadata=dict(static=True))

    @classmethod
    def of(cls, tree: _Tree) -> "Packed[_Tree]":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if _is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        arrays = [None if other else leaf for leaf, other in zip(leaves, others, strict=True)]
        return cls(arrays, structure, others)

    def unpacked(self) -> _Tree:
        pairs = zip(self.arrays, self.others, strict=True)
        return jax.tree.unflatten(self.structure, [o[1] if o else array for array, o in pairs])

    @property
    def can_be_remembered(self) -> bool:
        """Whether a trace for these arguments holds for all that compare equal."""
        return all(_cannot_change(other[1]) for other in self.others if other)


Function = Callable[..., object]
Call = tuple[Function | None, Sequence[object], dict[str, object]]


def with_state(function: Function) -> Function | None:
    """As a pytree, if it is a module or a module's method.

    Others are no arguments: JAX's caches would keep them, and what they close over, alive.
    """
    if inspect.ismethod(function) and isinstance(function.__self__, _stateful_kinds()):
        return jax.tree_util.Partial(function.__func__, function.__self__)
    is_leaf = jax.tree_util.all_leaves([function])
    return None if is_leaf and not isinstance(function, _stateful_kinds()) else function


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands for one of the stateful objects."""

    number: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PureCall:
    """flax.nnx's objects change in place, so their state goes in apart and its changes return."""

    call: Call
    split: tuple[object, ...] = ()  # as `nnx.split` gives it

    @classmethod
    def of(cls, call: Call) -> tuple["PureCall", Callable[[object], None]]:
        """And the function that writes the changes to the caller's objects."""
        nnx, kinds, objects = _nnx(), _stateful_kinds(), []

        def replace(leaf: object) -> object:
            if not isinstance(leaf, kinds):
                return leaf
            objects.append(leaf)
            return _Place(len(objects) - 1)

        rest = jax.tree.map(replace, call, is_leaf=lambda node: isinstance(node, kinds))
        if not nnx or not objects:
            return cls(call), lambda changes: None
        return cls(rest, nnx.split(objects)), lambda changes: nnx.update(objects, changes)

    def run(self, function: Function) -> tuple[object, object]:
        """The result and the changes. `function` serves if the call has none."""

        def result_of(call: Call) -> object:
            own, args, kwargs = call
            return (function if own is None else own)(*args, **kwargs)

        nnx = _nnx()
        if not nnx or not self.split:
            return result_of(self.call), None
        objects = nnx.merge(*self.split, copy=True)

        def contents() -> dict[object, tuple[object, list[object]]]:
            flat = nnx.to_flat_state(nnx.state(objects))
            return {path: (variable, jax.tree.leaves(variable)) for path, variable in flat}

        def is_place(node: object) -> bool:
            return isinstance(node, _Place)

        def restore(leaf: object) -> object:
            return objects[leaf.number] if isinstance(leaf, _Place) else leaf

        before = contents()
        result = result_of(jax.tree.map(restore, self.call, is_leaf=is_place))
        changes = {
            path: variable
            for path, (variable, leaves) in contents().items()
            if path not in before or [*map(id, leaves)] != [*map(id, before[path][1])]
        }
        return result, nnx.from_flat_state(changes)


def _nnx() -> ModuleType | None:
    """A program that has such objects has imported it."""
    return sys.modules.get("flax.nnx")


def _stateful_kinds() -> tuple[type, ...]:
    nnx = _nnx()
    return (nnx.Pytree, nnx.Variable) if nnx else ()
