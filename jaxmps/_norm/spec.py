"""What describes a norm: its static options, and its arrays."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "gelu")
_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")


class NormInputs(NamedTuple):
    """Arrays, their buffers, their gradients or flags about them. Most operations use only some."""

    x: Any = None
    gamma: Any = None
    beta: Any = None
    residual: Any = None
    mask: Any = None  # of x's rank
    mean: Any = None
    variance: Any = None
    count: Any = None


@dataclasses.dataclass(frozen=True)
class NormSpec:
    channel_axis: int  # not negative
    real: np.dtype  # of the arithmetic, the parameters and the statistics
    dtype: np.dtype  # of the result
    epsilon: float = 0.0
    activation: str = "identity"
    leak: float = 0.0
    group_size: int = 1
    count_dtype: np.dtype = dataclasses.field(default=np.dtype("int32"))

    def gates_shape(self, inputs: NormInputs) -> tuple[int, int] | None:
        """The shape of the saved bits that spare the backward pass reading the residual, if any.

        This must not depend on the backend: the two passes could be lowered for different ones.
        """
        if inputs.residual is None or self.activation not in _PIECEWISE_LINEAR:
            return None
        shape = inputs.x.shape
        inner = math.prod(shape[self.channel_axis + 1 :])
        run, rest = shape[self.channel_axis] if inner == 1 else inner, math.prod(shape[1:])
        if self.real != "float32" or not all(
            isinstance(n, int) and n % 8 == 0 for n in (run, rest)
        ):
            return None
        return shape[0], rest // 8
