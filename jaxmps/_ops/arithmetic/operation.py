"""The operation behind add, subtract, multiply and divide."""

import dataclasses
from collections.abc import Set
from typing import Self

import jax
import jax.numpy as jnp

from ..._jax.operation import Gradients, Operation
from ..._jax.partition import Partition, Split
from ..._jax.sharding import names_in, spec_of, without
from ..._jax.target import Target
from ..._plan.geometry import limits
from ..._plan.geometry.setting import Setting
from ..elementwise import suits_formula
from . import launches, reference
from .spec import ArithmeticInputs, ArithmeticSpec


@dataclasses.dataclass(frozen=True)
class Arithmetic(Operation[ArithmeticInputs, jax.Array, None]):
    FAMILY = "arithmetic"
    FLOPS = (1, 2)

    spec: ArithmeticSpec

    @property
    def title(self) -> str:
        return f"jaxmps.{self.spec.name}"

    def is_linear_in(self, names: Set[str]) -> bool:
        return all(names.isdisjoint(launches.inputs_read(self.spec, name)) for name in names)

    def absorbing(self, item: ArithmeticInputs, unmapped: Set[str]) -> Self | None:
        is_small = limits.is_small_item(jnp.broadcast_shapes(*(x.shape for x in item)))
        return self if is_small and item.primary.ndim == item.secondary.ndim else None

    def suits_kernels(self, setting: Setting, inputs: ArithmeticInputs) -> bool:
        is_trivial = bool(self.spec.slopes) or self.spec.dtype.itemsize == 2
        if is_trivial and limits.has_cheap_broadcast(setting, [x.shape for x in inputs]):
            return False
        return suits_formula(setting, inputs, is_cheap=True)

    def partition(self, inputs: ArithmeticInputs) -> Partition:
        first, second = map(spec_of, inputs)
        pairs = zip(first, without(second, names_in(first)), strict=True)
        split = Split(*(primary or secondary for primary, secondary in pairs))
        return Partition(split, split, split)

    def reference(self, inputs: ArithmeticInputs) -> tuple[jax.Array, None]:
        return reference.arithmetic(self.spec, inputs), None

    def forward(
        self, target: Target, inputs: ArithmeticInputs, save: bool
    ) -> tuple[jax.Array, None]:
        return launches.value(target, self.spec, inputs), None

    def backward(
        self,
        target: Target,
        inputs: ArithmeticInputs,
        saved: None,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        spec = self.spec
        # Where the derivative is 1 everywhere, the cotangent is already the gradient.
        found = {
            name: cotangents
            for name, x, slope in zip(inputs._fields, inputs, spec.slopes, strict=False)
            if slope == 1 and (x.shape, x.dtype) == (cotangents.shape, cotangents.dtype)
        }
        if rest := [name for name in inputs._fields if name in wanted and name not in found]:
            found |= launches.gradients(target, spec, inputs, cotangents, rest)
        return found
