"""Applies the patches of jax-mps's released wheel. They cannot be undone, so use a new process."""

import importlib.util
from unittest import mock

from apple.tools import installed


def apply():
    """Patches JAX as the plugin does at startup. On a CPU its primitives lower to plain JAX."""
    path = installed("plugin/jax_plugins/mps/ops.py")
    spec = importlib.util.spec_from_file_location("real_plugin_ops", path)
    spec.loader.exec_module(ops := importlib.util.module_from_spec(spec))
    register = ops.mlir.register_lowering

    def register_without_the_plugin(primitive, rule, platform=None):
        """JAX knows no platform named mps, so a rule for it becomes the default one."""
        if primitive.name.startswith("mps."):
            register(primitive, rule, None if platform == "mps" else "cpu")

    with mock.patch.object(ops.mlir, "register_lowering", register_without_the_plugin):
        ops.register_fused_ops()
    ops.patch_jax_functions()
