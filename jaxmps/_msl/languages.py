"""The forms in which a compiler gets a kernel."""

import enum
from pathlib import Path

from .metal import to_metal, to_mlx_header
from .source import Source
from .translate import to_cuda, to_host


class Language(enum.StrEnum):
    METAL = "metal"
    CUDA = "cuda"
    HOST = "host"  # C++ for a CPU
    MLX = "mlx"  # a header and a body, around which MLX writes the signature


def translate(source: Source, language: Language, compat: Path) -> str:
    """A self-contained text for that language's compiler, or for MLX the header."""
    if language is Language.MLX:
        return to_mlx_header(source)
    if language is Language.METAL:
        return to_metal(source)
    return (to_cuda if language is Language.CUDA else to_host)(source, compat)
