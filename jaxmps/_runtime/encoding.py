"""Writes a plan as the text that a custom call carries. native/runtime/core/plan.cc reads it.

Exported programs hold this text, so version 1 of the format may only be added to. A plan names each
kernel source by a hash. An exported plan also carries the source itself, translated and
self-contained, so that it still runs after the built-in kernels have changed.
"""

import base64
import functools
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._msl.installed import COMPAT
from .._msl.params import encode_params
from .._msl.source import Source
from .._msl.translate import Language, translate
from .._plan.plan import Launch, Plan

# The first release's exports carry no sources. This archive has them, and is never edited.
FIRST_RELEASE = Path(__file__).with_name("first_release_kernels.zip")


def launch_params(launch: Launch, shared: Sequence[str] = ()) -> tuple[bytes, str]:
    """Calls `encode_params` for a launch. `shared` names the inputs that all items share."""
    fields = dict(launch.params)
    if shared:
        fields["shared"] = dict.fromkeys(shared, True)
    struct = launch.source.kernels[launch.kernel].params_type
    return encode_params(launch.source, struct, launch.grid.variant.real, fields)


def _words(plan: Plan) -> Iterator[str | int]:
    yield from ("plan", 1)
    numbers = {buffer.name: number for number, buffer in enumerate(plan.buffers)}
    for buffer in plan.buffers:
        yield from (buffer.role, buffer.name, buffer.dtype.name, buffer.size)
        yield from ["shared"] * buffer.shared
        if buffer.aliases:
            yield from ("aliases", numbers[buffer.aliases])
    for launch in plan.launches:
        signature, grid = launch.source.kernels[launch.kernel], launch.grid
        params, options = launch_params(launch, plan.shared_parameters(launch))
        bound = {parameter: numbers[name] for parameter, name in launch.reads + launch.writes}
        yield from ("launch", launch.source.id, launch.kernel, str(grid.variant), options)
        yield from (grid.threadgroups, grid.threads, launch.threadgroup_bytes, grid.cost)
        yield from (params.hex(), len(signature.buffers))
        yield from ("p" if p.is_params else bound.get(p.name, "-") for p in signature.buffers)
        if user := launch.user_kernel:
            yield from ("grid", *map(str, user.grid + user.threadgroup))
            yield from ("definition", user.definition)
            yield from ["fast_math"] * user.fast_math + ["order_dependent"] * user.order_dependent


def encode(plan: Plan) -> str:
    return " ".join(map(str, _words(plan)))


@functools.cache
def _compressed(source: Source, language: Language) -> str:
    text = translate(source, language, COMPAT)
    return base64.b64encode(zlib.compress(text.encode(), level=9)).decode()


def text_records(plan: Plan, language: Language) -> str:
    """Returns the sources to append for an export. A user's kernel already carries its own."""
    sources = dict.fromkeys(launch.source for launch in plan.launches if not launch.user_kernel)
    return "".join(f" text {source.id} {_compressed(source, language)}" for source in sources)


def exported_text(language: Language, source_id: str, record: str) -> str | None:
    """Returns another release's source, from its text `record` or else from the archive."""
    if record:
        text = zlib.decompress(base64.b64decode(record)).decode()
    else:
        with zipfile.ZipFile(FIRST_RELEASE) as archive:
            member = zipfile.Path(archive, f"{language}/{source_id}")
            if not member.exists():
                return None
            text = member.read_text("utf-8")
    # Kernels from 0.1.0 let any later kernel start early. cuda_launch.h says why that is unsafe.
    return text.replace("wait; griddepcontrol.launch_dependents;", "wait;")
