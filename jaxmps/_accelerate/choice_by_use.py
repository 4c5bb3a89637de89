"""Chooses between two forms of one function by how it comes to be used.

The fast form has backward kernels, which only a first derivative in reverse mode runs. Forward mode
and higher derivatives are faster in the plain form, as the user wrote it. A call is traced before
any of that is known, so it keeps both forms in one primitive, and each transformation narrows the
choice:

    nothing                  the form that is faster without a derivative
    JVP                      the JVP of the plain form, for now
    JVP, then partial eval   the fast form: reverse mode is splitting off the linear part
    any further JVP          the plain form

`jax.custom_jvp` cannot do this: its rule is not told whether it serves reverse mode.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from .._jax.lowering import automatic_devices
from .._jax.primitive import Axis, Lowered, operand_types, refuse_jet
from .._jax.sharding import mesh_of, shard_count

Form = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Forms:
    """All give the same results from the same operands."""

    evaluated: Form  # if the call is lowered as it stands
    plain: Form
    # Whether kernels would keep the operands split, over that many devices of an Auto mesh.
    keeps_splits: Callable[[int], bool]
    fast: Form | None = None  # until the first derivative is taken
    reverse_mode: Form | None = None  # for a JVP that partial evaluation has not yet split

    def __repr__(self) -> str:
        return "jaxmps.accelerate"

    def transformed(self, transform: Callable[[Form], Form]) -> "_Forms":
        fast, reverse_mode = (form and transform(form) for form in (self.fast, self.reverse_mode))
        evaluated, plain = transform(self.evaluated), transform(self.plain)
        return _Forms(evaluated, plain, self.keeps_splits, fast, reverse_mode)


_choice_p = core.Primitive("jaxmps_choice_by_use")
# The same, with `reverse_mode`. Only this one has rules for partial evaluation.
_jvp_p = core.Primitive("jaxmps_choice_of_jvp")


def _bind(operands: Sequence[jax.Array], forms: _Forms) -> list[jax.Array]:
    return (_jvp_p if forms.reverse_mode else _choice_p).bind(*operands, forms=forms)


def choice_by_use(
    *operands: jax.Array,
    plain: Form,
    fast: Form,
    needs_gradient: bool,
    keeps_splits: Callable[[int], bool],
) -> list[jax.Array]:
    """The forms must give the same types, have no side effects, and close over no traced value.

    With `needs_gradient`, the plain one is faster if there is no derivative.
    """
    # Traced now, since JAX's settings may have changed by the time that one is chosen.
    plain, fast = (core.jaxpr_as_fun(jax.make_jaxpr(form)(*operands)) for form in (plain, fast))
    # Nothing uses this, so it is never compiled. It shows `checkify` the program's own operations.
    plain(*lax.stop_gradient(operands))
    return _bind(operands, _Forms(plain if needs_gradient else fast, plain, keeps_splits, fast))


def _of_some(form: Form, operands: Sequence[jax.Array], varied: Sequence[int]) -> Form:
    """The form as a function of the operands at those places."""

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        given = dict(zip(varied, arrays, strict=True))
        return form(*(given.get(place, operand) for place, operand in enumerate(operands)))

    return function


def _floats(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], forms: _Forms
) -> tuple[Sequence[jax.Array], Sequence[jax.Array | ad.Zero]]:
    given = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    varied, count = [*given], len(primals)

    def plain_jvp(*operands: jax.Array) -> list[jax.Array]:
        """From the primals and the tangents, gives the results and the float ones' tangents."""
        function = _of_some(forms.plain, operands[:count], varied)
        results, tangents = jax.jvp(function, [operands[i] for i in varied], [*operands[count:]])
        return [*results, *_floats(tangents)]

    def reverse_mode(*operands: jax.Array) -> list[jax.Array]:
        """The same from the kernels. Each half keeps its plain form, for a second derivative."""
        assert forms.fast
        primals, function = operands[:count], _of_some(forms.fast, operands[:count], varied)
        results, linear = jax.linearize(function, *(primals[i] for i in varied))
        residuals, structure = jax.tree.flatten(linear)
        own, outputs = len(operands), len(results)

        def fast_tangents(*arrays: jax.Array) -> list[jax.Array]:
            return _floats(jax.tree.unflatten(structure, arrays[own:])(*arrays[count:own]))

        keeps = forms.keeps_splits
        of_results = _Forms(lambda *a: a[count:], lambda *a: forms.plain(*a[:count]), keeps)
        of_tangents = _Forms(fast_tangents, lambda *a: plain_jvp(*a[:own])[outputs:], keeps)
        return _bind([*primals, *results], of_results) + _bind([*operands, *residuals], of_tangents)

    operands = [*primals, *given.values()]
    if forms.fast:
        found = _bind(
            operands, _Forms(plain_jvp, plain_jvp, forms.keeps_splits, None, reverse_mode)
        )
    else:
        found = plain_jvp(*operands)
    # Each float result has a tangent at the end, and each integer has none.
    outputs = len(found) - len(_floats(found)) // 2
    results, rest = found[:outputs], iter(found[outputs:])
    return results, [
        next(rest) if _floats([y]) else ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results
    ]


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: jax.Array, forms: _Forms
) -> list[jax.Array | None]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(operands) if i not in linear}
    given = {i: ct for i, ct in enumerate(cotangents) if not isinstance(ct, ad.Zero)}
    # The forms outlive this call, so they close over places and types, and no array.
    known_places, used, count = [*known], [*given], len(operands)

    def transposed(form: Form) -> Form:
        def gradients(*arrays: jax.Array) -> Sequence[jax.Array]:
            def used_results(*tangents: jax.Array) -> list[jax.Array]:
                every = dict(zip(known_places, arrays, strict=False))
                every.update(zip(linear, tangents, strict=True))
                results = form(*(every[place] for place in range(count)))
                return [results[place] for place in used]

            pull_back = jax.linear_transpose(used_results, *linear.values())
            return pull_back([*arrays[len(known_places) :]])

        return gradients

    found = (
        _bind([*known.values(), *given.values()], forms.transformed(transposed)) if given else []
    )
    return [*map(dict(zip(linear, found, strict=False)).get, range(count))]


