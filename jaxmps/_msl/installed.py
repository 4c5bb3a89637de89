"""Finds and parses the kernel sources, which the build installs beside the extension."""

import importlib.util
from pathlib import Path

from .fingerprint import fingerprint
from .source import read_sources


def _directory() -> Path:
    extension = importlib.util.find_spec("jaxmps._native")
    if extension is None or extension.origin is None:
        raise ImportError(
            "jaxmps: the compiled extension is missing. A checkout must be built before it is "
            "imported: run `pip install .` in it."
        )
    return Path(extension.origin).parent


def _check_built_from(checkout: Path, directory: Path) -> None:
    """Inside a checkout, its Python files would otherwise run with a stale build's kernels."""
    recorded = directory / "fingerprint"
    if not recorded.exists() or recorded.read_text().strip() != fingerprint(checkout):
        raise ImportError(
            f"jaxmps: the Python in {checkout} does not match the kernels installed in "
            f"{directory}, which were built from other sources. Run `pip install .` in the "
            "checkout, or start Python elsewhere to use the installed version."
        )


DIRECTORY = _directory()
_CHECKOUT = Path(__file__).parents[2]
if (_CHECKOUT / "native" / "kernels").is_dir():
    _check_built_from(_CHECKOUT, DIRECTORY)

COMPAT = DIRECTORY / "compat"
SOURCES = read_sources(DIRECTORY / "kernels")
SOURCE_OF_KERNEL = {name: source for source in SOURCES for name in source.kernels}
