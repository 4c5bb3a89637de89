"""Encodes a kernel's parameter struct by reading its MSL declaration, which fixes the layout."""

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from .source import Source

# A string is the name of an enumerator in snake case: "in_runs" for kInRuns.
Value: TypeAlias = "float | str | Sequence[int] | Fields"
Fields: TypeAlias = Mapping[str, Value]

_SCALARS: dict[str, "type[ctypes._SimpleCData[int] | ctypes._SimpleCData[float]]"] = {
    "int": ctypes.c_int32,
    "uint": ctypes.c_uint32,
    "long": ctypes.c_int64,
    "ulong": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


@functools.cache
def _struct_type(source: Source, name: str, real: str) -> type[ctypes.Structure]:
    fields = []
    for field in source.structs[name]:
        scalar = _SCALARS.get(real if field.type == "real" else field.type)
        element = scalar or _struct_type(source, field.type, real)
        fields.append((field.name, element if field.length is None else element * field.length))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _assign(struct: ctypes.Structure, values: Fields, source: Source) -> None:
    for name, value in values.items():
        current = getattr(struct, name)
        if isinstance(value, Mapping):
            _assign(current, value, source)
        elif isinstance(value, list | tuple):
            current[: len(value)] = value
        else:
            number = source.enumerators[value] if isinstance(value, str) else value
            setattr(struct, name, number)
            if isinstance(current, int) and getattr(struct, name) != number:
                raise ValueError(f"jaxmps: the array is too large: {name} would be {number}")


def _as_initializer(struct: ctypes.Structure) -> Iterator[str]:
    for name, *_ in struct._fields_:
        value = getattr(struct, name)
        nested = isinstance(value, ctypes.Structure)
        yield "{" + ",".join(_as_initializer(value)) + "}" if nested else str(value)


def encode_params(source: Source, struct: str, real: str, values: Fields) -> tuple[bytes, str]:
    """Returns the struct's bytes, and its `options` as a C++ initializer. Omitted fields are 0."""
    encoded = _struct_type(source, struct, real)()
    _assign(encoded, values, source)
    options = getattr(encoded, "options", None)
    return bytes(encoded), "0" if options is None else ",".join(_as_initializer(options))
