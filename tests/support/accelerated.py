"""Compares a function with its accelerated self, and reads the table of what was replaced."""

import collections
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from frameworks import assert_trees_close, types_of
from harness import run, wide

import jaxmps

GATHERS = (
    "not replaced: an Auto mesh may split an axis that the kernel would gather; "
    "use an Explicit mesh or shard_map"
)


def at_any_size():
    """The tests' arrays are too small for a replacement to pay."""
    return mock.patch("jaxmps._accelerate.costs.why_slower", lambda *arguments: None)


def outcomes(function, *args, **kwargs):
    """How often `explain` lists each."""
    counts = collections.Counter()
    rows = jaxmps.explain(function, *args, **kwargs).splitlines()[1:]
    for line in itertools.takewhile(lambda line: "  " in line, rows):
        _, _, times, outcome = re.split(r"  +", line)
        counts[outcome.removeprefix("jaxmps.")] += int(times)
    return dict(counts)


def with_gradients(function, args):
    """Gives the results and, for random cotangents, the gradients of all float arguments."""
    rng, (leaves, structure) = np.random.default_rng(1), jax.tree.flatten(args)
    is_float = [jax.dtypes.issubdtype(jax.typeof(leaf).dtype, np.floating) for leaf in leaves]

    def cotangent(y):
        """Sharded as y, and exact in every type."""
        return (rng.integers(-64, 65, y.shape) / 32).astype(y.dtype) + jnp.zeros_like(y)

    def both(*args):
        leaves = jax.tree.leaves(args)

        def of_floats(floats):
            given = (leaf if new is None else new for leaf, new in zip(leaves, floats, strict=True))
            return function(*jax.tree.unflatten(structure, given))

        floats = [leaf if f else None for leaf, f in zip(leaves, is_float, strict=True)]
        results, pullback = jax.vjp(of_floats, floats)
        return results, pullback(jax.tree.map(cotangent, results))

    return both


def assert_unchanged(function, *args, backend, calls=2, repeats=True):
    """With gradients and without. `calls` is the least number of custom calls."""
    expected, fast = jax.jit(with_gradients(function, args))(*args), jaxmps.accelerate(function)

    def both_ways(*args):
        return with_gradients(fast, args)(*args), fast(*args)

    actual = run(both_ways, *args, backend=backend, calls=calls, repeats=repeats)
    assert_trees_close(actual, (expected, expected[0]))


def assert_becomes(expected, function, *args, backend, calls=1, repeats=True):
    """`expected` is one outcome, or how often each occurs."""
    expected = {expected: 1} if isinstance(expected, str) else expected
    assert outcomes(function, *args) == expected, jaxmps.explain(function, *args)
    is_replaced = any(not outcome.startswith("not replaced") for outcome in expected)
    assert_unchanged(function, *args, backend=backend, calls=calls * is_replaced, repeats=repeats)


def assert_rounds_like(function, oracle, *args, backend, roundings):
    """The types are the function's, and the values the float64 oracle's but for some roundings."""
    ours = run(with_gradients(jaxmps.accelerate(function), args), *args, backend=backend, calls=1)
    assert types_of(ours) == types_of(jax.eval_shape(with_gradients(function, args), *args))
    exact = jax.jit(with_gradients(oracle, args))(*wide(args))
    epsilon = max(float(jnp.finfo(arg.dtype).eps) for arg in args)
    for actual, expected in zip(jax.tree.leaves(wide(ours)), jax.tree.leaves(exact), strict=True):
        bound = roundings * epsilon / 2 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)
