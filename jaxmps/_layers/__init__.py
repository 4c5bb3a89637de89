"""Code shared by jaxmps.linen, jaxmps.nnx and jaxmps.equinox. It imports no framework."""

import contextlib
from collections.abc import Iterator

from .._checks import Checker
from .._ops.activation import Activation, plain_activation


@contextlib.contextmanager
def requires(name: str, module: str) -> Iterator[None]:
    """Wraps a framework's imports, to say how to install the framework if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != name:
            raise
        message = f"{module} needs {name}, which is not installed: pip install {name}"
        raise ModuleNotFoundError(message, name=name) from None


def checked_activation(layer: str, activation: Activation) -> Activation:
    """Validates an activation when the layer is built, and returns it in a hashable form."""
    return plain_activation(Checker(layer), activation)
