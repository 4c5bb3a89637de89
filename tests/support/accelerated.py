"""Compares a function with its accelerated self, and reads the table of what was replaced."""

import collections
import re
from unittest import mock

import jax
import numpy as np
from frameworks import assert_trees_close
from harness import normal, run

import jaxmps


def at_any_size():
    """The tests' arrays are too small for a replacement to pay."""
    return mock.patch("jaxmps._accelerate.costs.why_slower", lambda site, device: None)


def outcomes(function, *args, **kwargs):
    """How often `explain` lists each."""
    counts = collections.Counter()
    for line in jaxmps.explain(function, *args, **kwargs).splitlines()[1:-1]:
        _, _, times, outcome = re.split(r"  +", line)
        counts[outcome.removeprefix("jaxmps.")] += int(times)
    return dict(counts)


def replacements(function, *args):
    found = outcomes(function, *args)
    return {outcome: n for outcome, n in found.items() if not outcome.startswith("stays")}


def with_gradients(function, args):
    """Gives the results and, for random cotangents, the gradients of all float arguments."""
    rng, (leaves, structure) = np.random.default_rng(1), jax.tree.flatten(args)
    is_float = [jax.dtypes.issubdtype(jax.typeof(leaf).dtype, np.floating) for leaf in leaves]

    def both(*args):
        leaves = jax.tree.leaves(args)

        def of_floats(floats):
            given = (leaf if new is None else new for leaf, new in zip(leaves, floats, strict=True))
            return function(*jax.tree.unflatten(structure, given))

        floats = [leaf if f else None for leaf, f in zip(leaves, is_float, strict=True)]
        results, pullback = jax.vjp(of_floats, floats)
        cotangents = jax.tree.map(lambda y: normal(rng, y.shape, y.dtype) + 0 * y, results)
        return results, pullback(cotangents)

    return both


def assert_unchanged(function, *args, backend, calls=2):
    """In values and gradients. `calls` is the least number of custom calls."""
    expected = jax.jit(with_gradients(function, args))(*args)
    both = with_gradients(jaxmps.accelerate(function), args)
    assert_trees_close(run(both, *args, backend=backend, calls=calls), expected)


def assert_becomes(expected, function, *args, backend):
    """`expected` is one outcome, or how often each occurs."""
    expected = {expected: 1} if isinstance(expected, str) else expected
    assert outcomes(function, *args) == expected
    is_replaced = any(not outcome.startswith("stays") for outcome in expected)
    assert_unchanged(function, *args, backend=backend, calls=int(is_replaced))
