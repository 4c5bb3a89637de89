"""Writes a plan as the text that a custom call carries. native/runtime/core/plan.cc reads it.

Exported programs hold this text, so version 1 of the format may only be added to.
"""

from collections.abc import Sequence

from .._msl.params import encode_params
from .._plan.plan import Buffer, Launch, Plan

_VERSION = 1


def _buffer_words(buffer: Buffer, numbers: dict[str, int]) -> list[object]:
    words: list[object] = [buffer.role, buffer.name, buffer.dtype.name, buffer.size]
    words += ["shared"] if buffer.shared else []
    return words + (["aliases", numbers[buffer.aliases]] if buffer.aliases else [])


def launch_params(launch: Launch, shared: Sequence[str] = ()) -> tuple[bytes, str]:
    """As `encode_params` gives them. `shared` are the parameters that take a shared buffer."""
    fields = dict(launch.params)
    if shared:
        fields["shared"] = dict.fromkeys(shared, True)
    struct = launch.source.kernels[launch.kernel].params_type
    return encode_params(launch.source, struct, launch.grid.variant.real, fields)


def _launch_words(launch: Launch, numbers: dict[str, int], shared: list[str]) -> list[object]:
    signature, grid = launch.source.kernels[launch.kernel], launch.grid
    params, options = launch_params(launch, shared)
    bound = {parameter: numbers[name] for parameter, name in launch.reads + launch.writes}
    slots = ["p" if p.is_params else bound.get(p.name, "-") for p in signature.buffers]
    words: list[object] = ["launch", launch.source.id, launch.kernel, grid.variant, options]
    words += [grid.threadgroups, grid.threads, launch.threadgroup_bytes, grid.cost]
    words += [params.hex(), len(slots), *slots]
    if user := launch.user_kernel:
        words += ["grid", *user.grid, *user.threadgroup, "definition", user.definition]
        words += ["fast_math"] * user.fast_math + ["order_dependent"] * user.order_dependent
    return words


def encode(plan: Plan) -> str:
    numbers = {buffer.name: number for number, buffer in enumerate(plan.buffers)}
    words: list[object] = ["plan", _VERSION]
    for buffer in plan.buffers:
        words += _buffer_words(buffer, numbers)
    for launch in plan.launches:
        words += _launch_words(launch, numbers, plan.shared_parameters(launch))
    return " ".join(map(str, words))
