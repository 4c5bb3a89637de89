"""Describes arguments that are not arrays by their present contents, to find a compiled program.

An object's identity will not do, since the object may have changed since it was traced.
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

from .calls import closed_over
from .nnx_state import has_nnx_state

_ATOMS = (type(None), str, bytes, range, type, enum.Enum, np.dtype, np.ufunc, types.ModuleType)
# Anything deeper probably refers to itself.
_DEEPEST = 12


class CanChange(Exception):
    """Holds a description of an object whose contents cannot be read."""


@dataclasses.dataclass(frozen=True)
class _Same:
    """Stands for an immutable array, and keeps it alive so that no other gets its identity."""

    identity: int
    array: jax.Array = dataclasses.field(compare=False)


def _refuse_captured_models(function: types.FunctionType, seen: set[object]) -> None:
    """Follows the functions of its own module that it names, as far as an nnx object."""
    seen.add(function)
    for value in [
        *closed_over(function),
        *map(function.__globals__.get, function.__code__.co_names),
    ]:
        if has_nnx_state(value):
            raise CanChange(f"the nnx object that {function.__name__} closes over")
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
    # A dataclass that is hashed by value has promised that its fields are all there is to it.
    if dataclasses.is_dataclass(value) and type(value).__hash__ not in (None, object.__hash__):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise CanChange(f"an object of type {type(value).__name__}")


def snapshot(value: object, depth: int = _DEEPEST) -> Hashable:
    """Equal for two values only if a function cannot tell them apart. Raises CanChange."""
    if isinstance(value, numbers.Number | np.generic):
        # Equality will not do, since 1 == 1.0 == True, 0.0 == -0.0 and nan != nan.
        return type(value).__name__, repr(value)
    if isinstance(value, jax.core.Tracer) or depth == 0:
        raise CanChange("an object that holds a traced array, or itself")
    if isinstance(value, jax.Array):
        return _Same(id(value), value)
    # JAX's own objects, such as jitted functions and meshes, are made to be static arguments.
    is_of_jax = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    is_builtin = inspect.isbuiltin(value) and inspect.ismodule(value.__self__)
    if isinstance(value, (*_ATOMS, types.CodeType)) or is_builtin:
        return type(value), value
    if is_of_jax and isinstance(value, Hashable) and not isinstance(value, functools.partial):
        return type(value), value
    return type(value), *(snapshot(part, depth - 1) for part in _parts(value))


def snapshot_of_function(function: object) -> Hashable:
    """For the function that is accelerated. As under `jax.jit`, its closure counts as constant."""
    plain = function if inspect.ismethod(function) else inspect.unwrap(function)  # type: ignore[arg-type]
    if not inspect.isfunction(plain):
        return snapshot(function)
    _refuse_captured_models(plain, set())
    return None
