"""The backends that have kernels. Importing this registers them with XLA."""

from .._msl.translate import Language, host_macros
from .._runtime.encoding import exported_text
from .._runtime.native import extension
from .backend import Backend
from .cuda import CUDA
from .host import CPU, SIMULATOR
from .metal import METAL
from .mps import MPS

BACKENDS: dict[str, Backend] = {b.name: b for b in (CPU, SIMULATOR, METAL, MPS, CUDA)}

_PURPOSE = "running a program that another version of jaxmps exported for the CPU"


def _load_exported_source(name: str, source_id: str, variant: str, carried: str) -> None:
    """The runtime calls this when a program launches a built-in kernel of another release."""
    backend = BACKENDS[name]
    if text := exported_text(backend.language, source_id, carried):
        # For a GPU, the runtime adds the variant's macros itself.
        macros = host_macros(variant) if backend.language is Language.HOST else ""
        backend.load(source_id, macros + text, _PURPOSE)


for _backend in BACKENDS.values():
    _backend.register()
extension.set_source_loader(_load_exported_source)
