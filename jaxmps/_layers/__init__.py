"""What jaxmps.linen, jaxmps.nnx and jaxmps.equinox share. Nothing here imports a framework."""

import contextlib
from collections.abc import Iterator

from .._checks import Checker
from .._ops.activation import Activation, plain_activation


@contextlib.contextmanager
def extra(name: str, module: str) -> Iterator[None]:
    """Around a framework's imports, says how to install it if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != name:
            raise
        message = f"{module} needs {name}, which is not installed: pip install {name}"
        raise ModuleNotFoundError(message, name=name) from None


def checked_activation(layer: str, activation: Activation) -> Activation:
    """Refuses a bad activation when the layer is made. A good one comes back hashable."""
    return plain_activation(Checker(layer), activation)
