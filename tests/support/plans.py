"""The plans that a function makes for a device, as data. Nothing is compiled or run."""

import math
import os
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxmps._backends.backend import Backend
from jaxmps._backends.choice import BACKENDS
from jaxmps._msl.installed import SOURCE_OF_KERNEL
from jaxmps._msl.params import encode_params
from jaxmps._plan.device import APPLE_GPU, CPU, NVIDIA_GPU
from jaxmps._plan.plan import Plan
from jaxmps._runtime.native import extension

each_device = pytest.mark.parametrize(
    "device", [CPU, NVIDIA_GPU, APPLE_GPU], ids=lambda device: device.name
)

_RECORDED = []


class Planned(NamedTuple):
    plan: Plan
    items: int


class _Recorder(Backend):
    name = "recorder"
    platform = "cpu"

    def register(self):
        pass

    def load(self, source_id, text, purpose):
        pass

    def emit(self, plan, operands, site):
        _RECORDED.append(Planned(plan, math.prod(site.batch)))
        return [jnp.zeros((*site.batch, *b.shape), b.dtype) for b in plan.results]


def plans_of(device, function, *arguments):
    """`function` names no backend. It is an error if it makes no plan."""
    _RECORDED.clear()
    with (
        mock.patch.dict(BACKENDS, recorder=_Recorder(device)),
        mock.patch.dict(os.environ, JAXMPS_BACKEND="recorder"),
    ):
        jax.jit(lambda *a: function(*a)).trace(*arguments).lower(lowering_platforms=("cpu",))
    assert _RECORDED, "no plan was made"
    return list(_RECORDED)


def launches_of(device, function, *arguments):
    return [x for plan, _ in plans_of(device, function, *arguments) for x in plan.launches]


def program_text(backend, kernel, variant):
    """What a GPU's compiler gets for a float32 kernel. Options are zero, which hides no code."""
    source = SOURCE_OF_KERNEL[kernel]
    params, options = encode_params(source, source.kernels[kernel].params_type, "float", {})
    plan = f"plan 1 launch {source.id} {kernel} {variant} {options} 1 1 0 0 {params.hex()} 0"
    return extension.program_texts(backend, plan)[0]


def with_gradient(function):
    """Of the first result's sum, by the first argument."""
    return jax.value_and_grad(lambda *a: jax.tree.leaves(function(*a))[0].sum())


def regimes(launch):
    """Words for how a launch covers its array."""
    found = {launch.kernel, launch.grid.variant.layout.lower()}
    options, walk = launch.params.get("options", {}), launch.params.get("walk")
    flags = (
        "staged",
        "padded",
        "end_to_end",
        "ragged",
        "overhangs",
        "reduces_across_threadgroups",
        "uses_relu_mask",
        "holds_window",
        "fetches_whole_patch",
    )
    found |= {name for name in (*flags, "has_bias", "has_multiplier_bias") if options.get(name)}
    found |= {
        f"branch_{name}" for name, value in options.get("branch", {}).items() if value is True
    }
    found |= {
        value["broadcast_kind"]
        for value in options.values()
        if hasattr(value, "get") and "broadcast_kind" in value
    }
    if cover := launch.params.get("cover"):
        facts = {
            "pairs": launch.grid.variant.pack_size == 2,
            "window_stride": cover["columns"]["stride"] > 1,
            "several_steps": cover["steps"] > 1,
            "channel_parts": cover["channel_parts"] > 1,
            "streams": cover["streams"],
            "real_winners": options.get("winners") == "real_winners",
            "flat": cover["flat_threads"],
        }
        return found | {name for name, holds in facts.items() if holds}
    if walk is None:
        return found
    if "team_pitch" in walk:
        facts = {
            "tiles": walk["tiles"] > 1,
            "several_teams": walk["threadgroup_teams"] > 1,
            "several_packs": options["packs"] > 1,
            "several_steps": walk["steps"] > 1,
            "large_team": options["team_size"] >= 256,
            "period": walk["period"] > 1,
            "end_to_end": options["stage"] == "end_to_end",
            **{name: options.get(name) for name in ("exact", "pooled")},
        }
        return found | {name for name, holds in facts.items() if holds}
    is_planar = options.get("planar", True)
    facts = {
        "planar": is_planar,
        "columns": not is_planar,
        "folded": not is_planar and walk["row"] > walk["planes"] * walk["inner"],
        "slices": walk["slices"] > 1,
        "tiles": walk["tiles"] > 1,
        "blocks": walk["blocks"] > 1,
        "several_teams": is_planar and walk["down"] > 1,
        "full_packs": launch.grid.variant.pack_size > 1,
        "streams": walk["streams"],
        "along_runs": walk["along_runs"],
    }
    return found | {name for name, holds in facts.items() if holds}


def assert_regime(launches, words):
    """One of the launches has all these words, and none of those that start with a minus."""
    found = [regimes(launch) for launch in launches]
    fitting = [
        own
        for own in found
        if all((w.lstrip("-") in own) != w.startswith("-") for w in words.split())
    ]
    assert fitting, f"{words!r} is not in {found}"
