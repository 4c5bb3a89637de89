"""A test double of Metal: it enforces Apple's rules and runs the real kernels in the simulator."""

from .install import install, installed
from .runtime import Double

__all__ = ["Double", "install", "installed"]
