"""Works out, while a program is read, which of its arrays hold one known number."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

Number = bool | int | float

_COPIES = ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze")
# What the libraries do with counts, epsilons and fixed indices.
_RULES: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_COPIES, lambda number: number),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "gt")},
    "div": np.divide,
    "sqrt": np.sqrt,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}


def _is_real(dtype: object) -> TypeGuard[np.dtype]:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    return isinstance(dtype, np.dtype) and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def rounded(number: object, dtype: np.dtype) -> Number:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype).item()


def constant_of(array: object) -> Number | None:
    """Of a literal, or an array that a function closes over."""
    aval = jax.typeof(array)
    if isinstance(array, jax.core.Tracer | jax.Ref) or getattr(aval, "shape", None) != ():
        return None
    return rounded(array, aval.dtype) if _is_real(aval.dtype) else None


def folded(primitive: str, operands: Sequence[Number | None], dtype: object) -> Number | None:
    if primitive not in _RULES or None in operands or not _is_real(dtype):
        return None
    with np.errstate(all="ignore"):
        return rounded(_RULES[primitive](*operands), dtype)
