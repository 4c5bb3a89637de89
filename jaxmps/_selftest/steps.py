"""Times whole training steps with and without `accelerate`, for `python -m jaxmps --steps`."""

import itertools
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax

from .._accelerate.api import accelerate
from .._backends.backend import Backend
from .._backends.ffi import CPU
from .cases import run_times
from .models import MODELS, Model, Variables
from .table import Table, milliseconds

_Loss = Callable[[optax.Params, Variables, jax.Array, jax.Array], tuple[jax.Array, Variables]]

_OPTIMISER = optax.adam(1e-3)
_ROUNDS, _SECONDS_PER_ROUND = 3, 0.25
# A GPU may round a matmul's operands to 10 bits, and `accelerate` may split that matmul.
_TOLERANCE = 2e-3
# A GPU gets a larger batch, so that launches do not dominate. It must still fit in a Mac of 8 GB.
_GPU_BATCHES = 4


class Comparison(NamedTuple):
    stock_seconds: float
    accelerated_seconds: float
    difference: float

    @property
    def agrees(self) -> bool:
        return self.difference <= _TOLERANCE


def _compiled_step(
    loss: _Loss, variables: Variables, x: jax.Array, labels: jax.Array
) -> Callable[[], list[jax.Array]]:
    """The step's first two results are the loss and the norm of its gradients."""

    def step(
        variables: Variables, state: optax.OptState, x: jax.Array, labels: jax.Array
    ) -> list[jax.Array]:
        params = variables["params"]
        results, gradients = jax.value_and_grad(loss, has_aux=True)(params, variables, x, labels)
        changes, state = _OPTIMISER.update(gradients, state)
        checked = results[0], optax.tree.norm(gradients)
        return jax.tree.leaves((checked, optax.apply_updates(params, changes), results[1], state))

    arguments = variables, jax.jit(_OPTIMISER.init)(variables["params"]), x, labels
    compiled = jax.jit(step).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


def compare(model: Model, batch: int, device: jax.Device, backend: str | None) -> Comparison:
    """The two steps take turns. With a `backend`, every replaced site runs on that one."""
    setting = {"JAXMPS_BACKEND": backend} if backend else {}
    with jax.default_device(device), mock.patch.dict(os.environ, setting):
        data = jax.device_put(model.data(batch))
        variables = jax.jit(model.module.init)(jax.random.key(0), data[0])
        runs = [_compiled_step(f, variables, *data) for f in (model.loss, accelerate(model.loss))]
    stock, accelerated = (np.array(run()[:2]) for run in runs)
    rounds = [[run_times(run, _SECONDS_PER_ROUND) for run in runs] for _ in range(_ROUNDS)]
    before, after = (statistics.median(np.concatenate(own)) for own in zip(*rounds, strict=True))
    return Comparison(before, after, float(np.abs(accelerated / stock - 1).max()))


def check_steps(
    backends: Sequence[Backend], plugins: Mapping[str, jax.Device], batch: int
) -> list[str]:
    """Prints a row for each model on each backend and plugin, and returns what went wrong."""
    table = Table(
        "Training steps in float32: the loss, its gradients and Adam's update. The difference is "
        "the larger relative one in the loss or in the gradients' norm.",
        model=11,
        route=9,
        batch=5,
        stock_ms=9,
        accelerated_ms=14,
        speedup=7,
        difference=10,
        result=8,
    )
    routes: dict[str, tuple[jax.Device, str | None]] = {
        **{b.name: (b.jax_devices()[0], b.name) for b in backends},
        **{package: (device, None) for package, device in plugins.items()},
    }
    failures = []
    for (route, (device, backend)), model in itertools.product(routes.items(), MODELS):
        size = batch * (1 if device.platform == CPU.platform else _GPU_BATCHES)
        try:
            found = compare(MODELS[model], size, device, backend)
        except (RuntimeError, ValueError) as failure:
            table.row(model, route, str(size), *[""] * 4, "FAILED")
            failures.append(f"{model} on {route}: {failure}")
            continue
        times = map(milliseconds, (found.stock_seconds, found.accelerated_seconds))
        figures = (
            f"{found.stock_seconds / found.accelerated_seconds:.2f}",
            f"{found.difference:.1e}",
        )
        table.row(model, route, str(size), *times, *figures, "ok" if found.agrees else "MISMATCH")
        failures += [] if found.agrees else [f"{model} on {route}: difference {figures[1]}"]
    return failures