def _split(trace: object, *operands: jax.Array, forms: _Forms) -> Sequence[jax.Array]:
    assert forms.reverse_mode
    with core.set_current_trace(trace):
        return forms.reverse_mode(*operands)


def _split_in_checkpoint(
    policy: Callable[..., bool],
    unknown: Sequence[bool],
    instantiated: Sequence[bool],
    equation: core.JaxprEqn,
) -> tuple[
    core.JaxprEqn | None, core.JaxprEqn | None, Sequence[bool], Sequence[bool], list[core.Var]
]:
    """`jax.checkpoint` has its own partial evaluation. The rule for a `jit` does the work."""
    function = jax.jit(equation.params["forms"].reverse_mode)
    with equation.ctx.manager:
        (call,) = jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars)).eqns
    call = equation.replace(primitive=call.primitive, params=call.params)
    rule = partial_eval.partial_eval_jaxpr_custom_rules[call.primitive]
    return rule(policy, unknown, instantiated, call)


def _are_mapped(
    vmap: Callable[[Form], Form], form: Form, operands: Sequence[jax.Array]
) -> list[bool]:
    """For each of the form's results, whether it varies along the mapped axis."""
    flags: list[bool] = []
    probe = jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def note(size: int, mapped: list[list[bool]], results: object) -> tuple[object, list[bool]]:
        flags.extend(mapped[0])
        return results, mapped[0]

    results = jax.eval_shape(vmap(lambda *arrays: probe([*form(*arrays)])), *operands)
    return flags or [False] * len(results)


def _batch(
    axis: Axis, operands: Sequence[jax.Array], places: Sequence[int | None], forms: _Forms
) -> tuple[list[jax.Array], list[int | None]]:
    """A caller may rely on a result that the plain form leaves unmapped, as `jax.jacfwd` does."""
    vmap = functools.partial(
        jax.vmap, in_axes=tuple(places), axis_name=axis.name, axis_size=axis.size
    )
    are_mapped = _are_mapped(vmap, forms.plain, operands)

    def mapped(form: Form) -> Form:
        def results(*arrays: jax.Array) -> list[jax.Array]:
            own = are_mapped if all(are_mapped) else _are_mapped(vmap, form, arrays)
            out_axes = [0 if any(pair) else None for pair in zip(are_mapped, own, strict=True)]
            found = vmap(lambda *arrays: [*form(*arrays)], out_axes=out_axes)(*arrays)
            # A kernel maps all its results if any operand is mapped, and gives equal copies.
            triples = zip(found, own, are_mapped, strict=True)
            return [y[0] if is_own and not wanted else y for y, is_own, wanted in triples]

        return results

    return _bind(operands, forms.transformed(mapped)), [0 if m else None for m in are_mapped]


def _result_types(*operands: ShapedArray, forms: _Forms) -> tuple[Sequence[object], core.Effects]:
    """JAX counts the use of a named axis as an effect."""
    program = jax.make_jaxpr(forms.evaluated)(*operands)
    return program.out_avals, program.effects


def _lower(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, forms: _Forms) -> Lowered:
    # Only now does a mesh show that was given by `jax.jit`'s `in_shardings` or `out_shardings`.
    mesh = mesh_of(operand_types(ctx))
    devices = automatic_devices(ctx) // shard_count(mesh, mesh.explicit_axes)
    form = forms.evaluated if devices == 1 or forms.keeps_splits(devices) else forms.plain
    return mlir.lower_fun(form)(ctx, *operands)


for _primitive in (_choice_p, _jvp_p):
    _primitive.multiple_results = True
    _primitive.def_impl(lambda *operands, forms: [*forms.evaluated(*operands)])
    _primitive.def_effectful_abstract_eval(_result_types)
    ad.primitive_jvps[_primitive] = _jvp
    batching.fancy_primitive_batchers[_primitive] = _batch
    mlir.register_lowering(_primitive, _lower)
    refuse_jet(_primitive)
ad.primitive_transposes[_choice_p] = _transpose
partial_eval.custom_partial_eval_rules[_jvp_p] = _split
partial_eval.partial_eval_jaxpr_custom_rules[_jvp_p] = _split_in_checkpoint  # type: ignore[assignment]
