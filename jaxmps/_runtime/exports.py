"""Lets an exported program run after the built-in kernels have changed.

A plan names each source by a hash of its text. An exported plan also carries the text, translated
for its backend and joined to its headers, so that nothing else of this release is needed to compile
it. Exports of the first release carry none: their texts are in an archive that is never edited.
"""

import base64
import functools
import re
import zipfile
import zlib
from pathlib import Path

from .._msl.translate import host_macros
from .host_compiler import compile_library
from .native import SOURCES, TRANSLATORS, extension

FIRST_RELEASE = Path(__file__).with_name("first_release_kernels.zip")


@functools.cache
def _record(backend: str, source_id: str) -> str:
    (source,) = [source for source in SOURCES if source.id == source_id]
    packed = zlib.compress(TRANSLATORS[backend](source).encode(), level=9)
    return f" text {source_id} {base64.b64encode(packed).decode()}"


def with_texts(backend: str, plan: str) -> str:
    """The plan as it is exported. A user's kernel already carries its definition."""
    launched = re.findall(r" launch (\S+)", plan)
    return plan + "".join(_record(backend, s.id) for s in SOURCES if s.id in launched)


def _archived_text(backend: str, source_id: str) -> str | None:
    folder = "host" if backend in ("cpu", "simulator") else backend
    with zipfile.ZipFile(FIRST_RELEASE) as archive:
        member = zipfile.Path(archive, f"{folder}/{source_id}")
        return member.read_text("utf-8") if member.exists() else None


def load_source(backend: str, source_id: str, variant: str, carried: str) -> None:
    """Adds another release's source to the runtime's registry, if its text can be found."""
    if carried:
        text: str | None = zlib.decompress(base64.b64decode(carried)).decode()
    else:
        text = _archived_text(backend, source_id)
    if text is None:
        return
    if backend in ("cuda", "metal"):
        extension.register_source(backend, source_id, text)
        return
    purpose = "running a program that another version of jaxmps exported for the CPU"
    extension.load_host_kernels(backend, str(compile_library(host_macros(variant) + text, purpose)))
