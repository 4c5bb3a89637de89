"""What describes an arithmetic operation: its static options, and its arrays."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np


class ArithmeticInputs(NamedTuple):
    primary: jax.Array
    secondary: jax.Array  # of the same rank


@dataclasses.dataclass(frozen=True)
class ArithmeticSpec:
    name: str
    dtype: np.dtype  # of the result
    primary_scale: float
    secondary_scale: float
    bias: float
    minimum: float | None
    maximum: float | None

    @property
    def real(self) -> np.dtype:
        return np.dtype("float64" if self.dtype == "float64" else "float32")

    @property
    def slopes(self) -> tuple[float, ...]:
        """The derivatives by the two operands if those are constants, and otherwise empty."""
        if self.name not in ("add", "subtract") or (self.minimum, self.maximum) != (None, None):
            return ()
        return self.primary_scale, self.secondary_scale * (-1 if self.name == "subtract" else 1)
