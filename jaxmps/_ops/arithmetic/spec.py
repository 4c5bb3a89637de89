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
