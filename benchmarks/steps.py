"""Compiles a training step in three forms: unchanged, under `accelerate`, and fused by hand."""

import re
from collections.abc import Callable
from typing import NamedTuple

import jax

import jaxmps

from .results import KERNELS, PLAIN_JAX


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


class Model(NamedTuple):
    label: str
    objective: Callable[[bool], Objective]  # the argument asks for the form that is fused by hand
    # For a classifier that torch_models.py has too: its name there, and the images' shape.
    in_torch: tuple[str, tuple[int, ...]] | None = None

    def steps(self) -> dict[str, Step]:
        stock = self.objective(False)
        objectives = {"jaxmps": stock.accelerated(), "by hand": self.objective(True), "XLA": stock}
        return {name: objective.step() for name, objective in objectives.items()}
