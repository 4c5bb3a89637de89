"""Makes every Python process that has this folder on PYTHONPATH see what it would on a Mac.

As soon as jaxmps is imported it has no NVRTC, and has the test double for Metal. The double would
lose any race, so it is chosen at every size; an empty JAXMPS_METAL_MIN_BYTES has it measured.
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
    from apple.double import Double, install

    from jaxmps._runtime import native
    from jaxmps._selftest.metal_trials import allow_metal

    native.extension.set_nvrtc_candidates([])
    install(Double())
    allow_metal()
    # Unlike Metal, the double is Python, and cannot finish a call once the interpreter has gone.
    atexit.register(lambda: jax.block_until_ready(jax.live_arrays("cpu")))


class _AfterImport:
    """Importing jaxmps here would hide from the tests what a plain import does."""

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
