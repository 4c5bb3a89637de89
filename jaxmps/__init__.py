"""Fused norms, losses, image layers and arithmetic for JAX, in Metal Shading Language."""

import importlib
import pkgutil
import sys
import types
import typing

# In a checkout this folder shadows the installed one, which is where the compiled parts are.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import _pickling
from ._accelerate.api import accelerate as accelerate
from ._accelerate.api import assume_device as assume_device
from ._accelerate.api import explain as explain
from ._backends.choice import backends as backends
from ._ops.activate import activate as activate
from ._ops.arithmetic import add as add
from ._ops.arithmetic import divide as divide
from ._ops.arithmetic import multiply as multiply
from ._ops.arithmetic import subtract as subtract
from ._ops.depthwise import depthwise_conv as depthwise_conv
from ._ops.loss.api import cross_entropy as cross_entropy
from ._ops.loss.api import loss as loss
from ._ops.loss.head import linear_cross_entropy as linear_cross_entropy
from ._ops.norm.channel_api import batch_norm as batch_norm
from ._ops.norm.channel_api import batch_norm_inference as batch_norm_inference
from ._ops.norm.channel_api import group_norm as group_norm
from ._ops.norm.channel_api import instance_norm as instance_norm
from ._ops.norm.moments import Moments as Moments
from ._ops.norm.row_norms import add_layer_norm as add_layer_norm
from ._ops.norm.row_norms import add_rms_norm as add_rms_norm
from ._ops.norm.row_norms import layer_norm as layer_norm
from ._ops.norm.row_norms import rms_norm as rms_norm
from ._ops.pooling import avg_pool as avg_pool
from ._ops.pooling import max_pool as max_pool
from ._ops.resample import pad as pad
from ._ops.resample import upsample as upsample
from ._selftest import apple_checks as _apple_checks
from ._user_kernels.api import metal_kernel as metal_kernel
from ._version import __version__ as __version__

__all__ = [name for name, value in globals().items() if callable(value)]

# These are for annotations. Users do not construct them.
from ._ops.activation import Activation as Activation
from ._user_kernels.api import MetalKernel as MetalKernel

_pickling.register(__name__)
_apple_checks.install_plugin_checks()
if sys.platform == "darwin":
    _apple_checks.install_metal_checks()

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
