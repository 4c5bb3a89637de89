"""Lets an exported program run after the built-in kernels have changed.

A plan names each source by a hash of its text. An exported plan also carries the text, translated
for its backend and joined to its headers, so that nothing else of this release is needed to compile
it. Exports of the first release carry none: their texts are in an archive that is never edited.
"""

import base64
import functools
import zipfile
import zlib
from pathlib import Path

from .._msl.installed import COMPAT
from .._msl.languages import Language, translate
from .._msl.source import Source
from .._plan.plan import Plan

FIRST_RELEASE = Path(__file__).with_name("first_release_kernels.zip")


@functools.cache
def _compressed(source: Source, language: Language) -> str:
    text = translate(source, language, COMPAT)
    return base64.b64encode(zlib.compress(text.encode(), level=9)).decode()


def text_records(plan: Plan, language: Language) -> str:
    """What an export adds to the plan's text. A user's kernel already carries its definition."""
    sources = dict.fromkeys(launch.source for launch in plan.launches if not launch.user_kernel)
    return "".join(f" text {source.id} {_compressed(source, language)}" for source in sources)


def _stored_text(language: Language, source_id: str, carried: str) -> str | None:
    if carried:
        return zlib.decompress(base64.b64decode(carried)).decode()
    with zipfile.ZipFile(FIRST_RELEASE) as archive:
        member = zipfile.Path(archive, f"{language}/{source_id}")
        return member.read_text("utf-8") if member.exists() else None


def exported_text(language: Language, source_id: str, carried: str) -> str | None:
    """Another release's source, from its text record if it has one."""
    text = _stored_text(language, source_id, carried)
    # Kernels exported by 0.1.0 let any successor start early. cuda_launch.h says why none may.
    return text and text.replace("wait; griddepcontrol.launch_dependents;", "wait;")
