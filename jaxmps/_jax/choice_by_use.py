"""Chooses between two forms of a function by whether it is differentiated.

`jax.custom_jvp` cannot: under `vmap` it assumes that its function and its rule put the mapped axis
in the same place.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from .primitive import define_batching

Form = Callable[..., Sequence[jax.Array]]

_choice_p = Primitive("jaxmps_choice_by_use")
_choice_p.multiple_results = True


def choice_by_use(*operands: jax.Array, plain: Form, differentiated: Form) -> list[jax.Array]:
    """The two must give the same types, have no effects, and close over no traced value."""
    return _choice_p.bind(*operands, plain=plain, differentiated=differentiated)


def _evaluate(*operands: jax.Array, plain: Form, differentiated: Form) -> Sequence[jax.Array]:
    return plain(*operands)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ad.Zero],
    plain: Form,
    differentiated: Form,
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    given = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_varying(varying: dict[int, jax.Array]) -> Sequence[jax.Array]:
        return differentiated(*(varying.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_varying, [{i: primals[i] for i in given}], [given])


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], **forms: Form
) -> list[jax.Array]:
    mapped = {name: jax.vmap(form, tuple(axes)) for name, form in forms.items()}
    return choice_by_use(*operands, **mapped)


_choice_p.def_impl(_evaluate)
_choice_p.def_abstract_eval(lambda *types, plain, **_: jax.make_jaxpr(plain)(*types).out_avals)
ad.primitive_jvps[_choice_p] = _jvp
define_batching(_choice_p, _batch)
mlir.register_lowering(_choice_p, mlir.lower_fun(_evaluate))
