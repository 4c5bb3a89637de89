"""The three forms in which a compiler gets a kernel."""

import enum
from pathlib import Path

from .metal import to_metal
from .source import Source
from .translate import to_cuda, to_host


class Language(enum.StrEnum):
    METAL = "metal"
    CUDA = "cuda"
    HOST = "host"  # C++ for a CPU


def translate(source: Source, language: Language, compat: Path) -> str:
    """A self-contained text for that language's compiler."""
    if language is Language.METAL:
        return to_metal(source)
    return (to_cuda if language is Language.CUDA else to_host)(source, compat)
