"""Compiles a training step in three forms: unchanged, under `accelerate`, and fused by hand."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxmps

from .results import KERNELS, PLAIN_JAX, WITH_UPDATE
from .timing import Runner, jax_runner

# The rate is tiny, so that the model stays as it was while it is timed on one batch.
_OPTIMISER = optax.adamw(1e-7)

_State = tuple[optax.Params, optax.OptState]


def what_runs(lowered: jax.stages.Lowered) -> str:
    """Whether the program calls any of jaxmps's kernels, or only its plain-JAX fallback."""
    has_kernel = re.search(r"custom_call @(jaxmps_|mps\.metal_kernel_jit)", lowered.as_text())
    return KERNELS if has_kernel else PLAIN_JAX


class Step(NamedTuple):
    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled
    args: tuple[object, ...]


class Objective(NamedTuple):
    loss: Callable[..., object]  # differentiated with respect to its first argument
    args: tuple[object, ...]
    has_aux: bool = False

    def accelerated(self) -> "Objective":
        return self._replace(loss=jaxmps.accelerate(self.loss))

    def lowered(self) -> jax.stages.Lowered:
        return jax.jit(jax.value_and_grad(self.loss, has_aux=self.has_aux)).lower(*self.args)

    def step(self) -> Step:
        lowered = self.lowered()
        return Step(lowered, lowered.compile(), self.args)

    def lowered_update(self) -> jax.stages.Lowered:
        """The step together with AdamW's update, which reuses the parameters' memory."""

        def updated(state: _State, *others: object) -> tuple[_State, object]:
            gradients = jax.value_and_grad(self.loss, has_aux=self.has_aux)
            results, found = gradients(state[0], *others)
            changes, moments = _OPTIMISER.update(found, state[1], state[0])
            return (optax.apply_updates(state[0], changes), moments), results

        params, *others = self.args
        return jax.jit(updated, donate_argnums=0).lower(_first_state.eval_shape(params), *others)


@jax.jit
def _first_state(params: optax.Params) -> _State:
    return jax.tree.map(jnp.copy, params), _OPTIMISER.init(params)


def update_runner(update: Step) -> Runner:
    params, *others = update.args
    state = _first_state(params)

    def advance() -> object:
        nonlocal state
        state, results = update.compiled(state, *others)
        return state, results

    return jax_runner(advance)


class Model(NamedTuple):
    label: str
    objective: Callable[[bool], Objective]  # the argument asks for the form that is fused by hand
    # For a classifier that torch_models.py has too: its name there, and the images' shape.
    in_torch: tuple[str, tuple[int, ...]] | None = None

    def steps(self, with_updates: bool = False) -> dict[str, Step]:
        """Compiles the stock step first, so that the others reuse what its autotuning chose."""
        stock, by_hand = self.objective(False), self.objective(True)
        objectives = {"jaxmps": stock.accelerated(), "by hand": by_hand, "XLA": stock}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            tuned = pool.submit((first := stock.lowered()).compile)
            programs = {
                name: (first if objective is stock else objective.lowered(), objective.args)
                for name, objective in objectives.items()
            }
            for name in ("jaxmps", "XLA") if with_updates else ():
                programs[name + WITH_UPDATE] = objectives[name].lowered_update(), stock.args
            tuned.result()
            compiled = pool.map(lambda program: program[0].compile(), programs.values())
        return {
            name: Step(lowered, executable, args)
            for (name, (lowered, args)), executable in zip(programs.items(), compiled, strict=True)
        }
