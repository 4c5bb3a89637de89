"""Checks the arguments of `metal_kernel` and of the kernel that it returns."""

import math
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._checks import Checker, as_array, would_wrap
from .source import ATTRIBUTES, ELEMENT_TYPES, Size, TemplateArgument

check = Checker("metal_kernel")

MAX_ARRAYS = 30  # Metal has 31 buffer slots, and the shapes take one
_MAX_THREADS = 1024
_RESERVED = {
    *("device", "constant", "thread", "threadgroup", "kernel", "vertex", "fragment", "metal"),
    *("half", "bfloat", "uint", "compat", *ELEMENT_TYPES.values(), *ATTRIBUTES),
}


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise check.type_error(f"{name} must be a string; got {type(value).__name__}")
    return value.replace("\r\n", "\n")


def sequence(name: str, value: object, names: Sequence[str] | None = None) -> list[object]:
    """Checks for a list or tuple. If `names` is given, it must have one entry for each name."""
    if not isinstance(value, list | tuple):
        raise check.type_error(f"{name} must be a list or tuple; got {type(value).__name__}")
    if names is not None and len(value) != len(names):
        raise check.value_error(
            f"{name} must have one entry for each of {list(names)}; got {len(value)}"
        )
    return list(value)


def identifier(name: str, value: object) -> str:
    word = text(name, value)
    if not re.fullmatch(r"[A-Za-z_]\w*", word, re.ASCII):
        raise check.value_error(
            f"{name} must be letters, digits and underscores, with no digit first; got {value!r}"
        )
    return word


def distinct_names(names: Sequence[str]) -> None:
    for name in names:
        if name in _RESERVED or name.startswith("jaxmps_"):
            raise check.value_error(
                f"{name!r} means something else in a kernel; choose another name"
            )
        if names.count(name) > 1:
            raise check.value_error(
                f"{name!r} names more than one input, output or template argument"
            )


def math_mode(options: object) -> str:
    if options is None:
        return "safe"
    if not isinstance(options, Mapping):
        raise check.type_error(f"compile_options must be a dict or None; got {options!r}")
    for key in options:
        check.choice("each key of compile_options", key, ["math_mode"])
    return check.choice("math_mode", options.get("math_mode", "safe"), ["safe", "relaxed", "fast"])


def _dtype_name(value: object) -> str | None:
    # `np.dtype` would also accept None, as float64, and a NumPy scalar, as its dtype.
    if not isinstance(value, str | type | np.dtype):
        return None
    try:
        name = jnp.dtype(value).name
    except TypeError:
        return None
    return name if name in ELEMENT_TYPES else None


def output_dtype(name: str, value: object, is_atomic: bool) -> str:
    dtype = _dtype_name(value)
    if dtype is None:
        raise check.type_error(
            f"the dtype of output {name!r} must be one of {', '.join(ELEMENT_TYPES)}; got {value!r}"
        )
    if jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)) != jnp.dtype(dtype):
        raise check.type_error(f"output {name!r} is {dtype}, which needs jax_enable_x64 to be set")
    if is_atomic and (jnp.dtype(dtype).itemsize < 4 or dtype == "complex64"):
        raise check.type_error(
            f"output {name!r} is {dtype}, but atomic_outputs needs a type such as float32, int32 "
            "or uint32"
        )
    return dtype


def input_array(name: str, value: object) -> jax.Array:
    expected = f"input {name!r} must be a Python number or an array of {', '.join(ELEMENT_TYPES)}"
    if type(value) is float:
        value = np.float32(value)
    elif type(value) is int and -(2**31) <= value < 2**31:
        value = np.int32(value)
    try:
        data = as_array(value)
        array = jnp.asarray(data)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise check.type_error(f"{expected}; got {type(value).__name__} ({error})") from None
    if str(array.dtype) not in ELEMENT_TYPES:
        raise check.type_error(f"{expected}; got {array.dtype}")
    if would_wrap(data):
        raise check.value_error(
            f"input {name!r} holds values beyond {array.dtype}; set jax_enable_x64"
        )
    if not all(isinstance(size, int) for size in array.shape):
        raise check.type_error(f"input {name!r} must have a static shape; got {array.shape}")
    return array


def size(name: str, value: object, low: int = 0, high: int = 2**63 - 1) -> Size:
    extents = tuple(check.integer(f"each entry of {name}", n) for n in sequence(name, value))
    if not all(low <= extent <= high for extent in extents):
        bounds = f"from {low} to {high}" if high < 2**63 - 1 else f"{low} or more"
        raise check.value_error(f"each entry of {name} must be {bounds}; got {extents}")
    return extents


def geometry(given_grid: object, given_threadgroup: object) -> tuple[Size, Size]:
    """Returns the grid, and the threadgroup clamped to the grid."""
    grid = size("grid", given_grid, 0, 2**32 - 1)
    threadgroup = size("threadgroup", given_threadgroup, 1)
    for name, extents in [("grid", grid), ("threadgroup", threadgroup)]:
        if len(extents) != 3:
            raise check.value_error(f"{name} must have three entries, (x, y, z); got {extents}")
    if math.prod(threadgroup) > _MAX_THREADS:
        raise check.value_error(
            f"threadgroup must have at most {_MAX_THREADS} threads; got {threadgroup}, which has "
            f"{math.prod(threadgroup)}"
        )
    return grid, tuple(map(min, grid, threadgroup))


def template(value: object) -> tuple[TemplateArgument, ...]:
    arguments = []
    for entry in [] if value is None else sequence("template", value):
        name, given = sequence("each entry of template", entry, ["name", "value"])
        name = identifier("each name in template", name)
        if isinstance(given, bool | np.bool_):
            arguments.append(TemplateArgument(name, bool(given)))
        elif isinstance(given, int | np.integer) and -(2**31) <= given < 2**31:
            arguments.append(TemplateArgument(name, int(given)))
        elif dtype := _dtype_name(given):
            arguments.append(TemplateArgument(name, dtype))
        else:
            raise check.value_error(
                f"template argument {name!r} must be a dtype, a static 32-bit int or a bool; got "
                f"{given!r}. Pass other values as inputs."
            )
    return tuple(arguments)


def initial_value(value: object, name: str, dtype: str) -> bytes:
    """Returns `init_value` as the bytes of one element of the output."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        value = value if isinstance(value, jax.core.Tracer) else value.item()
    if not isinstance(value, int | float):
        raise check.type_error(f"init_value must be a static Python number or None; got {value!r}")
    if "int" in dtype and not np.iinfo(dtype).min - 1 < value < np.iinfo(dtype).max + 1:
        raise check.value_error(
            f"init_value {value} does not fit output {name!r}, which is {dtype}"
        )
    with np.errstate(over="ignore"):
        return np.array(value if "int" in dtype else float(value), jnp.dtype(dtype)).tobytes()
