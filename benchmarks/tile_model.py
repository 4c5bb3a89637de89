"""Makes the weights of the model by which the channel norms choose their tiles.

    python -m benchmarks.tile_model measure   # on an NVIDIA GPU; rewrites tile_times.jsonl
    python -m benchmarks.tile_model fit       # anywhere; rewrites tile_weights.json

For each pass of each norm below, `measure` times the split launches, the tilings that the present
weights like best, and a few others at random.
"""

import argparse
import json
import math
import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxmps
from jaxmps._plan.device import NVIDIA_GPU, Setting
from jaxmps._plan.geometry import tiles
from jaxmps._plan.geometry.tiles import Load, Tiling, tilings
from jaxmps._plan.geometry.walk import Extent

from .processes import Timer, in_turns
from .results import Row
from .timing import copy_rate, jax_runner, seconds

TIMES_FILE = Path(__file__).with_name("tile_times.jsonl")

_FAVOURITES, _OTHERS = 12, 5
# A timed call repeats a pass on separate arrays until it has moved this much, so that none stays in
# cache, and the dispatch is hidden.
_CALL_BYTES, _MOST_COPIES = 600e6, 8
# Only the order within one pass decides a choice, so the fit weighs differences there this much.
_WITHIN_A_PASS = 3


class Norm(NamedTuple):
    shape: tuple[int, ...]
    groups: int = 0  # 0 for batch norm
    dtype: str = "bfloat16"
    channel_axis: int = -1
    activation: str | None = None
    has_residual: bool = False

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        x, gamma, beta, *residual = arrays
        options = dict(channel_axis=self.channel_axis, activation=self.activation, backend="cuda")
        options |= dict(zip(["residual"], residual, strict=False))
        if self.groups:
            return jaxmps.group_norm(x, gamma, beta, num_groups=self.groups, **options)
        return jaxmps.batch_norm(x, gamma, beta, **options)[0]


NORMS = [
    # ResNet-50, MobileNetV2 and a multilayer perceptron
    *(
        Norm((128, n, n, c), activation="relu")
        for n, c in [(56, 64), (28, 128), (14, 256), (7, 512)]
    ),
    *(
        Norm((128, n, n, c), activation="relu", has_residual=True)
        for n, c in [(56, 256), (28, 512), (14, 1024), (7, 2048)]
    ),
    *(Norm((256, 14, 14, 1024), dtype=dtype) for dtype in ("float32", "bfloat16")),
    *(Norm((256, 64, 56, 56), 0, dtype, 1) for dtype in ("float32", "bfloat16")),
    Norm((64, 256, 28, 28), 0, "float32", 1, "relu"),
    Norm((128, 14, 14, 576), activation="relu6"),
    Norm((64, 28, 28, 144), dtype="float32", activation="relu6"),
    Norm((16384, 1024)),
    # U-Nets and diffusion models
    *(
        Norm((16, n, n, c), 32, activation="silu")
        for n, c in [(256, 64), (128, 128), (64, 256), (32, 512)]
    ),
    *(
        Norm((32, n, n, c), 32, activation="silu")
        for n, c in [(128, 128), (32, 640), (16, 1280), (8, 1280)]
    ),
    *(Norm((32, 64, 64, 320), 32, dtype) for dtype in ("float32", "bfloat16")),
    Norm((16, 320, 64, 64), 32, "float32", 1, "silu"),
    Norm((32, 640, 32, 32), 32, "bfloat16", 1, "silu"),
    Norm((1024, 16, 16, 64), 8, "float32", activation="relu"),
    # Instance norm, as in style transfer
    *(Norm((64, 128, 128, 64), 64, dtype) for dtype in ("float32", "bfloat16")),
    *(Norm((64, 64, 128, 128), 64, dtype, 1) for dtype in ("float32", "bfloat16")),
    Norm((4, 256, 256, 32), 32, "float32", activation="relu"),
    Norm((8192, 8, 8, 32), 32),
]


def _key(tiling: Tiling | None) -> str:
    if tiling is None:
        return "split"
    walk = tiling.walk
    kind = "runs" if walk.along_runs else "planes" if walk.planar else "columns"
    return f"{kind} {walk.across}x{walk.down}x{walk.slice_steps}"


def _pass_of(norm: Norm, is_backward: bool) -> tuple[Callable, list[jax.ShapeDtypeStruct]]:
    """One pass alone, and the types of its arguments."""
    x = jax.ShapeDtypeStruct(norm.shape, norm.dtype)
    vector = jax.ShapeDtypeStruct(norm.shape[norm.channel_axis :][:1], "float32")
    types = [x, vector, vector, *[x] * norm.has_residual]
    if not is_backward:
        return lambda *arrays: jax.vjp(norm, *arrays)[0], types
    saved, structure = jax.tree.flatten(jax.eval_shape(lambda *a: jax.vjp(norm, *a)[1], *types))
    return lambda dy, *saved: structure.unflatten(saved)(dy), [x, *saved]


