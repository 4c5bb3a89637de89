"""A pickle names the module that defined a class or function. These are the first release's."""

import sys
import types

from ._backends import choice
from ._ops.arithmetic import api as arithmetic_api
from ._ops.loss import api as loss_api
from ._ops.norm import api as norm_api
from ._ops.norm import statistics
from ._user_kernels import api as user_kernel_api

_MOVED = {
    "jaxmps._arithmetic": arithmetic_api,
    "jaxmps._custom.api": user_kernel_api,
    "jaxmps._loss.api": loss_api,
    "jaxmps._norm.api": norm_api,
    "jaxmps._norm.statistics": statistics,
    "jaxmps._runtime.backends": choice,
}


def register() -> None:
    for name, module in _MOVED.items():
        sys.modules[name] = module
        # Python imports the parent first.
        parent = name.rpartition(".")[0]
        sys.modules.setdefault(parent, types.ModuleType(parent))
