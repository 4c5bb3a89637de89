"""Whole training steps, three ways: stock, accelerated, and fused by hand."""

import functools
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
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

    def seconds_to_compile(self, is_accelerated: bool) -> float:
        """In a new process, since XLA remembers its tuning and jaxmps its kernels."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            task = functools.partial(_first_step_less_second, self, is_accelerated)
            return process.submit(task).result()


def _first_step_less_second(model: Model, is_accelerated: bool) -> float:
    objective = jax.block_until_ready(model.objective(False))
    start = time.perf_counter()
    step, args = (objective.accelerated() if is_accelerated else objective).step()
    jax.block_until_ready(step(*args))
    middle = time.perf_counter()
    jax.block_until_ready(step(*args))
    return (middle - start) - (time.perf_counter() - middle)