def _lowered(function: Callable, arguments: list, choose: Callable) -> jax.stages.Lowered:
    with mock.patch("jaxmps._ops.norm.channel_launches.choose_tiling", choose):
        return jax.jit(lambda copies: [function(*copy) for copy in copies]).lower(arguments)


def _pass_timer(task: tuple[Norm, bool]) -> Timer:
    function, types = _pass_of(*task)
    spy = mock.Mock(return_value=None)
    _lowered(function, [types], spy)
    setting, extent, pack_size, load = spy.call_args.args
    ranked = sorted(
        tilings(setting, extent, pack_size, load),
        key=lambda tiling: tiles.predicted_time(tiles.tiled_features(tiling)),
    )
    rest = ranked[_FAVOURITES : 5 * _FAVOURITES]
    chosen = [None, *ranked[:_FAVOURITES], *random.Random(0).sample(rest, min(_OTHERS, len(rest)))]
    moved = math.prod(extent) * setting.items * load.moved_bytes
    copies = [types] * min(_MOST_COPIES, math.ceil(_CALL_BYTES / moved))
    programs = {
        _key(tiling): _lowered(function, copies, mock.Mock(return_value=tiling)).compile()
        for tiling in chosen
    }

    def timer() -> Row:
        # The time does not depend on the data, as long as nothing overflows.
        arguments = jax.tree.map(lambda like: jnp.ones(like.shape, like.dtype), copies)
        times = {}
        for key, program in programs.items():
            run = jax_runner(program, arguments)
            run(2)
            each = np.median([seconds(run, 12) - seconds(run, 2) for _ in range(3)]) / 10
            times[key] = float(f"{1e6 * each / len(copies):.4g}")
        problem = dict(items=setting.items, extent=extent, pack_size=pack_size, load=load)
        return dict(norm=task[0], **problem, microseconds=times)

    return timer


def measure() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    rows = in_turns(_pass_timer, [(norm, back) for back in (False, True) for norm in NORMS])
    machine = dict(machine=jax.devices()[0].device_kind, bytes_per_second=round(copy_rate()))
    TIMES_FILE.write_text("".join(json.dumps(row) + "\n" for row in [machine, *rows]))


class Measured(NamedTuple):
    """The options that were timed for one pass."""

    features: list[dict[str, float]]
    times: np.ndarray  # in the model's unit


def read_times() -> list[Measured]:
    machine, *rows = map(json.loads, TIMES_FILE.read_text().splitlines())
    found = []
    for row in rows:
        setting, extent = (
            Setting(NVIDIA_GPU, np.dtype("float32"), row["items"]),
            Extent(*row["extent"]),
        )
        load = Load(tuple(row["load"][0]), *row["load"][1:])
        possible = tilings(setting, extent, row["pack_size"], load)
        features = {_key(tiling): tiles.tiled_features(tiling) for tiling in possible}
        features["split"] = tiles.split_features(setting, extent, load)
        unit = (
            1e6 * math.prod(extent) * setting.items * load.moved_bytes / machine["bytes_per_second"]
        )
        times = row["microseconds"]
        found.append(Measured([features[key] for key in times], np.array([*times.values()]) / unit))
    return found


def fit(passes: list[Measured]) -> dict[str, float]:
    """Non-negative least squares, on relative errors."""
    names = [*dict.fromkeys(name for one in passes for row in one.features for name in row)]
    blocks = []
    for features, times in passes:
        table = np.c_[[[row.get(name, 0) for name in names] for row in features], times]
        # Options that are far from the best will never be chosen, and matter less.
        weights = times.min() / times**2
        within = table - np.average(table, 0, weights)
        blocks += [weights[:, None] * table, _WITHIN_A_PASS * weights[:, None] * within]
    table = np.concatenate(blocks)
    scales = np.abs(table[:, :-1]).max(0).clip(1e-30)
    solution = scipy.optimize.nnls(table[:, :-1] / scales, table[:, -1])[0] / scales
    return {name: float(f"{weight:.3g}") for name, weight in zip(names, solution, strict=True)}


def regrets(passes: list[Measured], weights: Mapping[str, float]) -> np.ndarray:
    """For each pass, the time of the model's choice over that of the best option that was timed."""
    choices = (
        np.argmin([tiles.predicted_time(row, weights) for row in one.features]) for one in passes
    )
    return np.array(
        [one.times[i] / one.times.min() for one, i in zip(passes, choices, strict=True)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["measure", "fit"])
    if parser.parse_args().step == "measure":
        return measure()
    passes = read_times()
    weights = fit(passes)
    tiles.WEIGHTS_FILE.write_text(json.dumps(weights, indent=1) + "\n")
    left_out = [regrets([one], fit(passes[:i] + passes[i + 1 :])) for i, one in enumerate(passes)]
    for title, found in [
        ("fitted", regrets(passes, weights)),
        ("each left out", np.ravel(left_out)),
    ]:
        print(f"{title}: {found.mean() - 1:.1%} over the best, {found.max() - 1:.1%} at most")


if __name__ == "__main__":
    main()
