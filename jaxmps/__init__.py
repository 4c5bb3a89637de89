"""Fused normalisation, loss and arithmetic layers for JAX, written in Metal Shading Language."""

import pkgutil

# In a checkout this folder shadows the installed one, which is where the compiled parts are.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._arithmetic import add, divide, multiply, subtract
from ._custom.api import metal_kernel
from ._loss.api import loss
from ._norm.api import batch_norm, batch_norm_inference, group_norm, instance_norm
from ._norm.statistics import Moments
from ._runtime.backends import backends

__version__ = "0.1.0"

__all__ = [
    "Moments",
    "add",
    "backends",
    "batch_norm",
    "batch_norm_inference",
    "divide",
    "group_norm",
    "instance_norm",
    "loss",
    "metal_kernel",
    "multiply",
    "subtract",
]
