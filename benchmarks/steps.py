"""Whole training steps, three ways: stock, accelerated, and fused by hand."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

import jaxmps

Step = tuple[jax.stages.Compiled, tuple[object, ...]]


class Objective(NamedTuple):
    loss: Callable[..., object]  # differentiated by its first argument
    args: tuple[object, ...]
    has_aux: bool = False

    def accelerated(self) -> "Objective":
        return self._replace(loss=jaxmps.accelerate(self.loss))

    def step(self) -> Step:
        gradients = jax.jit(jax.value_and_grad(self.loss, has_aux=self.has_aux))
        return gradients.lower(*self.args).compile(), self.args


class Model(NamedTuple):
    label: str
    objective: Callable[[bool], Objective]  # given whether it is fused by hand

    def steps(self) -> dict[str, Step]:
        stock = self.objective(False)
        objectives = {"jaxmps": stock.accelerated(), "by hand": self.objective(True), "XLA": stock}
        return {name: objective.step() for name, objective in objectives.items()}


def compile_steps(model: Model) -> None:
    """For the compilation cache. In one process, all three get the same tuning of XLA's."""
    model.steps()


def seconds_to_compile(turn: AbstractContextManager[object], task: tuple[Model, bool]) -> float:
    """With what the first step takes beyond the second. Steps take turns, for their memory."""
    model, is_accelerated = task
    objective = jax.block_until_ready(model.objective(False))
    start = time.perf_counter()
    step, args = (objective.accelerated() if is_accelerated else objective).step()
    seconds = time.perf_counter() - start
    with turn:
        for sign in (1, -1):
            start = time.perf_counter()
            jax.block_until_ready(step(*args))
            seconds += sign * (time.perf_counter() - start)
    return seconds
