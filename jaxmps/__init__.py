"""Fused normalisation, loss and arithmetic layers for JAX, written in Metal Shading Language."""

import importlib
import pkgutil
import sys
import types
import typing

# In a checkout this folder shadows the installed one, which is where the compiled parts are.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import _old_modules
from ._accelerate.api import accelerate, explain
from ._backends.choice import backends
from ._ops.activation import Activation as Activation
from ._ops.arithmetic import add, divide, multiply, subtract
from ._ops.loss.api import loss
from ._ops.loss.cross_entropy import cross_entropy
from ._ops.loss.head_api import linear_cross_entropy
from ._ops.norm.channel_api import batch_norm, batch_norm_inference, group_norm, instance_norm
from ._ops.norm.moments import Moments
from ._ops.norm.row_api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from ._selftest import known_answers as _known_answers
from ._user_kernels.api import MetalKernel as MetalKernel
from ._user_kernels.api import metal_kernel
from ._version import __version__ as __version__

# Activation and MetalKernel are public too, for annotations: nobody constructs them.
__all__ = [
    "Moments",
    "accelerate",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "backends",
    "batch_norm",
    "batch_norm_inference",
    "cross_entropy",
    "divide",
    "explain",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "loss",
    "metal_kernel",
    "multiply",
    "rms_norm",
    "subtract",
]

# Pickles and error messages then name the public path, which never moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
MetalKernel.__module__ = __name__

_old_modules.register()
_known_answers.install_plugin_checks()
if sys.platform == "darwin":
    _known_answers.install_metal_checks()

if typing.TYPE_CHECKING:
    from . import equinox as equinox
    from . import linen as linen
    from . import mps as mps
    from . import nnx as nnx
else:

    def __getattr__(name: str) -> types.ModuleType:
        """These load on first use, since three of them need a framework."""
        if name in ("equinox", "linen", "mps", "nnx"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
