"""Builds cache keys from the current contents of non-array arguments.

An object's identity is not a safe key, since the object may have been mutated after it was traced.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Hashable

import jax
import numpy as np

from .graph import closed_over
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
