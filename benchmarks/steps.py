"""Compiles a training step in three forms: unchanged, under `accelerate`, and fused by hand."""

import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxmps

from .results import KERNELS, PLAIN_JAX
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

    def step(self) -> Step:
        gradients = jax.jit(jax.value_and_grad(self.loss, has_aux=self.has_aux))
        lowered = gradients.lower(*self.args)
        return Step(lowered, lowered.compile(), self.args)

    def update(self) -> Runner:
        """Runs the step together with AdamW's update, which reuses the parameters' memory."""
        params, *others = self.args

        def updated(state: _State, *others: object) -> tuple[_State, object]:
            gradients = jax.value_and_grad(self.loss, has_aux=self.has_aux)
            results, found = gradients(state[0], *others)
            changes, moments = _OPTIMISER.update(found, state[1], state[0])
            return (optax.apply_updates(state[0], changes), moments), results

        state = jax.jit(lambda p: (jax.tree.map(jnp.copy, p), _OPTIMISER.init(p)))(params)
        compiled = jax.jit(updated, donate_argnums=0).lower(state, *others).compile()

        def advance() -> object:
            nonlocal state
            state, results = compiled(state, *others)
            return state, results

        return jax_runner(advance)


class Model(NamedTuple):
    label: str
    objective: Callable[[bool], Objective]  # the argument asks for the form that is fused by hand
    # For a classifier that torch_models.py has too: its name there, and the images' shape.
    in_torch: tuple[str, tuple[int, ...]] | None = None

    def steps(self) -> dict[str, Step]:
        stock = self.objective(False)
        objectives = {"jaxmps": stock.accelerated(), "by hand": self.objective(True), "XLA": stock}
        return {name: objective.step() for name, objective in objectives.items()}

    def updates(self) -> dict[str, Runner]:
        stock = self.objective(False)
        return {"jaxmps": stock.accelerated().update(), "XLA": stock.update()}
