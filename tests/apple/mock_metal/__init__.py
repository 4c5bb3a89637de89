"""A mock of Metal. It enforces Apple's rules and runs the real kernels in the simulator."""

from .install import install, installed
from .runtime import MockMetal

__all__ = ["MockMetal", "install", "installed"]
