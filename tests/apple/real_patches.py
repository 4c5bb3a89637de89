"""Applies the patches of jax-mps's released wheel. They cannot be undone, so use a new process."""

import importlib.util
from unittest import mock

from apple.tools import installed


def apply():
    """Patches JAX as the plugin does at startup. Its primitives then use its own CPU lowerings."""
    path = installed("plugin/jax_plugins/mps/ops.py")
    spec = importlib.util.spec_from_file_location("real_plugin_ops", path)
    spec.loader.exec_module(ops := importlib.util.module_from_spec(spec))
    register = ops.mlir.register_lowering

    def register_unless_for_its_device(primitive, rule, platform=None):
        return None if platform == "mps" else register(primitive, rule, platform)

    with mock.patch.object(ops.mlir, "register_lowering", register_unless_for_its_device):
        ops.register_fused_ops()
    ops.patch_jax_functions()
