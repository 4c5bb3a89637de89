"""Operations that stand only in patterns, which are traced and never run."""

from collections.abc import Callable

import jax
from jax.extend.core import Primitive

_either_p = Primitive("either")
_either_p.def_abstract_eval(lambda first, *_: first)
_label_p = Primitive("label")
_label_p.def_abstract_eval(lambda array, name: array)


def either(*choices: jax.Array) -> jax.Array:
    """Matches any of them. A product outside does not merge with products inside."""
    return _either_p.bind(*choices)


def label(name: str, array: jax.Array) -> jax.Array:
    """Lets a rule ask which value of the program this was."""
    return _label_p.bind(array, name=name)


def _operation(name: str) -> Callable[[jax.Array], jax.Array]:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda array: array)
    return primitive.bind


# These match the functions with derivative rules of their own that calls.py knows by those names.
relu, relu6, gelu = map(_operation, ("relu", "relu6", "gelu"))
