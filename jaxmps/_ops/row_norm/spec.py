"""What describes a row norm: its static options, and its arrays. A row is the last axis."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np


class RowInputs(NamedTuple):
    """All have x's rank. gamma and beta have whole rows, and the arithmetic's type."""

    x: jax.Array
    branch: jax.Array | None = None
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    mask: jax.Array | None = None


class RowOutputs(NamedTuple):
    y: jax.Array
    total: jax.Array | None  # x, plus the branch if there is one


class RowStatistics(NamedTuple):
    """What is saved for each row."""

    means: jax.Array | None  # if centred
    rstds: jax.Array  # 1 / standard deviation
    counts: jax.Array | None  # under a mask


@dataclasses.dataclass(frozen=True)
class RowNormSpec:
    centred: bool  # layer norm, and not RMS norm
    real: np.dtype  # of the arithmetic, the parameters and the statistics
    dtype: np.dtype  # of y
    epsilon: float
    activation: str
    negative_slope: float
    returns_total: bool
