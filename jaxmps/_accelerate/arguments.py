"""Passes a call's arguments into a trace, and its results and side effects back out.

Arrays are traced. Outside `jit`, a *snapshot* of everything else in the call is the key under which
the compiled program is cached.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple

import jax
import numpy as np

from .._checks import Checker
from .._jax.arrays import Tree
from . import nnx_state
from .graph import Program, closed_over
from .mutations import CallParts, Edit, Function, MutationWatcher, apply_edits, containers_in
from .nnx_state import has_nnx_state

_ATOMS = (type(None), str, bytes, range, type, enum.Enum, np.dtype, np.ufunc, types.ModuleType)
# An object that is nested more deeply than this probably contains itself.
_MAX_DEPTH = 12


class NotCacheableError(Exception):
    """Raised for an object whose contents cannot be compared. The message describes the object."""


@dataclasses.dataclass(frozen=True)
class _ArrayIdentity:
    """Identifies an immutable array by its `id`, and keeps it alive so the id is not reused."""

    identity: int
    array: jax.Array = dataclasses.field(compare=False)


def _refuse_captured_models(function: types.FunctionType, seen: set[object]) -> None:
    """Raises if the function, or one that it names in its own module, captures an nnx object."""
    seen.add(function)
    named_globals = map(function.__globals__.get, function.__code__.co_names)
    for value in [*closed_over(function), *named_globals]:
        if has_nnx_state(value):
            raise NotCacheableError(f"the nnx object that {function.__name__} closes over")
        if not inspect.isfunction(value) or value in seen:
            continue
        if value.__globals__ is function.__globals__:
            _refuse_captured_models(value, seen)


def _parts(value: object) -> list[object]:
    if isinstance(value, tuple | list):
        return [*value]
    if isinstance(value, frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__.__code__, value.__self__]
    if inspect.isfunction(value):
        _refuse_captured_models(value, set())
        cells = closed_over(value)
        return [value.__module__, value.__code__, value.__defaults__, value.__kwdefaults__, cells]
    # A dataclass that is hashed by value promises that its fields describe it completely.
    if dataclasses.is_dataclass(value) and type(value).__hash__ not in (None, object.__hash__):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise NotCacheableError(f"an object of type {type(value).__name__}")


def snapshot(value: object, depth: int = _MAX_DEPTH) -> Hashable:
    """Returns a key that is equal only for values that no function can tell apart."""
    if isinstance(value, numbers.Number | np.generic):
        # Equality is the wrong test, since 1 == 1.0 == True, 0.0 == -0.0 and nan != nan.
        return type(value).__name__, repr(value)
    if isinstance(value, jax.core.Tracer) or depth == 0:
        raise NotCacheableError("an object that holds a traced array, or itself")
    if isinstance(value, jax.Array):
        return _ArrayIdentity(id(value), value)
    # JAX's own objects, such as jitted functions and meshes, are designed to be static arguments.
    is_of_jax = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    is_builtin = inspect.isbuiltin(value) and inspect.ismodule(value.__self__)
    if isinstance(value, (*_ATOMS, types.CodeType)) or is_builtin:
        return type(value), value
    if is_of_jax and isinstance(value, Hashable) and not isinstance(value, functools.partial):
        return type(value), value
    return type(value), *(snapshot(part, depth - 1) for part in _parts(value))


def snapshot_of_function(function: object) -> Hashable:
    """Returns the accelerated function's key. As under `jax.jit`, its closure is a constant."""
    plain = function if inspect.ismethod(function) else inspect.unwrap(function)  # type: ignore[arg-type]
    if not inspect.isfunction(plain):
        return snapshot(function)
    _refuse_captured_models(plain, set())
    return None


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.floating):
        return leaf.dtype.isnative and leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Static(Generic[Tree]):
    """A pytree with its arrays removed. As a static argument, it is compared by `key` alone."""

    structure: jax.tree_util.PyTreeDef = dataclasses.field(compare=False)
    others: dict[int, object] = dataclasses.field(compare=False)  # non-array leaves, by index
    key: Hashable = dataclasses.field(default_factory=object)  # the default equals no other key

    @classmethod
    def split(cls, tree: Tree) -> tuple["Static[Tree]", list[jax.Array]]:
        leaves, structure = jax.tree.flatten(tree)
        others = {place: leaf for place, leaf in enumerate(leaves) if not _is_array(leaf)}
        return cls(structure, others), [x for i, x in enumerate(leaves) if i not in others]

    def with_key(self, more: Hashable) -> "Static[Tree]":
        """Keys it by its contents. Raises NotCacheableError if a leaf cannot be compared."""
        contents = tuple((place, snapshot(leaf)) for place, leaf in self.others.items())
        return dataclasses.replace(self, key=(self.structure, contents, more))

    def with_arrays(self, arrays: Sequence[jax.Array]) -> Tree:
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
