"""What an operation provides. derivatives.py makes that differentiable to any order."""

import abc
from collections.abc import Mapping, Set
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from .._plan.geometry.setting import Setting
from .partition import Partition
from .target import Target

Inputs = TypeVar("Inputs", bound=NamedTuple)
Outputs = TypeVar("Outputs")
Saved = TypeVar("Saved")

# By the name of the input. There may be more than were wanted.
Gradients = Mapping[str, jax.Array]


class Operation(abc.ABC, Generic[Inputs, Outputs, Saved]):
    """A hashable description of a function of one item.

    Its inputs are a named tuple of arrays, with None for an absent one. Its outputs, and what it
    saves for the backward kernels, are any pytrees.
    """

    FAMILY: ClassVar[str]  # what warnings call it
    FLOPS: ClassVar[tuple[int, int]]  # about, for each element: forward, and backward
    # Whether `forward` and `backward` arrange XLA's work too, and so serve without a backend.
    IS_COMPOSITE: ClassVar[bool] = False

    @property
    def title(self) -> str:
        """What errors call it."""
        return f"jaxmps's {self.FAMILY}"

    def is_linear_in(self, names: Set[str]) -> bool:
        """Up to a constant, in the named inputs together. `jax.linear_transpose` needs that."""
        return False

    def absorbing(self, item: Inputs, unmapped: Set[str]) -> Self | None:
        """The operation that takes the axis of a `vmap` as one more leading axis of every input.

        That has size 1 where the input is not mapped. With None, each index becomes an item.
        `item` has the types of one index's inputs.
        """
        return None

    def anticipating(self, varied: Set[str]) -> Self:
        """The operation to run when derivatives by the named inputs are to follow."""
        return self

    def linearized(
        self, inputs: Inputs, outputs: Outputs, tangents: Inputs
    ) -> tuple[Inputs, Inputs]:
        """Inputs and tangents that give the same derivative. The backward pass keeps those."""
        return inputs, tangents

    def causes_of_nan(self, inputs: Inputs) -> list[str]:
        """Sentences for the error under `jax.debug_nans`. The inputs are concrete."""
        given = {name: x for name, x in inputs._asdict().items() if x is not None}
        return [
            f"Its input {name!r} is not all finite."
            for name, x in given.items()
            if not jnp.isfinite(x).all()
        ]

    def suits_kernels(self, setting: Setting, inputs: Inputs) -> bool:
        """If not, the reference is clearly faster on these shapes, and runs unless told not to."""
        return True

    def with_plugin_calls(self) -> "Operation[Inputs, Outputs, Saved] | None":
        """The same with a reference that uses jax-mps's own calls, and has only a gradient."""
        return None

    def fits_shards(self, inputs: Inputs, wanted: Set[str]) -> bool:
        """Whether the kernels can work on such shards. If not, XLA partitions the reference."""
        return True

    @abc.abstractmethod
    def partition(self, inputs: Inputs) -> Partition:
        """On an explicit mesh, given the inputs' shapes and shardings."""

    @abc.abstractmethod
    def reference(self, inputs: Inputs) -> tuple[Outputs, Saved]:
        """In plain JAX."""

    def resume(self, inputs: Inputs, saved: Saved) -> Outputs:
        """The reference's outputs, to be differentiated.

        An override may save work by using `saved`. JAX takes that for a constant, so the override
        must supply its derivatives.
        """
        return self.reference(inputs)[0]

    @abc.abstractmethod
    def forward(self, target: Target, inputs: Inputs, save: bool) -> tuple[Outputs, Saved]:
        """The same from kernels. What is saved is ignored unless `save` is set."""

    @abc.abstractmethod
    def backward(
        self, target: Target, inputs: Inputs, saved: Saved, cotangents: Outputs, wanted: Set[str]
    ) -> Gradients:
        """From kernels. A cotangent that is zero is None, though never all of them.

        A gradient may be wider than its input. It is rounded after any sum over devices.
        """
