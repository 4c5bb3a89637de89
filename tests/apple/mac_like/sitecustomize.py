"""Makes every Python process that has this folder on PYTHONPATH see what it would on a Mac.

Once jaxmps is imported, NVRTC is missing and the mock replaces Metal. The mock would never win a
timing, so Metal is chosen at every size. Set JAXMPS_METAL_MIN_BYTES to "" to time it instead.
"""

import atexit
import importlib.util
import os
import sys
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", JAXMPS_TEST_MAC_LIKE="1")
os.environ.setdefault("JAXMPS_METAL_MIN_BYTES", "0")


def _become_a_mac():
    sys.path.append(str(Path(__file__).parents[2]))
    import jax
    from apple.mock_metal import MockMetal, install

    from jaxmps._runtime import native
    from jaxmps._selftest.apple_checks import install_metal_checks

    native.extension.set_nvrtc_candidates([])
    install(MockMetal())
    install_metal_checks()
    # Unlike Metal, the mock is written in Python, so its calls must finish before Python exits.
    atexit.register(lambda: jax.block_until_ready(jax.live_arrays("cpu")))


class _AfterImport:
    """An import hook. Importing jaxmps eagerly would spoil the tests of what its import does."""

    def find_spec(self, name, path, target=None):
        if name != "jaxmps":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_continue(module):
            execute(module)
            _become_a_mac()

        spec.loader.exec_module = execute_and_continue
        return spec


sys.meta_path.insert(0, _AfterImport())
