"""The custom call that a backend emits, with the rule by which XLA may split its batch axes."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir

from .._plan.plan import Buffer
from .primitive import Lowered, new_primitive, operand_types, result_type


@dataclasses.dataclass(frozen=True)
class Site:
    """The `CallSite` that backends are given."""

    batch: tuple[int, ...]
    devices: int  # that XLA may spread the call over
    is_exported: bool

    @property
    def is_partitioned(self) -> bool:
        is_static = all(isinstance(size, int) for size in self.batch)
        return self.devices > 1 and bool(self.batch) and is_static

    @property
    def shared_batch(self) -> tuple[int, ...]:
        """The batch axes of a shared operand. XLA splits them too, so each device needs a copy."""
        return tuple(min(size, self.devices) if self.is_partitioned else 1 for size in self.batch)

    def custom_call(
        self,
        target: str,
        operands: Sequence[jax.Array],
        results: Sequence[Buffer],
        aliases: Mapping[int, int],
        **attributes: str,
    ) -> list[jax.Array]:
        call = _Call(
            self, target, tuple(results), tuple(aliases.items()), tuple(attributes.items())
        )
        return _custom_call_p.bind(*operands, call=call)


@dataclasses.dataclass(frozen=True)
class _Call:
    site: Site
    target: str
    results: tuple[Buffer, ...]
    aliases: tuple[tuple[int, int], ...]
    attributes: tuple[tuple[str, str], ...]


_custom_call_p = new_primitive("jaxmps_custom_call")


@_custom_call_p.def_abstract_eval
def _result_types(*operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    return [result_type(operands, (*call.site.batch, *r.shape), r.dtype) for r in call.results]


def _factor_name(index: int) -> str:
    """Shardy calls its factors i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def _sharding_rule(
    operands: Sequence[ShapedArray], results: Sequence[ShapedArray], batch: tuple[int, ...]
) -> mlir.ir.Attribute:
    """Tells Shardy that the batch axes may be split and that no other axis may."""
    sizes = list(batch)

    def factor(axis: int, size: int) -> str:
        if axis < len(batch) and size == batch[axis]:
            return _factor_name(axis)
        sizes.append(size)
        return _factor_name(len(sizes) - 1)

    def factors(aval: ShapedArray) -> str:
        return f"[{', '.join(factor(axis, size) for axis, size in enumerate(aval.shape))}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    extents = ", ".join(f"{_factor_name(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(_factor_name, range(len(batch), len(sizes))))
    replication = f" need_replication={{{whole}}}" if whole else ""
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{extents}}}{replication}, custom>"
    )


def _lower(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: _Call) -> Lowered:
    batch, extra = call.site.batch, {}
    if call.site.is_partitioned:
        # The partitioner needs both, as for JAX's own linear algebra.
        extra = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))}),
            "sdy.sharding_rule": _sharding_rule(operand_types(ctx), ctx.avals_out, batch),
        }
    rule = jax.ffi.ffi_lowering(
        call.target, extra_attributes=extra, operand_output_aliases=dict(call.aliases)
    )
    return rule(ctx, *operands, **dict(call.attributes))


mlir.register_lowering(_custom_call_p, _lower)
