"""The steps of a transformer's block as workloads: its activation, and its norm with a branch."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxmps

from .sublayers import Branch
from .workloads import Workload

# Each one's activation, and what it takes beside x.
ACTIVATIONS = {
    "bias and exact GELU": ("gelu_exact", "bias"),
    "bias and tanh GELU": ("gelu", "bias"),
    "SwiGLU": ("silu", "multiplier"),
    "SwiGLU of halves": ("silu", "second_half"),
    "GeGLU of halves": ("gelu_exact", "second_half"),
}
_PLAIN = dict(silu=nn.silu, gelu=nn.gelu, gelu_exact=functools.partial(nn.gelu, approximate=False))
BIASED, DROPPED, GATED = (f"layer norm after {step}" for step in ("a bias", "dropout", "a gate"))
_KEEP_RATE = 0.9

_Arrays = tuple[jax.Array, ...]


def _normal(*types: tuple[tuple[int, ...], str]) -> _Arrays:
    keys = jax.random.split(jax.random.key(0), len(types))
    return tuple(jax.random.normal(key, *like) for key, like in zip(keys, types, strict=True))


@dataclasses.dataclass(frozen=True)
class Activated(Workload):
    """`shape` is the result's."""

    @property
    def traffic_bytes(self) -> int:
        arrays = 5 if ACTIVATIONS[self.operation][1] == "bias" else 8
        return arrays * math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def arrays(self) -> tuple[_Arrays, _Arrays, jax.Array]:
        *positions, width = self.shape
        y = self.shape, self.dtype
        types = dict(
            bias=[y, ((width,), self.wide_dtype)],
            multiplier=[y, y],
            second_half=[((*positions, 2 * width), self.dtype)],
        )
        *varied, cotangent = _normal(*types[ACTIVATIONS[self.operation][1]], y)
        return tuple(varied), (), cotangent

    def _in_jaxmps(self, *args: jax.Array) -> jax.Array:
        (x, *others), (activation, other) = args, ACTIVATIONS[self.operation]
        if other == "bias":
            return jaxmps.activate(x, activation, bias=others[0], backend=self.backend)
        if other == "multiplier":
            return jaxmps.activate(x, activation, multiplier=others[0], backend=self.backend)
        return jaxmps.activate(x, activation, multiplier="second_half", backend=self.backend)

    def _in_xla(self, x: jax.Array, *args: jax.Array) -> jax.Array:
        activation, other = ACTIVATIONS[self.operation]
        if other == "bias":
            return _PLAIN[activation](Branch(x, bias=args[0]).value())
        x, multiplier = (x, args[0]) if args else jnp.split(x, 2, -1)
        return _PLAIN[activation](x) * multiplier


@dataclasses.dataclass(frozen=True)
class BranchNorm(Workload):
    """A sum and its layer norm, as in GPT-2, BERT or DiT. The branch always has a bias."""

    @property
    def traffic_bytes(self) -> int:
        """x, the branch, y and the total, and again in the backward pass for their gradients."""
        arrays = {BIASED: 8, DROPPED: 9, GATED: 10}[self.operation]
        masks = 2 * (self.operation == DROPPED)
        return math.prod(self.shape) * (arrays * jnp.dtype(self.dtype).itemsize + masks)

    def arrays(self) -> tuple[_Arrays, _Arrays, _Arrays]:
        whole, row = (self.shape, self.dtype), (self.shape[-1:], self.wide_dtype)
        each = (self.shape[0], 1, self.shape[-1]), self.dtype
        parameters = [each] * 3 if self.operation == GATED else [row] * 2
        *varied, dy, dtotal = _normal(whole, whole, row, *parameters, whole, whole)
        kept = jax.random.bernoulli(jax.random.key(1), _KEEP_RATE, self.shape)
        return tuple(varied), (kept,) * (self.operation == DROPPED), (dy, dtotal)

    def _in_jaxmps(self, *args: jax.Array) -> _Arrays:
        x, branch, bias, gamma, beta, *more = args
        norm = functools.partial(
            jaxmps.add_layer_norm, x, branch, gamma, beta, branch_bias=bias, backend=self.backend
        )
        if self.operation == GATED:
            return norm(gamma_offset=1, branch_scale=more[0])
        return norm(branch_scale=1 / _KEEP_RATE, branch_mask=more[0]) if more else norm()

    def _in_xla(self, x: jax.Array, *args: jax.Array) -> _Arrays:
        branch, bias, gamma, beta, *more = args
        if self.operation == GATED:
            total = x + Branch(branch, bias, gate=more[0]).value()
            norm = nn.LayerNorm(1e-5, x.dtype, use_bias=False, use_scale=False)
            return jnp.asarray(norm.apply({}, total)) * (1 + gamma) + beta, total
        total = x + Branch(branch, bias, None, more[0] if more else None, _KEEP_RATE).value()
        return Workload("layer norm", self.shape).with_xla(total, gamma, beta), total
