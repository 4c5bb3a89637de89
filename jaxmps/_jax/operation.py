"""What an operation provides, and where it will run. derivatives.py gives it JAX's rules."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence, Set
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .._backends.backend import Backend
from .._plan.device import TYPICAL_BATCH, is_static
from .arrays import Pytree, Tree, present
from .partition import Partition, Split
from .sharding import Names, spec_of


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a call runs. This is known only when the call is lowered."""

    backend: Backend | None  # None only for a composite operation, which is then all plain JAX
    devices: int = 1  # that XLA may spread the call over, in a way that tracing cannot see
    items: int = 1  # the number of indices into the batch axes, over all devices
    is_on_cpu: bool = False  # whether the plain JAX around the kernels runs on a CPU
    is_on_plugin: bool = False  # whether jax-mps runs it
    across: Names = ()  # see `Partition.across`; it is empty except on an explicit mesh
    interleaved: tuple[int, ...] = ()  # see `BatchedCall.interleaved`

    @property
    def kernel_backend(self) -> Backend:
        assert self.backend is not None
        return self.backend

    @property
    def items_per_device(self) -> int:
        return max(1, self.items // self.devices)

    def mapped(self, count: int) -> "Target":
        """The target for one item of a further batch axis."""
        return dataclasses.replace(
            self, items=self.items * (count if isinstance(count, int) else TYPICAL_BATCH)
        )

    def is_one_piece(self, shape: Sequence[int]) -> bool:
        """Whether an array of this shape is sure to be whole, in one call on one device."""
        return self.devices == 1 and not self.across and is_static(shape)

    def piece_count(self, size: int) -> int:
        """How many `Pieces` an axis needs, so that any even sharding leaves each piece whole."""
        return math.gcd(size, self.devices) if isinstance(size, int) else 1

    def total(self, tree: Tree) -> Tree:
        """The sum over the shards of the reduced axes."""
        return lax.psum(tree, self.across) if self.across else tree


def require_static(item: Pytree[jax.Array]) -> None:
    """Raises an error for a symbolic size in an item, since launches are sized from its shapes."""
    for array in jax.tree.leaves(item):
        if symbolic := [size for size in array.shape if not isinstance(size, int)]:
            raise ValueError(
                f"jaxmps: only the batch axis, axis 0, may have a symbolic size; got {symbolic[0]} "
                'on another. Fix that size, or pass backend="reference".'
            )


Inputs = TypeVar("Inputs", bound=NamedTuple)
Outputs = TypeVar("Outputs")
Saved = TypeVar("Saved")

# The keys are names of inputs. There may be more gradients than were wanted.
Gradients = Mapping[str, jax.Array]


class Operation(abc.ABC, Generic[Inputs, Outputs, Saved]):
    """A hashable description of a function: a frozen dataclass, whose fields are static options.

    Its inputs are a named tuple of arrays, with None for an absent one. Its outputs, and what it
    saves for the backward kernels, are any pytrees. It never sees the axes of a vmap.

    A subclass supplies `name`, `reference`, `forward` and `backward`. All else has a default.
    """

    FLOPS: ClassVar[tuple[int, int]] = (1, 1)  # roughly, for each element: forward, and backward
    # The inputs that have no batch axis, for the default `partition`.
    PARAMETERS: ClassVar[tuple[str, ...]] = ()
    # Whether `forward` and `backward` are mostly plain JAX, and so also run without a backend.
    IS_COMPOSITE: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What messages and _policy.py call it."""

    @abc.abstractmethod
    def reference(self, inputs: Inputs) -> tuple[Outputs, Saved]:
        """The definition, in plain JAX."""

    @abc.abstractmethod
    def forward(self, target: Target, inputs: Inputs, save: bool) -> tuple[Outputs, Saved]:
        """The same results from kernels. What is saved is ignored unless `save` is set."""

    @abc.abstractmethod
    def backward(
        self, target: Target, inputs: Inputs, saved: Saved, cotangents: Outputs, wanted: Set[str]
    ) -> Gradients:
        """The wanted gradients, from kernels. A zero cotangent is None, but never all are.

        A gradient may have a wider type than its input. It is rounded after any sum over devices.
        """

    def partition(self, inputs: Inputs) -> Partition:
        """How the arrays are split on an explicit mesh, given the inputs' shapes and shardings.

        By default all but the `PARAMETERS` are split along axis 0, as the first input is.
        """
        batch = Split(*spec_of(inputs[0])[:1])
        of_inputs = (Split() if name in self.PARAMETERS else batch for name in inputs._fields)
        return Partition(inputs._make(of_inputs), batch, batch)

    def is_linear_in(self, names: Set[str]) -> bool:
        """Whether it is affine in the named inputs together, as `jax.linear_transpose` needs."""
        return False

    def causes_of_nan(self, inputs: Inputs) -> list[str]:
        """Sentences for the error under `jax.debug_nans`. The inputs are concrete."""
        given = present(inputs._asdict())
        names = [name for name, x in given.items() if not jnp.isfinite(x).all()]
        return [f"Its input {name!r} is not all finite." for name in names]

    # The remaining methods only save time or memory.

    def resume(self, inputs: Inputs, saved: Saved) -> Outputs:
        """The reference's outputs, to be differentiated by JAX.

        An override may skip work by using `saved`. JAX treats that as a constant, so the override
        must supply its derivatives.
        """
        return self.reference(inputs)[0]

    def fold_vmap_axis(self, item: Inputs, unmapped: Set[str]) -> Self | None:
        """The operation that takes a vmap's axis as one more leading axis of every input.

        That axis has size 1 in the `unmapped` inputs. `item` has the types of the inputs without
        it. With None, the backend repeats the launches for each index.
        """
        return None

    def for_gradients(self, names: Set[str]) -> Self:
        """The operation to run when it is differentiated with respect to the named inputs."""
        return self

    def linearized(
        self, inputs: Inputs, outputs: Outputs, tangents: Inputs
    ) -> tuple[Inputs, Inputs]:
        """Inputs and tangents that give the same derivative, but are cheaper to keep.

        If the derivative reads only an input's type, its tangent may take its place. Reverse mode
        then keeps nothing for it.
        """
        return inputs, tangents

    def with_plugin_calls(
        self, is_mapped: bool, is_differentiated: bool
    ) -> "Operation[Inputs, Outputs, Saved] | None":
        """A variant whose reference uses jax-mps's own calls, for a call that is used like this.

        It is never differentiated more than once.
        """
        return None
